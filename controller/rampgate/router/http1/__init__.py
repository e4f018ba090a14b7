"""The http1 package."""
