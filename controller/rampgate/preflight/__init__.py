"""Fixed cases, put to stable and the candidate before any user meets the candidate."""
