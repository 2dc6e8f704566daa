import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from facetrec import InputError
from facetrec.store.io import local_copy, lock
from tests.support.memory_bucket import list_version_files, make_machine_layout, publish_and_prune
from tests.support.servers import wait_until


@pytest.fixture
def second_machine(bucket_config, tmp_path):
    return make_machine_layout(bucket_config.root, tmp_path / "second")


def can_lock_from_thread(layout, timeout_seconds=0):
    """Return whether a new thread gets the root's lock."""

    def try_lock():
        try:
            with lock.lock_root(layout, timeout_seconds):
                return True
        except InputError as error:
            assert "Another run" in str(error)
            return False

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(try_lock).result()


def test_lock_is_exclusive_and_reentrant(bucket_layout, second_machine):
    with lock.lock_root(bucket_layout):
        with lock.lock_root(bucket_layout):
            pass
        assert not can_lock_from_thread(second_machine)
        assert not can_lock_from_thread(bucket_layout)
    assert can_lock_from_thread(second_machine)
    assert can_lock_from_thread(bucket_layout)
    assert len(local_copy.list_relative_paths(bucket_layout.root / "lock")) == 1


def test_command_waits_for_a_background_task(bucket_layout):
    with ThreadPoolExecutor(1) as executor:
        with lock.lock_root_in_background(bucket_layout):
            can_lock = executor.submit(can_lock_from_thread, bucket_layout)
            time.sleep(0.2)
            assert not can_lock.done()
        assert can_lock.result()


def test_abandoned_lease_is_free_on_its_machine_and_expires_for_others(bucket_layout, second_machine, monkeypatch):
    bucket_layout.local_directory.mkdir(parents=True)
    assert lock.Lease(bucket_layout).renew()
    assert not can_lock_from_thread(second_machine)
    assert can_lock_from_thread(bucket_layout)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    assert lock.Lease(bucket_layout).renew()
    assert can_lock_from_thread(second_machine, timeout_seconds=60)


def test_holder_of_a_lost_lease_cannot_publish(bucket_layout, second_machine, monkeypatch):
    with lock.lock_root(bucket_layout):
        time_after_expiry = time.time() + 2 * lock.LEASE_SECONDS
        monkeypatch.setattr(time, "time", lambda: time_after_expiry)
        assert can_lock_from_thread(second_machine)
        with pytest.raises(InputError, match="another has taken"):
            publish_and_prune(bucket_layout, "a")
    assert not list_version_files(bucket_layout)


@pytest.mark.parametrize("handler", [signal.default_int_handler, signal.SIG_IGN], ids=["foreground", "background"])
def test_lost_lease_stops_its_holder_even_if_sigint_is_ignored(bucket_layout, monkeypatch, request, handler):
    original_handler = signal.signal(signal.SIGINT, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, original_handler))
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.3)
    other_record = lock.LeaseRecord(machine="second", until=time.time() + 60)
    with pytest.raises(InputError, match="another has taken"), lock.lock_root(bucket_layout):
        (bucket_layout.root / "lock" / "1000000").write_text(other_record.model_dump_json())
        wait_until(lambda: False, timeout_seconds=10)
    assert signal.getsignal(signal.SIGINT) == handler
