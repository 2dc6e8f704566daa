"""Matching ids and rejects against keyed hashes."""

import pyarrow as pa
import pytest

from facetrec.reader.tables.erased_ids import hash_id
from facetrec.store.state.erasure_record import ErasureRecord

LISTED_IDS = ["ann@example.com", "7", "listed-cookie"]
EXPECTED_MATCHES = {
    "ann@example.com": True,
    " ann@example.com ": True,
    "7.0": True,
    "007": False,
    "session:cookie": True,
    "guest-cookie": True,
    "cookie": False,
    "session:listed-cookie": True,
    "session:other": False,
    "bob": False,
}


@pytest.fixture(params=[LISTED_IDS, []], ids=["listed", "recorded only"])
def erased_ids(request):
    record = ErasureRecord()
    record.add_listed_ids(LISTED_IDS)
    record.add_sessions({"cookie": "7"})
    return record.build_erased_ids(request.param, session_prefix="guest-")


def test_hash_is_unchanged_and_depends_on_the_key():
    assert hash_id(b"key", "7") == "490fbfc8e7640694c9aa2694d4665c11"
    assert hash_id(b"another key", "7") != hash_id(b"key", "7")


def test_mask_and_membership_match_users_and_sessions(erased_ids):
    visitors = list(EXPECTED_MATCHES)
    assert {visitor: visitor in erased_ids for visitor in visitors} == EXPECTED_MATCHES
    assert erased_ids.compute_mask(pa.chunked_array([visitors, visitors])).tolist() == 2 * [*EXPECTED_MATCHES.values()]


def test_rejects_that_may_be_an_erased_visitors_lose_their_text(erased_ids):
    rejects = pa.table({"text": ["ann@example.com,,buy", ",cookie,i1", "bob,,buy"]})
    assert erased_ids.redact_rejects(rejects)["text"].to_pylist() == ["", "", "bob,,buy"]
