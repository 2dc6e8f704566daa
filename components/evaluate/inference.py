"""Prediction through the exported signatures of the models under evaluation."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from facetrec.components.evaluate import gate
from facetrec.components.evaluate.ranking_metrics import K
from facetrec.schema import padding
from facetrec.schema.arrays import Arrays
from facetrec.schema.signatures import SIGNATURES
from facetrec.serving.client.request import SignatureRequest
from facetrec.serving.saved_model.loader import LoadedModel


def select_signatures(
    models: Mapping[str, LoadedModel], ranked: bool, new_items: bool
) -> dict[str, tuple[LoadedModel, str]]:
    """Return the model and the signature to evaluate under each result name.

    Each of `models` is evaluated through its newest recommendation signature. With `ranked` (the ranker is enabled),
    the candidate's network is also evaluated alone. `new_items` means that the task's targets are new to their users.
    The networks are trained for such a task, so the live model's network is then evaluated alone as well.
    """
    signatures = {
        name: (model, "recommend_at" if "recommend_at" in model.signatures else "recommend_filtered")
        for name, model in models.items()
    }
    if not ranked:
        return signatures
    networks = {gate.NETWORK: models[gate.MODEL]}
    if new_items and gate.LIVE in models:
        networks[gate.LIVE_NETWORK] = models[gate.LIVE]
    for name, model in networks.items():
        if "retrieve" in model.signatures:
            signatures[name] = (model, "retrieve")
    return signatures


def predict_recommendations(
    model: LoadedModel, model_name: str, signature: str, batches: Iterable[tuple[np.ndarray, Arrays]], **options: Any
) -> dict[str, list[list]]:
    """Call `signature` on every batch, and return each output as one unpadded list for each instance.

    A batch is a pair of instance indices [batch_size] and inputs. The lists are ordered by instance index. `options`
    apply to all instances. An input that neither supplies has its default value, and `k` defaults to `K`. Inputs and
    options that the signature doesn't take are ignored.
    """
    input_names = SIGNATURES[model_name][signature]
    filtered_batches = [
        (indices, {name: inputs[name] for name in input_names if name in inputs}) for indices, inputs in batches
    ]
    if not filtered_batches:
        return {}
    _, first_inputs = filtered_batches[0]
    shared_inputs = {
        name: options.get(name, padding.get_default_value(name)) for name in input_names if name not in first_inputs
    }
    shared_inputs["k"] = options.get("k", K)
    request = SignatureRequest(model_name, signature, **shared_inputs)

    outputs_by_index: dict[int, dict[str, list]] = {}
    for indices, batch_outputs in request.predict_batches(model.call, filtered_batches):
        outputs_by_index.update(zip(indices, _split_outputs(batch_outputs), strict=True))
    instance_outputs = [outputs_by_index[index] for index in sorted(outputs_by_index)]
    output_names = next(iter(instance_outputs), ())
    return {name: [outputs[name] for outputs in instance_outputs] for name in output_names}


def _split_outputs(batch_outputs: Arrays) -> Iterator[dict[str, list]]:
    """Yield each instance's row of the [batch_size, k] outputs, with strings decoded and padding removed."""
    decoded_outputs = {name: padding.decode_strings(values) for name, values in batch_outputs.items()}
    for row_index, is_item in enumerate(batch_outputs["items"] != b""):
        yield {name: values[row_index][is_item].tolist() for name, values in decoded_outputs.items()}
