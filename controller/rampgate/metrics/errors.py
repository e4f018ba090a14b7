"""The rules for errors and latency that need no body. The router calls these on every request.

`status` is 0 if no answer began. `broken` is a timeout, a refused connection, a broken stream or
an error event. `abandoned` is a client's hang-up.
"""


def error_value(
    status: int, broken: bool, abandoned: bool, statuses: frozenset[int]
) -> float | None:
    """1 for a failed request. None if the client left before anything was known."""
    if status in statuses:
        return 1.0
    if abandoned:
        return 0.0 if status else None
    return 1.0 if broken or not status else 0.0


def succeeded(status: int, broken: bool, abandoned: bool, statuses: frozenset[int]) -> bool:
    """Whether a whole answer came. A 4xx or 5xx is none even where it is no error, or a
    candidate that turns requests away would look fast."""
    return 0 < status < 400 and not (broken or abandoned or status in statuses)
