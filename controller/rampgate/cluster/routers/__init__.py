"""The routers package."""
