"""Importing the models before and after TensorFlow has resolved `tf.keras`."""

import subprocess
import sys
import warnings

import tensorflow as tf

from facetrec.legacy_keras import ensure_legacy_keras
from tests.support.environment import get_clean_environment

KERAS_3_FIRST_PROGRAM = """
import tensorflow as tf
from tensorflow.keras import layers
assert tf.keras.version().startswith("3.")

from facetrec.models.mamf.network import Mamf

import keras, tf_keras
from tensorflow.keras.layers import Dense
assert issubclass(Mamf, tf.keras.Model) and tf.keras.Model is tf_keras.Model
assert Dense is tf_keras.layers.Dense and tf.optimizers.Adam is tf_keras.optimizers.Adam
assert keras.version().startswith("3.")
"""


def test_models_import_after_keras_3_was_used_and_warn_once():
    command = [sys.executable, "-c", KERAS_3_FIRST_PROGRAM]
    process = subprocess.run(command, capture_output=True, text=True, env=get_clean_environment())
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("import facetrec before TensorFlow") == 1


def test_nothing_changes_if_facetrec_was_imported_first():
    original_path = list(tf.__path__)
    with warnings.catch_warnings(action="error"):
        ensure_legacy_keras()
    assert list(tf.__path__) == original_path
