"""The store on PostgreSQL."""

import asyncio
import itertools
import re
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import lru_cache
from typing import Any

import asyncpg

from stoker.errors import StoreError, StoreUnavailableError
from stoker.state.database import Database, Operation, Result, Row, Topic, Transaction, run_batch
from stoker.state.location import without_password

_CHANNEL = "stoker"
_WRITE_LOCK = 0x73746F6B  # "stok"; advisory locks are per database
_CONNECT_TIMEOUT = 10
_COMMAND_TIMEOUT = 60
_RELISTEN_SECONDS = 1
# The server ends the session of a process that was suspended while it held the write lock.
_SESSION = {"application_name": "stoker", "idle_in_transaction_session_timeout": "30s"}

_OUTAGES = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.LockNotAvailableError,  # the server's own `lock_timeout`
    asyncpg.ReadOnlySQLTransactionError,  # a standby that has yet to be promoted
)


class _Transaction(Transaction):
    def __init__(self, connection: "asyncpg.Connection[asyncpg.Record]") -> None:
        super().__init__()
        self._connection = connection

    async def execute(self, sql: str, *args: object) -> int:
        count = (await self._connection.execute(_numbered(sql), *args)).rpartition(" ")[2]
        return int(count) if count.isdigit() else 0

    async def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        await self._connection.executemany(_numbered(sql), rows)

    async def rows(self, sql: str, *args: object) -> Sequence[Row]:
        return await self._connection.fetch(_numbered(sql), *args)

    async def has_table(self, name: str) -> bool:
        # Not to_regclass, whose cache can miss a table made while we waited for the lock.
        sql = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = ?"
        return bool(await self.value(sql, name))

    def is_fatal(self, error: Exception) -> bool:
        return self._connection.is_closed() or _is_outage(error)


class _Session:
    """One connection, used by one transaction at a time and reopened after an outage."""

    def __init__(self, url: str, on_wake: Callable[..., None] | None = None) -> None:
        self._url = url
        self._on_wake = on_wake
        self._connection: asyncpg.Connection[asyncpg.Record] | None = None
        self._turn = asyncio.Lock()
        self.ended = asyncio.Event()  # a connection has closed, at either end's wish

    @asynccontextmanager
    async def transaction(self, begin: str) -> AsyncIterator[_Transaction]:
        async with self._turn:
            try:
                connection = await self._begin(begin)
                try:
                    yield _Transaction(connection)
                except Exception as error:
                    if not _is_outage(error):
                        await connection.execute("ROLLBACK")
                    raise
                await connection.execute("COMMIT")
            except asyncio.CancelledError:
                self.close()
                raise
            except Exception as error:
                if not _is_outage(error):
                    raise
                self.close()
                raise StoreUnavailableError(
                    f"The database {without_password(self._url)} is not available: "
                    f"{str(error) or 'it timed out'}. Try again when it is back. "
                    "Jobs already accepted are safe."
                ) from None

    def close(self) -> None:
        if self._connection:
            self._connection.terminate()
            self._connection = None

    async def _begin(self, begin: str) -> "asyncpg.Connection[asyncpg.Record]":
        if self._connection is None or self._connection.is_closed():
            self._connection = await self._connect()
            self._connection.add_termination_listener(lambda _: self.ended.set())
            if self._on_wake:
                await self._connection.add_listener(_CHANNEL, self._on_wake)
        try:
            await self._connection.execute(begin)
        except asyncpg.PostgresError:
            self.close()  # or it would stay in a failed transaction
            raise
        return self._connection

    async def _connect(self) -> "asyncpg.Connection[asyncpg.Record]":
        try:
            return await asyncpg.connect(
                self._url,
                timeout=_CONNECT_TIMEOUT,
                command_timeout=_COMMAND_TIMEOUT,
                server_settings=_SESSION,
            )
        except (ValueError, asyncpg.PostgresError) as error:
            if _is_outage(error):
                raise
            # A ValueError quotes the part of the URL that it choked on, which may be the password.
            cause = "it is not a valid URL" if isinstance(error, ValueError) else error
            raise StoreError(
                f"Cannot open the database {without_password(self._url)}: {cause}. "
                "Correct `database` in config.yaml."
            ) from None


class PostgresDatabase(Database):
    serial_key = "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY"

    def __init__(self, url: str) -> None:
        super().__init__()
        self._listeners: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)
        self._reads = _Session(url, self._on_wake)
        self._writes = _Session(url)
        self._relistening: asyncio.Task[None] | None = None

    @contextmanager
    def listen(self, topic: Topic, callback: Callable[[], None]) -> Iterator[None]:
        self._listeners[topic].append(callback)
        self._relistening = self._relistening or asyncio.create_task(self._relisten())
        try:
            yield
        finally:
            self._listeners[topic].remove(callback)

    def _on_wake(self, _connection: object, _pid: int, _channel: str, topic: str) -> None:
        for callback in list(self._listeners[topic]):
            callback()

    async def _relisten(self) -> None:
        """Wake-ups end with their connection. Open another, and assume that some were missed."""
        while True:
            await self._reads.ended.wait()
            self._reads.ended.clear()
            try:
                await self._read(lambda tx: tx.value("SELECT 1"))
            except StoreError:
                await asyncio.sleep(_RELISTEN_SECONDS)
                self._reads.ended.set()
            else:
                for callback in [each for some in self._listeners.values() for each in some]:
                    callback()

    async def _read(self, operation: Operation) -> Any:
        async with self._reads.transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY") as tx:
            return await operation(tx)

    async def _commit(self, operations: list[Operation]) -> list[Result]:
        begin = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({_WRITE_LOCK})"
        async with self._writes.transaction(begin) as tx:
            results = await run_batch(tx, operations)
            if tx.topics:
                await tx.execute(";".join(f"NOTIFY {_CHANNEL}, '{topic}'" for topic in tx.topics))
        return results

    async def _close(self) -> None:
        if self._relistening:
            self._relistening.cancel()
            await asyncio.wait([self._relistening])
        self._reads.close()
        self._writes.close()


def _is_outage(error: Exception) -> bool:
    # Some InterfaceErrors are also ValueErrors, and those are faults in the call.
    return isinstance(error, _OUTAGES) and not isinstance(error, ValueError)


@lru_cache(maxsize=1024)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
