"""Limits a root to one writer: a file lock on this machine and, for a root in a bucket, also a lease."""

import _thread
import logging
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal, Protocol, Self

import filelock
from pydantic import Field
from upath import UPath

from facetrec.buckets import is_in_bucket, list_bucket_files, translate_bucket_errors
from facetrec.errors import InputError
from facetrec.store.io.atomic import create_if_absent, write_atomically
from facetrec.store.io.stored_model import StoredModel

logger = logging.getLogger(__name__)

LEASE_SECONDS = 60.0
# How long a pipeline step waits for the lock, such as one model's Pusher container for the other model's.
STEP_LOCK_TIMEOUT_SECONDS = 3600.0
_RENEWALS_PER_LEASE = 6
_ACQUIRE_ATTEMPTS_PER_LEASE = 30


class LockableRoot(Protocol):
    """The part of a RootLayout that locking needs."""

    root: UPath
    local_directory: Path


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.locked_roots: dict[str, Lease | None] = {}  # the lease is None for a root on a local disk


_thread_state = _ThreadState()


@contextmanager
def lock_root(layout: LockableRoot, timeout_seconds: float = 0) -> Iterator[None]:
    """Hold the root's lock, which is reentrant within a thread. Raises InputError after `timeout_seconds`.

    If the holder is killed, the system releases its file lock, and its lease expires.
    """
    root = str(layout.root)
    if root in _thread_state.locked_roots:
        yield
        return
    deadline = time.monotonic() + timeout_seconds
    with ExitStack() as stack:
        stack.enter_context(_acquire_file_lock(layout, timeout_seconds))
        lease = stack.enter_context(Lease(layout).hold(deadline)) if is_in_bucket(layout.root) else None
        _thread_state.locked_roots[root] = lease
        stack.callback(_thread_state.locked_roots.pop, root)
        yield


@contextmanager
def lock_root_in_background(layout: LockableRoot) -> Iterator[None]:
    """Hold the root's lock for a short task that no user started. `lock_root` waits for that instead of failing."""
    layout.local_directory.mkdir(parents=True, exist_ok=True)
    with _get_background_lock(layout), lock_root(layout):
        yield


def confirm_lease(layout: LockableRoot) -> None:
    """Renew this thread's lease on the root, if it has one. Raises InputError if another machine has taken it over.

    That can happen while this machine is suspended or disconnected.
    """
    lease = _thread_state.locked_roots.get(str(layout.root))
    if lease and not lease.renew():
        raise lease.make_lost_error()


def _get_background_lock(layout: LockableRoot) -> filelock.BaseFileLock:
    """Return this process's instance of the lock of `lock_root_in_background`, which is reentrant within a thread."""
    return filelock.FileLock(layout.local_directory / ".background.lock", is_singleton=True)


def _acquire_file_lock(layout: LockableRoot, timeout_seconds: float) -> filelock.AcquireReturnProxy:
    try:
        layout.local_directory.mkdir(parents=True, exist_ok=True)
        background_lock = _get_background_lock(layout)
        if Path(background_lock.lock_file).exists():
            background_lock.acquire(timeout=STEP_LOCK_TIMEOUT_SECONDS)
            background_lock.release()
        return filelock.FileLock(layout.local_directory / ".lock").acquire(timeout=timeout_seconds)
    except filelock.Timeout:
        raise InputError(f"Another run is using {layout.root}; wait for it to end.") from None
    except OSError as error:
        location = layout.local_directory if is_in_bucket(layout.root) else f"the root {layout.root}"
        raise InputError(f"Can't write to {location}: {error.strerror}.") from error


def _get_holder_id(layout: LockableRoot) -> str:
    """Return the id shared by the processes that take this local directory's file lock, creating it on first use."""
    id_file = UPath(layout.local_directory / "machine")
    if not id_file.exists():
        with write_atomically(id_file) as staged_file:
            staged_file.write_text(uuid.uuid4().hex)
    return f"{socket.gethostname()} {layout.local_directory} {id_file.read_text()}"


class LeaseRecord(StoredModel):
    """The content of `ROOT/lock/NUMBER`."""

    format: Literal[1] = 1
    host: str = ""  # the holder's host name, for messages
    machine: str = ""  # the holder's unique id
    until: float = 0  # the expiry time, in epoch seconds
    nonce: str = Field(default_factory=lambda: uuid.uuid4().hex)  # identifies this one write


