"""A cluster as the source of rollouts, and what carries their traffic there."""
