"""Wrappers for every private API of TensorFlow and Keras that facetrec uses. An upgrade may break any of them.

The only other use is in `LazyAdam`, which overrides the private hooks of Keras's optimizers.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.python.framework import op_def_registry

_XLA_ATTRIBUTE = "_XlaMustCompile"


def is_compiled() -> bool:
    """Return whether XLA will compile the function that is being traced."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def requires_xla(definition: Any) -> bool:
    """Return whether a `NodeDef` or `FunctionDef` was traced with `jit_compile=True`."""
    return _XLA_ATTRIBUTE in definition.attr and definition.attr[_XLA_ATTRIBUTE].b


def disable_autocast(layer: Any) -> None:
    """Stop `layer` from casting its inputs under mixed precision. TFRS's tasks have no `dtype` parameter."""
    layer._autocast = False


def create_slots(optimizer: Any, weights: list[tf.Variable]) -> None:
    """Create a legacy optimizer's variables for `weights` now, instead of at its first step."""
    optimizer._create_all_weights(weights)


def map_replica_specs(function: Callable[[tf.TypeSpec], tf.TypeSpec], spec: tf.TypeSpec) -> tf.TypeSpec:
    """Apply `function` to each replica's spec in the `spec` of a distributed value, and return the new spec."""
    return type(spec)(*map(function, spec._value_specs))


def get_transform_resources(layer: Any) -> Any:
    """Return the lookup tables and assets of Transform's Keras layer, which a module must track to be saved."""
    return layer._saved_model_loader_tracked_dict


def get_op_def(op_name: str) -> Any:
    """Return the `OpDef` of a registered op."""
    return op_def_registry.get(op_name)


def iterate_records(path: str) -> Iterator[bytes]:
    """Read a TFRecord file as `tf.compat.v1.io.tf_record_iterator` does, without its deprecation warning.

    tf.data would run an op, which initialises every GPU.
    """
    return tf.compat.v1.io.tf_record_iterator.__wrapped__(path)


def make_session_callable(
    session: tf.compat.v1.Session, feeds: Iterable[str], fetches: Iterable[str]
) -> Callable[..., list[np.ndarray]]:
    """Return `session.run` for fixed tensor names, which `run` would resolve in Python on every call."""
    return session._make_callable_from_options(CallableOptions(feed=feeds, fetch=fetches))
