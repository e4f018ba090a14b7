"""The analyze package."""
