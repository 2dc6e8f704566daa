"""Makes `tf.keras` refer to Keras 2 in a process that imported TensorFlow before facetrec.

TensorFlow Recommenders needs `tf.keras` to be Keras 2 (the `tf_keras` package). Importing facetrec sets
TF_USE_LEGACY_KERAS=1, but TensorFlow resolves `tf.keras` only once. TFX's command line, and any script that imports
TFX first, has by then resolved it to Keras 3.
"""

import importlib
import sys
import warnings
from pathlib import Path

_KERAS_2_API = "tf_keras.api._v2.keras"
_TF_KERAS_MODULE = "tensorflow.keras"
_TF_ALIASES = ("initializers", "losses", "metrics", "optimizers")  # tf.losses is tf.keras.losses, and so on


class KerasVersionWarning(UserWarning):
    """`tf.keras` was in use as Keras 3, and now refers to Keras 2."""


def ensure_legacy_keras() -> None:
    """Point `tf.keras` at Keras 2 if TensorFlow was imported without TF_USE_LEGACY_KERAS. Never imports TensorFlow.

    `import keras` still gives Keras 3, and existing Keras 3 objects are unaffected.
    """
    tensorflow = sys.modules.get("tensorflow")
    if tensorflow is None:
        return
    keras_2 = importlib.import_module(_KERAS_2_API)
    # `import tensorflow.keras` searches tensorflow.__path__, where TF_USE_LEGACY_KERAS puts this directory.
    api_directory = str(Path(keras_2.__path__[0]).parent)
    if api_directory in tensorflow.__path__:
        return
    if tensorflow.keras.Model is not keras_2.Model:
        warnings.warn(
            "`tf.keras` was Keras 3, and facetrec has switched it to Keras 2 (tf_keras), which its models need. "
            "Layers, optimizers and callbacks that were imported from it earlier don't work with those models. "
            "To avoid the switch, import facetrec before TensorFlow and TFX, or set TF_USE_LEGACY_KERAS=1.",
            KerasVersionWarning,
            stacklevel=2,
        )
    tensorflow.__path__.insert(0, api_directory)
    for name in list(sys.modules):
        if name == _TF_KERAS_MODULE or name.startswith(f"{_TF_KERAS_MODULE}."):
            del sys.modules[name]
    vars(tensorflow).update(keras=keras_2, **{alias: getattr(keras_2, alias) for alias in _TF_ALIASES})
