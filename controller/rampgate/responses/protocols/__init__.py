"""One file for each protocol. `PARSERS`, in responses/parse.py, is their table."""
