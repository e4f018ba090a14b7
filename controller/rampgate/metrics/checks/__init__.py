"""The checks of a `check` metric and of a preflight case."""
