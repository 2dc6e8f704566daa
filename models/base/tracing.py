"""Tracing of functions whose inputs are those of the SavedModel's signatures."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from facetrec.schema.signatures import INPUT_SPECS


def trace_function(function: Callable[..., Any], input_names: Iterable[str]) -> Any:
    """Return the concrete function of `function`, which takes the named signature inputs as keyword arguments."""
    input_specs = {name: get_input_spec(name) for name in input_names}
    return tf.function(function, autograph=False).get_concrete_function(**input_specs)


def fill_default_options(inputs: dict[str, tf.Tensor], option_names: Iterable[str]) -> dict[str, tf.Tensor]:
    """Return `inputs` with each missing option at its default, which is 0 or "". `inputs` must include `k`."""
    batch_size = tf.size(inputs["k"])
    defaults = {}
    for name in option_names:
        spec = INPUT_SPECS[name]
        shape = [batch_size, 1] if spec.is_list else [batch_size]
        defaults[name] = tf.zeros(shape, spec.dtype)
    return defaults | inputs


def get_input_spec(name: str) -> tf.TensorSpec:
    """Return the spec of a signature input: [batch_size, length] for a list, and else [batch_size]."""
    spec = INPUT_SPECS[name]
    shape = [None, None] if spec.is_list else [None]
    return tf.TensorSpec(shape, spec.dtype, name)
