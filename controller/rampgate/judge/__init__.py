"""A model that grades responses: calling it, calibrating it, and counting its grades."""
