"""Erasure is cumulative, and reaches every store. The tests use the commands and a running API."""

import pytest
import redis

from facetrec.errors import InputError
from facetrec.serving.shop.storage.erasure import ErasureList
from facetrec.serving.shop.storage.history_loader import compute_export_key
from facetrec.serving.shop.storage.store_registry import register_history_store
from facetrec.store.registry.erasure_state import ErasureState
from tests.support.commands import invoke_command
from tests.support.servers import find_free_port
from tests.support.shop_site import EVENTS_CSV, find_occurrences

with_each_store = pytest.mark.parametrize("site", ["sqlite", "redis"], indirect=True)

USER = "ann-7f3a"
OTHER_USER = "bob-91c2"
SESSION = "cookie-55e1"
EARLIER_LIST_DIGEST = "c3f98395ad235bb2"  # what release 816ac7a stored for the list of USER and 7


def refresh_with_list(site, *ids, options=()):
    site.replace_file("erase.csv", "".join(f"{line}\n" for line in ("user", *ids)))
    return invoke_command("refresh", site.config_file, *options)


def export_histories(site):
    """Return the output of `facetrec histories`."""
    output_file = site.directory / "histories.jsonl"
    invoke_command("histories", site.config_file, "--output", output_file)
    return output_file.read_text()


def switch_store(site, redis_setting):
    site.redis_url = redis_setting
    site.write_config()


@with_each_store
def test_user_and_session_stay_erased_after_the_list_is_emptied(site):
    with site.load_export().run_api(poll_interval_seconds=600) as api:
        api.post_event(USER, "i2", session=SESSION)
        refresh_with_list(site, USER)
        assert api.post_event(None, "i4", session=SESSION)["erased"] == 1
    site.replace_file("erase.csv", "")
    invoke_command("refresh", site.config_file)

    with site.load_export().run_api() as api:
        assert api.post_event(USER, "i5")["erased"] == 1
        assert api.post_event(None, "i5", session=SESSION)["erased"] == 1
        assert api.get_history(USER) == []
        api.get(f"/users/{USER}/recommendations")
        api.get(f"/sessions/{SESSION}/recommendations")
    assert find_occurrences(site, USER) == find_occurrences(site, SESSION) == []


def test_session_of_erased_user_does_not_erase_the_user_with_its_id(site):
    with site.load_export().run_api() as api:
        api.post_event(USER, "i2", session=OTHER_USER)
        refresh_with_list(site, USER)
        assert api.post_event(OTHER_USER, "i3")["stored"] == 1
        assert api.get_history(OTHER_USER) == ["i8", "i3"]


@pytest.mark.parametrize(
    ("header", "guest_row"),
    [("user,session", f",{SESSION}"), ("session", SESSION)],
    ids=["with users", "only sessions"],
)
def test_exported_rows_of_an_erased_users_session_are_skipped(site, header, guest_row):
    rows = [f"{visitor},i1,buy,1700000000" for visitor in (guest_row, guest_row.replace(SESSION, "another-cookie"))]
    site.replace_file("events.csv", "\n".join([f"{header},item,behavior,timestamp", *rows, ""]))
    with site.skip_export().run_api() as api:
        api.post_event(USER, "i2", session=SESSION)
    refresh_with_list(site, USER)
    histories = export_histories(site)
    assert "another-cookie" in histories and SESSION not in histories


