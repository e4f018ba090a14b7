"""The messages package."""
