"""Exporting a recommender as a SavedModel with the signatures of `facetrec.schema.signatures`."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from facetrec.models.base.tracing import trace_function
from facetrec.models.recommender.two_stage import TwoStageRecommender
from facetrec.schema.signatures import SIGNATURES
from facetrec.serving.saved_model import checkpoint_keys, warmup
from facetrec.serving.saved_model.flat_graph import read_flat_saved_model
from facetrec.store.version_files import GRAPH_FILE


def export_recommender(
    recommender: TwoStageRecommender, model_name: str, path: str, warmup_inputs: Mapping[str, Any]
) -> None:
    """Save a trained recommender at `path`, with its variables under the keys of `checkpoint_keys`."""
    root = checkpoint_keys.build_checkpoint_root(recommender, checkpoint_keys.KEY_GROUPS[model_name])
    write_saved_model(root, recommender, model_name, path, warmup_inputs)


def write_saved_model(
    root: tf.Module, implementation: Any, model_name: str, path: str, warmup_inputs: Mapping[str, Any]
) -> None:
    """Save the variables that `root` tracks, and the method of `implementation` that has each signature's name.

    `warmup_inputs` holds one realistic instance's value for each input, and becomes the warm-up requests.
    """
    signatures = {}
    for name, input_names in SIGNATURES[model_name].items():
        signatures[name] = trace_function(getattr(implementation, name), input_names)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, path, signatures, options)
    _flatten_graph_file(path)
    warmup.write_requests(path, model_name, warmup_inputs)


def _flatten_graph_file(path: str) -> None:
    saved_model = read_flat_saved_model(path)
    with tf.io.gfile.GFile(f"{path}/{GRAPH_FILE}", "wb") as stream:
        stream.write(saved_model.SerializeToString(deterministic=True))
    tf.io.gfile.remove(f"{path}/fingerprint.pb")  # optional, and a hash of the graph before flattening
