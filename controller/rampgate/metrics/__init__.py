"""One file for each kind of metric, and their table in `kinds`. Routers score with them, so nothing
here imports numpy or scipy."""
