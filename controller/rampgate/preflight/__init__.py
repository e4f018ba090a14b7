"""The preflight package."""
