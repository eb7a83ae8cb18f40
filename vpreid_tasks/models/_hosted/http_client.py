"""The HTTP client of both SDKs. It never proxies a local server, and enforces a deadline on a whole request."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import httpx2

from vpreid_tasks.models._hosted.endpoint import Endpoint

_LIMITS = httpx2.Limits(max_connections=None, max_keepalive_connections=128)
_WRITE_CHUNK_BYTES = 2**16
_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)  # In `time.monotonic` seconds.


def create_http_client(endpoint: Endpoint) -> httpx2.Client:
    return httpx2.Client(
        # With an explicit transport, httpx2 ignores the proxy variables but still reads SSL_CERT_FILE.
        transport=httpx2.HTTPTransport(limits=_LIMITS) if endpoint.is_local else None,
        limits=_LIMITS,
        follow_redirects=True,
        event_hooks={"request": [_trace_connections]},
    )


@contextmanager
def limit_duration(seconds: float | None) -> Iterator[None]:
    """Bound the total time of this thread's requests. httpx2's own timeouts restart with every byte received."""
    token = _deadline.set(None if seconds is None else time.monotonic() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def _trace_connections(request: httpx2.Request) -> None:
    request.extensions["trace"] = _apply_deadline_to_stream


def _apply_deadline_to_stream(event: str, info: dict[str, Any]) -> None:
    if not event.endswith(("connect_tcp.complete", "start_tls.complete")):
        return
    stream = info["return_value"]
    read, write = stream.read, stream.write

    def read_before_deadline(max_bytes: int, timeout: float | None = None) -> bytes:
        return read(max_bytes, _clamp_timeout(timeout))

    def write_before_deadline(buffer: bytes, timeout: float | None = None) -> None:
        for start in range(0, len(buffer), _WRITE_CHUNK_BYTES):
            write(buffer[start : start + _WRITE_CHUNK_BYTES], _clamp_timeout(timeout))

    stream.read, stream.write = read_before_deadline, write_before_deadline


def _clamp_timeout(timeout: float | None) -> float | None:
    if (deadline := _deadline.get()) is None:
        return timeout
    if (remaining_seconds := deadline - time.monotonic()) <= 0:
        raise httpx2.ReadTimeout("timed out")
    return min(remaining_seconds, timeout or remaining_seconds)
