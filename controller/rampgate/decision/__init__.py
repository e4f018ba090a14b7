"""A run, its evidence and the time in; a decision and its facts out. No I/O, and no sentences."""
