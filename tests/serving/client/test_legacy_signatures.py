import pytest

from facetrec import InputError
from facetrec.schema.padding import build_input_array
from facetrec.schema.signatures import SIGNATURES
from facetrec.serving.client.errors import SignatureNotFoundError
from facetrec.serving.client.request import SignatureRequest

USER_INPUTS = {"user": build_input_array("user", ["u1"])}


def call_legacy_model(signature, inputs):
    """Return the inputs, as a fake model that only has `recommend_filtered`."""
    if signature != "recommend_filtered":
        raise SignatureNotFoundError.from_signature(signature)
    return inputs


def test_legacy_request_ignores_now_and_excludes_bought_items_for_auto():
    request = SignatureRequest.create_top_k("mamf", 3, now=1_700_000_000, exclude="auto")
    inputs = request.predict(call_legacy_model, USER_INPUTS)
    assert tuple(inputs) == SIGNATURES["mamf"]["recommend_filtered"]
    assert inputs["exclude"].tolist() == ["bought"]


def test_option_or_signature_without_legacy_equivalent_is_rejected():
    with pytest.raises(InputError, match="pushed before `max_price`"):
        SignatureRequest.create_top_k("mamf", 3, max_price=5).predict(call_legacy_model, USER_INPUTS)
    with pytest.raises(InputError, match="pushed before `trending`"):
        SignatureRequest.create_top_k("mamf", 3, "trending").predict(call_legacy_model, {})


def test_version_without_rank_at_ranks_without_now():
    def call_model(signature, inputs):
        if signature != "rank":
            raise SignatureNotFoundError.from_signature(signature)
        return inputs

    inputs = SignatureRequest.create_ranking("mamf", ["a"], now=1_700_000_000).predict(call_model, USER_INPUTS)
    assert {name: values.tolist() for name, values in inputs.items()} == {"user": ["u1"], "candidates": [["a"]]}
