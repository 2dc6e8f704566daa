"""The shop API and the reader agree on which strings are one id, and on what a return does."""

from facetrec.serving.batch.inputs import read_user_rows
from facetrec.store.state.event_log import rotate_events

FLOAT_EVENTS_CSV = "user,item,behavior,timestamp\n12583.0,i1,buy,1700000000\n17850.0,i2,view,1700000000\n"


def test_integer_and_float_spellings_find_the_same_user(site):
    with site.skip_export().run_api() as api:  # the export has no numeric ids yet, so these are logged as they are sent
        api.post_event("12583", "i3", timestamp=1700000010)
        api.post_event(None, "i4", session="s", timestamp=1700000020)
        api.call("PUT", "/sessions/s", {"user": "12583"})
    for cache_file in (site.layout.local_directory / "shop").glob("*.sqlite*"):
        cache_file.unlink()
    site.replace_file("events.csv", FLOAT_EVENTS_CSV)

    expected_items = ["i1", "i3", "i4", "i5"]
    with site.load_export().run_api() as api:
        assert api.post_event(12583, "i5", id="e")["stored"] == 1
        assert api.post_event("12583.0", "i5", id="e")["duplicates"] == 1
        assert api.get_history("12583") == api.get_history("12583.0") == expected_items
        assert api.get_items("/users/12583/recommendations") == api.get_items("/users/12583.0/recommendations")
        assert api.get_history("012583") == []
    rotate_events(site.layout)
    for user in ("12583", "12583.0"):
        rows, _ = read_user_rows(site.config, "maint", user)
        assert rows["item"].to_pylist() == expected_items


def test_spaces_around_an_id_count(site):
    site.replace_file("events.csv", "user,item,behavior,timestamp\nann ,i1 ,buy,1700000000\nann,i2,view,1700000000\n")
    site.replace_file("items.csv", "item,title\ni1,Pan\ni1 ,Spaced pan\n")
    with site.load_export().run_api() as api:
        api.post_event("ann ", "i3")
        assert api.get_history("ann%20") == ["i1 ", "i3"]
        assert api.get_history("ann") == ["i2"]
        assert api.set_availability("i1%20", False) == {"item": "i1 ", "title": "Spaced pan", "available": False}
        assert "i1" in api.get_items("/trending?blocked=i1%20")
        assert api.send("POST", "/events", [{"user": " ", "item": "i1", "behavior": "view"}]).status == 422

        api.post_event("ann ", "i1 ", "buy", quantity=-1)
        assert api.get_history("ann%20") == ["i3"]
