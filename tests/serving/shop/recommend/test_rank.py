import time


def test_rank_request_sends_the_current_time(site):
    with site.run_api() as api:
        api.post_event("u", "i6")
        start_time = int(time.time())
        api.call("POST", "/rank", {"user": "u", "candidates": ["i2"]})
        [call] = [call for call in site.model_server.calls if call.signature == "rank_at"]
    assert start_time <= call.instances[0]["now"] <= time.time() + 1
