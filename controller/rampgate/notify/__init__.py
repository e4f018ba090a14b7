"""Tells people what was decided. A notifier is one file that makes a post of a notification."""
