"""Requests for a model that an earlier release pushed, which has fewer signatures and options."""

import numpy as np

from facetrec.errors import InputError
from facetrec.schema.arrays import Arrays
from facetrec.schema.signatures import OPTION_INPUTS, SIGNATURES

_LEGACY_SIGNATURES = {"recommend_at": "recommend_filtered", "similar_filtered": "similar", "rank_at": "rank"}


def convert_to_legacy_request(model_name: str, signature: str, inputs: Arrays) -> tuple[str, Arrays]:
    """Return the legacy signature that replaces `signature`, and its inputs.

    A legacy signature has no `now` input, so `now` is ignored and it scores for the time right after the history.
    `exclude="auto"` becomes `"bought"`.

    Raises:
        InputError: If there is no such signature, or `inputs` set an option that it lacks.
    """
    if signature not in _LEGACY_SIGNATURES:
        raise _create_unsupported_error(signature)
    legacy_signature = _LEGACY_SIGNATURES[signature]
    legacy_input_names = SIGNATURES[model_name][legacy_signature]
    for name in OPTION_INPUTS:
        if name != "now" and name in inputs and name not in legacy_input_names and inputs[name].any():
            raise _create_unsupported_error(name)

    legacy_inputs = {name: inputs[name] for name in legacy_input_names}
    if "exclude" in legacy_inputs:
        legacy_inputs["exclude"] = np.where(inputs["exclude"] == "auto", "bought", inputs["exclude"])
    return legacy_signature, legacy_inputs


def _create_unsupported_error(feature_name: str) -> InputError:
    return InputError(f"This model was pushed before `{feature_name}` existed; run `facetrec run` to push a new one.")
