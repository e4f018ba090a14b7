"""Phases, commands, edits and scaling: a snapshot in, and the next status out. No I/O."""