class Lease:
    """A lease on a root in a bucket, stored as numbered records in `ROOT/lock`. The highest number is current.

    Acquiring, renewing and releasing each create the next number with a conditional write, so only one writer succeeds.
    """

    def __init__(self, layout: LockableRoot) -> None:
        self._root = layout.root
        self._directory = layout.root / "lock"
        self._holder_id = _get_holder_id(layout)
        self._latest_number = 0
        self._latest_record = LeaseRecord()
        self._is_lost = False
        self._write_lock = threading.Lock()
        self._stop_renewing = threading.Event()

    @contextmanager
    def hold(self, deadline: float) -> Iterator[Self]:
        """Acquire the lease by `deadline`, in `time.monotonic` seconds, and renew it in the background until exit."""
        self._acquire(deadline)
        renewal_thread = threading.Thread(
            target=self._renew_periodically, args=[threading.current_thread()], daemon=True
        )
        renewal_thread.start()
        try:
            try:
                with self._enable_interrupt_on_loss():
                    yield self
            finally:
                self._stop_renewing.set()
                renewal_thread.join()
        except KeyboardInterrupt:
            if self._is_lost:  # the renewal thread raised the interrupt
                raise self.make_lost_error() from None
            raise
        finally:
            with suppress(Exception):  # a lease that can't be released expires
                self.renew(duration_seconds=-time.time())  # an expiry at the epoch is in the past on every clock

    def renew(self, duration_seconds: float | None = None) -> bool:
        """Set the expiry to `duration_seconds` (default LEASE_SECONDS) from now. Returns False if the lease is lost."""
        if duration_seconds is None:
            duration_seconds = LEASE_SECONDS
        with self._write_lock:
            self._is_lost = self._is_lost or not self._try_write_record(duration_seconds)
            return not self._is_lost

    def make_lost_error(self) -> InputError:
        return InputError(f"This run's lease expired before it was renewed, and another has taken {self._root} over.")

    @contextmanager
    def _enable_interrupt_on_loss(self) -> Iterator[None]:
        """Let `interrupt_main` stop a process that ignores SIGINT, as a shell's background job does."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not is_main_thread or signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            yield
            return

        def interrupt_if_lost(*_: object) -> None:
            if self._is_lost:
                raise KeyboardInterrupt

        signal.signal(signal.SIGINT, interrupt_if_lost)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    def _acquire(self, deadline: float) -> None:
        with translate_bucket_errors(self._root):
            while not self._try_acquire():
                if time.monotonic() >= deadline:
                    raise InputError(
                        f"Another run, on {self._latest_record.host}, is using {self._root}; wait for it to end. "
                        f"If it was killed, its lease expires within {LEASE_SECONDS:g} seconds."
                    )
                time.sleep(LEASE_SECONDS / _ACQUIRE_ATTEMPTS_PER_LEASE)

    def _try_acquire(self) -> bool:
        self._latest_number, self._latest_record = self._read_latest_record()
        is_expired = self._latest_record.until < time.time()
        # This process has the machine's file lock, so a lease with the same holder id belongs to a killed run.
        is_abandoned = self._latest_record.machine == self._holder_id
        return (is_expired or is_abandoned) and self._try_write_record(LEASE_SECONDS)

    def _try_write_record(self, duration_seconds: float) -> bool:
        """Create the record after the latest one read, and return whether this machine then holds the lease."""
        record = LeaseRecord(host=socket.gethostname(), machine=self._holder_id, until=time.time() + duration_seconds)
        create_if_absent(self._directory / str(self._latest_number + 1), record.model_dump_json().encode())
        # The write's own result is not enough. That number may have been used and removed since the last read,
        # or an earlier write of this process may have succeeded although its response was lost.
        self._latest_number, self._latest_record = self._read_latest_record()
        if self._latest_record.machine != self._holder_id:
            return False
        self._remove_old_records()
        return self._latest_record.nonce == record.nonce or self._try_write_record(duration_seconds)

    def _remove_old_records(self) -> None:
        for number in self._list_record_numbers():
            if number < self._latest_number:
                with suppress(FileNotFoundError):
                    self._directory.fs.rm_file((self._directory / str(number)).path)

    def _read_latest_record(self) -> tuple[int, LeaseRecord]:
        """Return the highest number and its record, or 0 and an expired record if there is none."""
        while number := max(self._list_record_numbers(), default=0):
            file = self._directory / str(number)
            with suppress(FileNotFoundError):  # a renewal has removed it since the listing
                return number, LeaseRecord.parse_stored_json(file.fs.cat_file(file.path), file)
        return 0, LeaseRecord()

    def _list_record_numbers(self) -> list[int]:
        names = (path.rpartition("/")[2] for path in list_bucket_files(self._directory))
        return [int(name) for name in names if name.isdecimal()]

    def _renew_periodically(self, holder_thread: threading.Thread) -> None:
        while not self._stop_renewing.wait(LEASE_SECONDS / _RENEWALS_PER_LEASE):
            try:
                is_renewed = self.renew()
            except Exception as error:  # the next attempt may succeed
                logger.warning("Can't renew the lease on %s: %s", self._root, error)
                continue
            if not is_renewed:
                if holder_thread is threading.main_thread():  # any other thread stops at its next `confirm_lease`
                    _thread.interrupt_main()
                return
