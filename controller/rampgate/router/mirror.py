"""A second call for a request, whose answer no user sees."""

from rampgate.router import limits
from rampgate.router.call import BackendCall, CallsInFlight
from rampgate.router.http1.parse import Request


def has_room(flight: CallsInFlight, request: Request, calls: int) -> bool:
    return (
        request.upload is None
        and flight.mirrors + calls <= limits.MIRRORS
        and flight.mirror_bytes + len(request.body) * calls <= limits.MIRROR_BYTES
    )


class MirrorCall(BackendCall):
    """It outlives the live call, or a slow candidate would never be seen to be slow. It does so
    within bounds, or a hung one would be evidence only after its whole timeout."""

    live: BackendCall | None = None

    def start(self) -> None:
        self.flight.mirrors += 1
        self.flight.mirror_bytes += len(self.request.body)
        BackendCall.start(self)

    def check(self, now: float) -> None:
        BackendCall.check(self, now)
        live = self.live
        if self.finished or not (live and live.finished):
            return
        patience = max(limits.MIRROR_PATIENCE, limits.MIRROR_PATIENCE_FACTOR * live.seconds)
        if live.abandoned and not live.status:
            self.abandon()
        elif now - max(self.quiet_since, live.finished) >= patience:
            self.time_out(round(patience))
        elif now - live.finished >= max(patience, self.target.timeout):
            self.abandon()  # Still talking, so it is slow and not broken.

    def conclude(self) -> None:
        self.flight.mirrors -= 1
        self.flight.mirror_bytes -= len(self.request.body)
