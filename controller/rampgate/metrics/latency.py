"""TODO."""


def slow_value(milliseconds: float, threshold: float | None, succeeded: bool) -> float | None:
    """1 for a slow request. One that was cut short counts only if it was slow already."""
    if threshold is None:
        return None
    if milliseconds > threshold:
        return 1.0
    return 0.0 if succeeded else None
