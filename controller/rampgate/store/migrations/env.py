"""Alembic's entry point. `rampgate.store.database` supplies the connection."""

from alembic import context

from rampgate.store.database import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
