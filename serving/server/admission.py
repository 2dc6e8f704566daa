"""Admission control: bounds the requests in memory and on threads, so that large or stalled ones delay no small one.

Everything here runs on the event loop's thread, so it needs no locks.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import TypeVar

from facetrec.serving.server import limits
from facetrec.serving.server.errors import LargeRequestError, OverloadedError, TransferTimeoutError, VersionLoadingError

T = TypeVar("T")


class ConcurrencyLimit:
    """Admits up to `max_count` requests at a time, and rejects further ones. `description` names them in the error."""

    def __init__(self, max_count: int, description: str = "requests") -> None:
        self.active_count = 0
        self._max_count = max_count
        self._description = description

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Count a request as active within the block, or raise `OverloadedError` if the limit is reached."""
        if self.active_count >= self._max_count:
            raise OverloadedError(f"More than {self._max_count} {self._description} are waiting")
        self.active_count += 1
        try:
            yield
        finally:
            self.active_count -= 1


class UploadLimiter:
    """A semaphore of upload slots, used with `async with`.

    An upload that waits for a slot is not read, which applies backpressure to its sender. Waiters get their slots in
    FIFO order, or with `lifo` in LIFO order.
    """

    def __init__(self, lifo: bool = False) -> None:
        self._free_slot_count = limits.UPLOAD_SLOT_COUNT
        self._waiter_limit = ConcurrencyLimit(limits.MAX_PENDING_REQUESTS, "uploads")
        self._waiters: list[asyncio.Event] = []
        self._next_waiter_index = -1 if lifo else 0

    async def __aenter__(self) -> None:
        if self._free_slot_count:
            self._free_slot_count -= 1
            return
        with self._waiter_limit.acquire():
            slot_granted = asyncio.Event()
            self._waiters.append(slot_granted)
            try:
                await slot_granted.wait()
            except asyncio.CancelledError:
                if slot_granted.is_set():
                    self._release_slot()
                else:
                    self._waiters.remove(slot_granted)
                raise

    async def __aexit__(self, *_: object) -> None:
        self._release_slot()

    async def read_with_stall_timeout(self, read_operation: Awaitable[T]) -> T:
        """Await the next read of an upload. The stall timeout applies only while others are waiting for a slot."""
        read_task = asyncio.ensure_future(read_operation)
        try:
            while True:
                completed_tasks, _ = await asyncio.wait([read_task], timeout=limits.UPLOAD_STALL_TIMEOUT_SECONDS)
                if completed_tasks:
                    return read_task.result()
                if self._waiters:
                    raise TransferTimeoutError(
                        f"The upload stalled for {limits.UPLOAD_STALL_TIMEOUT_SECONDS:g} s while others were waiting"
                    )
        finally:
            read_task.cancel()

    def _release_slot(self) -> None:
        if self._waiters:
            self._waiters.pop(self._next_waiter_index).set()
        else:
            self._free_slot_count += 1


async def wait_for_transfer(transfer: Awaitable[T]) -> T:
    """Await the upload of a request or the download of a response, within the transfer timeout."""
    try:
        return await asyncio.wait_for(transfer, limits.TRANSFER_TIMEOUT_SECONDS)
    except TimeoutError as error:
        raise TransferTimeoutError(f"A transfer can take at most {limits.TRANSFER_TIMEOUT_SECONDS:g} s") from error


class RequestExecutor:
    """Runs request handlers on separate thread pools for small and large requests. Both ports share one."""

    def __init__(self, small_request_pool: Executor, large_request_pool: Executor) -> None:
        self.small_request_limit = ConcurrencyLimit(limits.MAX_PENDING_REQUESTS)
        self.large_request_limit = ConcurrencyLimit(limits.MAX_PENDING_REQUESTS, "large requests")
        self._small_request_pool = small_request_pool
        self._large_request_pool = large_request_pool

    async def run(self, handler: Callable[[bool], T], is_large: bool) -> T:
        """Return `handler(is_large)`, called on the pool that `is_large` selects.

        The handler is retried on the large pool after a `LargeRequestError`, and once the version has loaded after a
        `VersionLoadingError`.
        """
        while True:
            pool = self._large_request_pool if is_large else self._small_request_pool
            limit = self.large_request_limit if is_large else self.small_request_limit
            try:
                with limit.acquire():
                    return await asyncio.get_running_loop().run_in_executor(pool, handler, is_large)
            except LargeRequestError:
                is_large = True
                continue
            except VersionLoadingError as error:
                load_future = error.load_future
            with self.large_request_limit.acquire():
                # Shielded, because other requests wait for the same future.
                await asyncio.shield(asyncio.wrap_future(load_future))
