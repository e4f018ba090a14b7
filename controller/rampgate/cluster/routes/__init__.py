"""Gateways that carry a rollout's traffic, and the edits that make them follow its status."""
