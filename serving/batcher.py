"""Dynamic batching: queued requests are merged into one model call, which costs far less than one call each."""

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from facetrec.errors import InputError


class _PendingRequest(NamedTuple):
    batch_key: Hashable
    request: Any
    instance_count: int
    instance_cost: float
    future: Future


class RequestBatcher:
    """Runs requests on a thread pool, and batches those that are queued with the same key.

    There is no batching delay: a request is queued only while all threads are busy.

    Args:
        run_batch: Called as `run_batch(batch_key, requests)`. It returns one response per request, in order.
        thread_count: The maximum number of concurrent calls of `run_batch`.
        max_batch_cost: The limit on a batch's instance count times its highest instance cost, since every instance
            is padded to the largest. A single request above this limit runs alone.
    """

    def __init__(self, run_batch: Callable[[Any, list], Sequence], thread_count: int, max_batch_cost: float) -> None:
        self._run_batch = run_batch
        self._executor = ThreadPoolExecutor(thread_count)
        self._max_batch_cost = max_batch_cost
        self._queue: list[_PendingRequest] = []
        self._queue_lock = threading.Lock()

    def submit(self, batch_key: Hashable, request: Any, instance_cost: float, instance_count: int = 1) -> Future:
        """Queue `request` and return the future of its response.

        `instance_cost` is the highest cost among the request's `instance_count` instances.
        """
        future = Future[Any]()
        with self._queue_lock:
            self._queue.append(_PendingRequest(batch_key, request, instance_count, instance_cost, future))
        self._executor.submit(lambda: self._process_batch(self._dequeue_batch()))
        return future

    def _dequeue_batch(self) -> list[_PendingRequest]:
        """Dequeue the oldest request and the later ones with its key that fit. Cancelled requests are dropped."""
        batch: list[_PendingRequest] = []
        remaining: list[_PendingRequest] = []
        instance_count = 0
        max_instance_cost = 0.0
        with self._queue_lock:
            for pending in self._queue:
                padded_cost = (instance_count + pending.instance_count) * max(max_instance_cost, pending.instance_cost)
                if batch and (pending.batch_key != batch[0].batch_key or padded_cost > self._max_batch_cost):
                    remaining.append(pending)
                elif pending.future.set_running_or_notify_cancel():
                    batch.append(pending)
                    instance_count += pending.instance_count
                    max_instance_cost = max(max_instance_cost, pending.instance_cost)
            self._queue = remaining
        return batch

    def _process_batch(self, batch: list[_PendingRequest]) -> None:
        """Run `batch` and resolve its futures."""
        if not batch:
            return
        try:
            responses = self._run_batch(batch[0].batch_key, [pending.request for pending in batch])
        except Exception as error:
            if isinstance(error, InputError) and len(batch) > 1:
                # Bisect the batch, so that an invalid request doesn't fail the valid ones.
                midpoint = len(batch) // 2
                self._process_batch(batch[:midpoint])
                self._process_batch(batch[midpoint:])
            else:
                for pending in batch:
                    pending.future.set_exception(error)
        else:
            for pending, response in zip(batch, responses, strict=True):
                pending.future.set_result(response)
