from tests.store.conftest import connect, postgres, store, url  # noqa: F401
