"""Loading a SavedModel into a TF1 session, as TF Serving does. The graph of an earlier release is flattened first."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from upath import UPath

from facetrec.models.base.tf_internals import make_session_callable
from facetrec.schema.columns import USER
from facetrec.schema.user_id_format import UserIdFormat
from facetrec.serving.saved_model.flat_graph import INIT_OP_COLLECTION, read_flat_saved_model
from facetrec.store.io import local_copy
from facetrec.store.registry.metadata import has_float_user_ids
from facetrec.store.version_files import CHECKPOINT_PREFIX

SignatureFunction = Callable[[Mapping[str, np.ndarray]], dict[str, np.ndarray]]


class LoadedModel:
    """Runs a SavedModel's signatures on the CPU, without the code that built them. It is thread-safe.

    With `busy`, TensorFlow folds the graph's constants. Calls are then slightly faster, and first calls slower.
    """

    def __init__(self, path: str | os.PathLike[str] | UPath, busy: bool = False) -> None:
        self.session = tf.compat.v1.Session(graph=tf.Graph(), config=_build_session_config(busy))
        with local_copy.open_for_reading(path) as local_directory:
            self.meta_graph = read_flat_saved_model(local_directory).meta_graphs[0]
            _restore_session(self.session, self.meta_graph, local_directory)
            self._has_float_user_ids = has_float_user_ids(UPath(local_directory))
        self.signatures = dict(self.meta_graph.signature_def)
        self._functions: dict[str, SignatureFunction] = {}
        self._functions_lock = threading.Lock()
        # This also runs at exit, while TensorFlow can still release the callables.
        weakref.finalize(self, self._functions.clear)

    def call(self, signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Run a signature. String inputs may be `str` or `bytes`, and string outputs are `bytes`."""
        if self._has_float_user_ids and USER in inputs:
            user_ids = [UserIdFormat.FLOAT.convert_id(tf.compat.as_str(user_id)) for user_id in inputs[USER]]
            inputs = {**inputs, USER: np.array(user_ids, object)}
        function = self._functions.get(signature)
        if function is None:
            with self._functions_lock:
                function = self._functions.get(signature) or self._build_function(signature)
                self._functions[signature] = function
        return function(inputs)

    def close(self) -> None:
        """Release the session and its variables."""
        self._functions.clear()
        self.session.close()

    def _build_function(self, signature: str) -> SignatureFunction:
        input_infos = dict(self.signatures[signature].inputs)
        output_infos = dict(self.signatures[signature].outputs)
        input_dtypes = {name: tf.as_dtype(info.dtype).as_numpy_dtype for name, info in input_infos.items()}
        feeds = [info.name for info in input_infos.values()]
        fetches = [info.name for info in output_infos.values()]
        run_session = make_session_callable(self.session, feeds, fetches)

        def call_signature(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            outputs = run_session(*(np.asarray(inputs[name], dtype) for name, dtype in input_dtypes.items()))
            return dict(zip(output_infos, outputs, strict=True))

        return call_signature


def _build_session_config(busy: bool) -> ConfigProto:
    # A request consists of many small ops, which run faster on the caller's thread than in a thread pool.
    config = ConfigProto(inter_op_parallelism_threads=-1, device_count={"GPU": 0})
    # Grappler would take about a second for each signature, and gains little on a flat graph without repeated nodes.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = "L1" if busy else "L0"
    return config


def _restore_session(session: tf.compat.v1.Session, meta_graph: MetaGraphDef, directory: str) -> None:
    """Import the graph, restore its variables, and initialise its lookup tables from the asset files."""
    with session.graph.as_default():
        tf.graph_util.import_graph_def(meta_graph.graph_def, name="")
    saver = meta_graph.saver_def
    session.run(saver.restore_op_name, {saver.filename_tensor_name: f"{directory}/{CHECKPOINT_PREFIX}"})
    assets = meta_graph.asset_file_def
    asset_paths = {asset.tensor_info.name: f"{directory}/assets/{asset.filename}" for asset in assets}
    session.run(meta_graph.collection_def[INIT_OP_COLLECTION].node_list.value[0], asset_paths)
