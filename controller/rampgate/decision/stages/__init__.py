"""One file for each kind of stage, and their table in `kinds`."""
