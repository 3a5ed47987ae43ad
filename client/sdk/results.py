"""SkyPilot's calls return a request to look up. stoker's return the result itself."""

from typing import TextIO, TypeVar

T = TypeVar("T")


def get(request_id: T) -> T:
    """Return what the call returned."""
    return request_id


def stream_and_get(
    request_id: T,
    log_path: str | None = None,
    tail: int | None = None,
    follow: bool = True,
    output_stream: TextIO | None = None,
) -> T:
    """Like `get`: the call is over, so it has nothing to stream. For a job's log, `tail_logs`."""
    return request_id
