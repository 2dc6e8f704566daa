"""The warm-up requests that TF Serving replays before a version receives traffic: one for each signature."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from facetrec.models.base.tf_internals import iterate_records
from facetrec.schema.padding import build_input_array, get_default_value
from facetrec.schema.signatures import SIGNATURES

WARMUP_DIRECTORY = "assets.extra"
WARMUP_FILE = f"{WARMUP_DIRECTORY}/tf_serving_warmup_requests"


class WarmupRequest(NamedTuple):
    model_name: str
    signature: str
    inputs: dict[str, np.ndarray]  # each with a batch size of 1


def write_requests(path: str, model_name: str, warmup_inputs: Mapping[str, Any]) -> None:
    """Write a request for each signature into the SavedModel at `path`.

    `warmup_inputs` holds one instance's values. An input that it lacks gets its default value.
    """
    tf.io.gfile.makedirs(f"{path}/{WARMUP_DIRECTORY}")
    with tf.io.TFRecordWriter(f"{path}/{WARMUP_FILE}") as writer:
        for signature, input_names in SIGNATURES[model_name].items():
            log = PredictionLog()
            request = log.predict_log.request
            request.model_spec.name = model_name
            request.model_spec.signature_name = signature
            for name in input_names:
                value = warmup_inputs.get(name, get_default_value(name))
                request.inputs[name].CopyFrom(tf.make_tensor_proto(build_input_array(name, [value])))
            writer.write(log.SerializeToString())


def read_requests(path: str) -> Iterator[WarmupRequest]:
    """Yield the warm-up requests of the SavedModel at `path`."""
    for record in iterate_records(f"{path}/{WARMUP_FILE}"):
        request = PredictionLog.FromString(record).predict_log.request
        inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
        yield WarmupRequest(request.model_spec.name, request.model_spec.signature_name, inputs)
