"""TODO."""

SILENCE_SECONDS = 15.0
"""Seconds without a batch after which a router is taken for dead. A busy controller asks for
pauses of several seconds."""
