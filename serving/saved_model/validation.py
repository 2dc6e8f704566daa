"""The serving check: a SavedModel must load as in TF Serving, and every signature must return valid outputs."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
import tensorflow as tf

from facetrec.models.base.tf_internals import requires_xla
from facetrec.schema.assertions import extract_assertion_message
from facetrec.schema.padding import repeat_instance
from facetrec.serving.saved_model import warmup
from facetrec.serving.saved_model.loader import LoadedModel
from facetrec.store.io import local_copy
from facetrec.store.version_files import CHECKPOINT_PREFIX

PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
# More than 1, because the server batches requests and splits each output along its first dimension.
VALIDATION_BATCH_SIZE = 2


def validate_saved_model(path: str) -> list[str]:
    """Load the SavedModel at `path`, and return one sentence for each error. An empty list means that it is valid."""
    try:
        with local_copy.open_for_reading(path) as local_directory, closing(LoadedModel(local_directory)) as model:
            return validate_loaded_model(model, local_directory)
    except Exception as error:  # a corrupt file can raise any exception
        return [f"The model does not load: {get_error_message(error)}"]


def validate_loaded_model(model: LoadedModel, path: str) -> list[str]:
    """Return the errors of a model that was loaded from `path`. This also warms up each signature."""
    return [*_find_unsupported_ops(model), *_find_non_finite_weights(path), *_find_invalid_outputs(model, path)]


def get_error_message(error: Exception) -> str:
    """Return the cause of `error`, without the node names and stack frames that TensorFlow adds."""
    message = getattr(error, "message", str(error))
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    return extract_assertion_message(message) or (lines[0] if lines else repr(error))


def _find_unsupported_ops(model: LoadedModel) -> Iterator[str]:
    graph = model.meta_graph.graph_def
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    function_names = {function.signature.name for function in functions}
    supported_ops = (set(dir(tf.raw_ops)) - PYTHON_OPS) | function_names
    for op in sorted({node.op for node in nodes} - supported_ops):
        yield f"Stock TF Serving has no {op} op."
    if any(map(requires_xla, [*nodes, *functions])):
        yield "A function must be compiled by XLA, which stock TF Serving has turned off."


def _find_non_finite_weights(path: str) -> Iterator[str]:
    reader = tf.train.load_checkpoint(f"{path}/{CHECKPOINT_PREFIX}")
    for name, dtype in reader.get_variable_to_dtype_map().items():
        if dtype.is_floating and not np.isfinite(reader.get_tensor(name)).all():
            yield f"The weights {name.partition('/.ATTRIBUTES')[0]} are not finite."


def _find_invalid_outputs(model: LoadedModel, path: str) -> Iterator[str]:
    # The model's own list of signatures is used, because a version from an earlier release has fewer.
    requests = list(warmup.read_requests(path))
    requested_signatures = {request.signature for request in requests}
    for signature in sorted(requested_signatures ^ model.signatures.keys()):
        yield f"The signature {signature} or its warm-up request is missing."

    for _, signature, inputs in requests:
        if signature not in model.signatures:
            continue
        batch = {name: repeat_instance(values, VALIDATION_BATCH_SIZE) for name, values in inputs.items()}
        try:
            outputs = model.call(signature, batch)
        except tf.errors.OpError as error:
            yield f"The signature {signature} fails: {get_error_message(error)}"
            continue
        for name, values in outputs.items():
            if np.shape(values)[:1] != (VALIDATION_BATCH_SIZE,):
                yield f"The output {name} of {signature} has no batch dimension."
            elif values.dtype.kind == "f" and not np.isfinite(values).all():
                yield f"The output {name} of {signature} is not finite."
