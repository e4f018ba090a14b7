"""The attribution package."""
