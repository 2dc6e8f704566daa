"""The embedded server's exceptions."""

from concurrent.futures import Future

from facetrec.errors import InputError


class NotFoundError(InputError):
    """The requested model, version or path doesn't exist: HTTP 404, or gRPC's NOT_FOUND."""


class OverloadedError(Exception):
    """A queue is full: HTTP 429, or gRPC's RESOURCE_EXHAUSTED."""


class TransferTimeoutError(Exception):
    """The client sent a request or read a response too slowly: HTTP 408, or gRPC's DEADLINE_EXCEEDED."""


class LargeRequestError(Exception):
    """A request with a small body turned out to be expensive, and must be retried on the pool for large requests."""


class VersionLoadingError(Exception):
    """The requested version is still loading. Retry once `load_future` is done, without blocking a request thread."""

    def __init__(self, load_future: Future) -> None:
        super().__init__()
        self.load_future = load_future
