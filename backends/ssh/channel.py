"""One command on an SSH connection."""

import asyncio
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import asyncssh

from stoker.backends.interface import BackendError, HostUnreachableError
from stoker.backends.remote.shell import Process

_MAX_UNREAD = 2**20
_STDERR_TAIL = 4096


class ChannelProcess(Process, asyncssh.SSHClientSession[bytes]):
    """Unlike asyncssh's own process, it is never held up by stderr that nobody reads."""

    _channel: asyncssh.SSHClientChannel[bytes]

    def __init__(self, host: str, on_change: Callable[[], None]) -> None:
        self.holds_session = True  # sshd counts it until the command ends, even after a hang-up
        self.is_wanted = True
        self._host = host
        self._on_change = on_change
        self._pieces: deque[bytes] = deque()
        self._unread = 0
        self._stderr = b""
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._closed = asyncio.Event()
        self._output_ended = False
        self._code: int | None = None

    # What asyncssh calls.

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        self._channel = chan

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        if datatype is not None:
            self._stderr = (self._stderr + data)[-_STDERR_TAIL:]
            return
        self._pieces.append(data)
        self._unread += len(data)
        self._readable.set()
        if self._unread > _MAX_UNREAD:
            self._channel.pause_reading()

    def eof_received(self) -> bool:
        self._output_ended = True
        self._readable.set()
        return True

    def exit_status_received(self, status: int) -> None:
        self._code = status

    def exit_signal_received(self, name: str, *_: object) -> None:
        self._code = 128 + getattr(signal, f"SIG{name}", 127)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        for event in (self._closed, self._readable, self._writable):
            event.set()
        self.holds_session = False
        self._on_change()

    # What stoker calls.

    async def write(self, data: bytes) -> None:
        try:
            self._channel.write(data)
        except OSError:
            raise BackendError(f"{self._host}: the command stopped taking input.") from None
        await self._writable.wait()

    async def end_input(self) -> None:
        with suppress(OSError):
            self._channel.write_eof()

    async def read(self) -> bytes:
        while not self._pieces:
            if self._output_ended:
                return b""
            if self._closed.is_set():
                raise self._broken()
            self._readable.clear()
            await self._readable.wait()
        data = b"".join(self._pieces)
        self._pieces.clear()
        self._unread = 0
        if not self._closed.is_set():
            self._channel.resume_reading()
        return data

    async def wait(self) -> tuple[int, bytes]:
        await self._closed.wait()
        if self._code is None:
            raise self._broken()
        return self._code, self._stderr

    async def close(self) -> None:
        self.hang_up()

    def hang_up(self) -> None:
        if self._closed.is_set():
            return
        # Without a terminal the command would run on. sshd ignores this from root, and before 7.9.
        if self._code is None:
            with suppress(OSError):
                self._channel.send_signal("HUP")
        self._channel.abort()
        self.is_wanted = False
        self._on_change()

    def _broken(self) -> HostUnreachableError:
        return HostUnreachableError(self._host, f"The connection to {self._host} was lost.")
