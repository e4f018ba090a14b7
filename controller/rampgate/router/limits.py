"""Every bound on what one worker holds and how long it waits, in bytes and seconds."""

HEAD = 64 * 2**10
"""A request's or a response's first line and headers, and its trailers."""
BODY = 32 * 2**20
"""A request body that is mirrored, rewritten or searched for a unit. Others have no limit."""
INLINE_BODY = 256 * 2**10
MEDIUM_BODY = 2 * 2**20
"""A body that is parsed on the event loop, and one that does not wait for larger ones."""
BODY_MEMORY = 384 * 2**20
BODY_TIMEOUT = 10.0
"""The memory and the CPU time of a process that parses a larger one."""
UPLOADS = 256 * 2**20
"""All request bodies that are kept as they arrive, until they are answered."""
RESPONSE = 8 * 2**20
"""A response that is kept for scoring."""
RESPONSES = 128 * 2**20
"""All responses that are kept while they arrive."""
BACKLOG = 256 * 2**10
"""What is read ahead of a peer that is not ready for it."""
INTERIM_RESPONSES = 1000
CLIENTS = 50_000
"""Open client connections, where the limit on open files allows as many."""

MIRRORS = 1000
MIRROR_BYTES = 64 * 2**20
"""Mirrored calls in flight, and their requests' bodies."""
MIRROR_PATIENCE = 20.0
MIRROR_PATIENCE_FACTOR = 10
"""Once the live call has ended, a mirrored one may be silent for this long, or for this many
times the live call's duration if that is more."""
SHADOW_CPU = 0.25
SHADOW_BURST = 0.025
"""The part of a core, and the seconds at a stretch, for reading answers that no user waits for."""

HEAD_TIMEOUT = 30.0
"""From a request's first byte to the end of its headers."""
STALL_TIMEOUT = 60.0
"""For a client to send more of a body, or to take more of a response."""
CLIENT_IDLE = 620.0
"""Between requests. Cloud balancers keep connections for up to 600 s, and should close first."""
CONNECT_TIMEOUT = 5.0
STANDSTILL = 1.0
"""An event loop that has not turned for this long was suspended or blocked."""

BACKEND_IDLE = 1.5
BACKEND_IDLE_TLS = 4.0
"""How long a connection is pooled. Gunicorn closes one after 2 s, uvicorn and Node after 5 s."""
BACKEND_AGE = 30.0
"""How long it is reused. A Service balances connections, so new pods need new ones."""
DNS_AGE = 5.0
PROBE_INTERVAL = 2.0
PROBE_INTERVAL_TLS = 10.0
"""Between checks that the previous version can be connected to."""

SCORING_JOBS = 10_000
SCORING_BYTES = 128 * 2**20
"""Exchanges that wait to be scored."""
SCORING_DELAY = 2.0
"""The wait for the scorer at which its sample is thinnest. Sampling begins at a quarter of this."""
SCORING_TIMEOUT = 10.0
"""CPU time for one of them."""

BATCH_ROWS = 20_000
BATCH_BULK = 4 * 2**20
"""A batch is sealed early once it has this many rows, or this many bytes of other things."""
BATCH_CAPTURES = 50
SEALED_BYTES = 64 * 2**20
"""Batches that wait for the controller."""
