"""From bytes to a parsed response. Routers use it, so it imports neither numpy nor scipy."""