def test_only_the_restore_command_restores_a_user(site):
    with site.skip_export().run_api() as api:
        api.post_event(USER, "i2", session=SESSION)
    refresh_with_list(site, USER, OTHER_USER)
    with pytest.raises(InputError, match=f"'{USER}' is still on the erasure list"):
        invoke_command("restore", site.config_file, USER)
    assert "0 of 0 listed ids matched; 2 erased in all" in refresh_with_list(site)
    with pytest.raises(InputError, match="'stranger' is not erased"):
        invoke_command("restore", site.config_file, USER, "stranger")
    erasure_list = ErasureList(site.config)
    assert USER in erasure_list.users
    export_key = compute_export_key(site.config)

    invoke_command("restore", site.config_file, USER)
    erasure_list.refresh()
    assert USER not in erasure_list.users
    assert compute_export_key(site.config) != export_key  # so a running API loads the export again
    with site.load_export().run_api() as api:
        assert api.post_event(None, "i5", session=SESSION)["stored"] == 1
        assert api.post_event(OTHER_USER, "i6")["erased"] == 1
        assert "i4" in api.get_history(USER) and "i2" not in api.get_history(USER)

    refresh_with_list(site, USER)
    assert find_occurrences(site, USER) == []


def test_summary_counts_matched_ids_and_names_the_others(site):
    site.replace_file("events.csv", EVENTS_CSV + "17850.0,i1,view,1700000000\n")
    with site.skip_export().run_api() as api:
        api.post_event("api-user", "i2")
        api.post_event(None, "i2", session=SESSION)
    for _ in range(2):
        output = refresh_with_list(site, f"{USER} ", "17850", " api-user", SESSION, "ann-7f3b")
        assert "Erasure: 4 of 5 listed ids matched; 5 erased in all.\nNo user or session matched 'ann-7f3b'." in output
    assert find_occurrences(site, "api-user") == find_occurrences(site, SESSION) == []


def test_erasure_reaches_sqlite_after_a_switch_to_redis(site, redis_url):
    with site.load_export().run_api() as api:
        api.post_event("api-user", "i2")
    switch_store(site, redis_url)
    refresh_with_list(site, USER, "api-user")
    assert find_occurrences(site, USER) == find_occurrences(site, "api-user") == []


@pytest.mark.parametrize("site", ["redis"], indirect=True)
def test_erasure_reaches_redis_after_a_switch_to_sqlite(site, redis_url):
    site.load_export()
    client = redis.from_url(redis_url)
    client.set("facetrec:shop:1:another-shop:marks", "")
    switch_store(site, None)
    refresh_with_list(site, USER)
    assert client.keys() == [b"facetrec:shop:1:another-shop:marks"]


@pytest.mark.parametrize("site", ["redis"], indirect=True)
def test_unreachable_store_fails_each_refresh_after_the_others_are_erased(site, redis_url):
    site.load_export()
    site.layout.artifacts_directory.mkdir()
    switch_store(site, f"redis://:a-password@127.0.0.1:{find_free_port()}")
    with pytest.raises(InputError, match="Can't erase users from the history store"):
        refresh_with_list(site, USER)
    assert not site.layout.artifacts_directory.exists()

    register_history_store(site.config)  # as if that server had been used and then stopped
    switch_store(site, redis_url)
    with pytest.raises(InputError, match=r"Redis at redis://127\.0\.0\.1:.*used earlier") as error_info:
        refresh_with_list(site)
    assert find_occurrences(site, USER) == find_occurrences(site, "a-password") == []

    (stale_file,) = [file for file in site.layout.root.glob("shop/stores/*") if str(file) in str(error_info.value)]
    stale_file.unlink()
    refresh_with_list(site)


def test_list_of_an_earlier_release_is_required_once(site):
    ErasureState(users=EARLIER_LIST_DIGEST).save(site.layout)
    with pytest.raises(InputError, match="An earlier release erased users"):
        refresh_with_list(site, "new-request")
    with pytest.raises(InputError, match="An earlier release erased users"):
        export_histories(site)
    assert "3 of 3 listed ids matched; 4 erased in all" in refresh_with_list(site, USER, "7", OTHER_USER)
    refresh_with_list(site)
    assert USER not in export_histories(site)


def test_changed_list_of_an_earlier_release_can_be_accepted(site):
    ErasureState(users=EARLIER_LIST_DIGEST).save(site.layout)
    refresh_with_list(site, OTHER_USER, USER, "7", options=["--accept-erasure-list"])
    assert "3 erased in all" in refresh_with_list(site)
