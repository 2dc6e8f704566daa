import threading

import pytest

from facetrec import InputError
from facetrec.serving.batcher import RequestBatcher


class BlockedBatcher:
    """A batcher whose only thread is busy until `release` is called, so that submitted requests stay queued."""

    def __init__(self, max_batch_cost):
        self.batches = []
        self._started = threading.Event()
        self._released = threading.Event()
        self.batcher = RequestBatcher(self._run_batch, thread_count=1, max_batch_cost=max_batch_cost)
        self.batcher.submit("block", "", instance_cost=1)
        assert self._started.wait(30)

    def release(self):
        self._released.set()

    def _run_batch(self, batch_key, requests):
        if batch_key == "block":
            self._started.set()
            self._released.wait(30)
        else:
            self.batches.append(requests)
        if "invalid" in requests:
            raise InputError("Invalid request")
        return [request.upper() for request in requests]


def test_batches_share_a_key_and_respect_the_padded_cost_limit():
    blocked = BlockedBatcher(max_batch_cost=10)
    submissions = [("x", "a", 1), ("y", "b", 1), ("x", "c", 6), ("x", "d", 5), ("x", "e", 99)]
    futures = [blocked.batcher.submit(*submission) for submission in submissions]
    blocked.release()
    assert [future.result(30) for future in futures] == ["A", "B", "C", "D", "E"]
    assert blocked.batches == [["a", "d"], ["b"], ["c"], ["e"]]


def test_invalid_request_fails_alone_and_cancelled_request_is_dropped():
    blocked = BlockedBatcher(max_batch_cost=10)
    futures = {request: blocked.batcher.submit("x", request, 1) for request in ("a", "cancelled", "invalid", "b")}
    futures["cancelled"].cancel()
    blocked.release()
    assert [futures[request].result(30) for request in ("a", "b")] == ["A", "B"]
    with pytest.raises(InputError, match="Invalid request"):
        futures["invalid"].result(30)
    assert blocked.batches[0] == ["a", "invalid", "b"]
