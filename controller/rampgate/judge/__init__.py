"""The judge package."""
