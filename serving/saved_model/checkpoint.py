"""A SavedModel's checkpoint as NumPy arrays, addressed by the keys of `checkpoint_keys`."""

import tempfile
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import tensorflow as tf

from facetrec.errors import InputError
from facetrec.serving.saved_model.checkpoint_keys import KEY_GROUPS, WILDCARD, KeyGroup, build_checkpoint_root
from facetrec.store.version_files import CHECKPOINT_PREFIX

# TensorFlow names each tensor `KEY/.ATTRIBUTES/KIND`, and stores the object graph beside them.
_ATTRIBUTE_SEPARATOR = "/.ATTRIBUTES/"
_VARIABLE_VALUE = "VARIABLE_VALUE"
_LOOKUP_KEYS = "table-keys"
_LOOKUP_VALUES = "table-values"


class Checkpoint:
    """The tensors of one checkpoint. Reading or replacing a key that it lacks raises `InputError`."""

    def __init__(self, tensors: dict[str, np.ndarray], source: str) -> None:
        self._tensors = tensors
        self._source = source

    @classmethod
    def load(cls, saved_model_directory: str) -> Self:
        """Read every tensor of the SavedModel in a local directory."""
        return cls(_read_tensors(f"{saved_model_directory}/{CHECKPOINT_PREFIX}"), saved_model_directory)

    @property
    def keys(self) -> set[str]:
        """The keys of its variables and lookup tables."""
        return {name.partition(_ATTRIBUTE_SEPARATOR)[0] for name in self._tensors if _ATTRIBUTE_SEPARATOR in name}

    def validate_keys(self) -> None:
        """Raise `InputError` unless the keys are exactly those of one model.

        An unknown key is an error too, since it may hold per-user values that an erasure would leave behind.
        """
        mismatches = [_compare_keys(self.keys, groups) for groups in KEY_GROUPS.values()]
        missing_keys, unknown_keys = min(mismatches, key=lambda mismatch: sum(map(len, mismatch)))
        if missing_keys or unknown_keys:
            raise InputError(
                f"The checkpoint of {self._source} does not match the stored format: missing keys "
                f"{sorted(missing_keys)}, unknown keys {sorted(unknown_keys)}. Use the release that wrote it, or "
                "delete that version and run `facetrec run`."
            )

    def get_variable(self, key: str) -> np.ndarray:
        """Return the value of a variable. Changes to the array are saved."""
        return self._get_tensor(_format_tensor_name(key, _VARIABLE_VALUE))

    def set_variable(self, key: str, values: np.ndarray) -> None:
        """Replace the value of an existing variable. Its first dimension may change."""
        self._set_tensor(_format_tensor_name(key, _VARIABLE_VALUE), values)

    def get_lookup_table(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys [entry_count] and values [entry_count] of a lookup table."""
        table_keys = self._get_tensor(_format_tensor_name(key, _LOOKUP_KEYS))
        table_values = self._get_tensor(_format_tensor_name(key, _LOOKUP_VALUES))
        return table_keys, table_values

    def set_lookup_table(self, key: str, table_keys: np.ndarray, table_values: np.ndarray) -> None:
        """Replace the entries of an existing lookup table."""
        self._set_tensor(_format_tensor_name(key, _LOOKUP_KEYS), table_keys)
        self._set_tensor(_format_tensor_name(key, _LOOKUP_VALUES), table_values)

    def set_group(self, group: KeyGroup, owner: Any) -> None:
        """Replace every key of `group` with the value at its attribute path in `owner`."""
        root = build_checkpoint_root(owner, [group])
        with tempfile.TemporaryDirectory() as temp_directory:
            tensors = _read_tensors(tf.train.Checkpoint(root).write(f"{temp_directory}/group"))
        for name, values in tensors.items():
            if name.partition(_ATTRIBUTE_SEPARATOR)[0] in group.attribute_paths:
                self._set_tensor(name, values)

    def save(self, saved_model_directory: str) -> None:
        """Write the tensors as the checkpoint of the SavedModel in a local directory."""
        tf.io.gfile.makedirs(f"{saved_model_directory}/variables")
        tf.raw_ops.SaveV2(
            prefix=f"{saved_model_directory}/{CHECKPOINT_PREFIX}",
            tensor_names=list(self._tensors),
            shape_and_slices=[""] * len(self._tensors),
            tensors=[tf.constant(values) for values in self._tensors.values()],
        )

    def _get_tensor(self, name: str) -> np.ndarray:
        self._require_tensor(name)
        return self._tensors[name]

    def _set_tensor(self, name: str, values: np.ndarray) -> None:
        self._require_tensor(name)
        self._tensors[name] = values

    def _require_tensor(self, name: str) -> None:
        if name not in self._tensors:
            raise InputError(f"The checkpoint of {self._source} has no tensor {name!r}.")


def _format_tensor_name(key: str, kind: str) -> str:
    return f"{key}{_ATTRIBUTE_SEPARATOR}{kind}"


def _read_tensors(prefix: str) -> dict[str, np.ndarray]:
    reader = tf.train.load_checkpoint(prefix)
    dtypes = reader.get_variable_to_dtype_map()
    return {name: np.array(reader.get_tensor(name), dtype.as_numpy_dtype) for name, dtype in dtypes.items()}


def _compare_keys(stored_keys: set[str], groups: Iterable[KeyGroup]) -> tuple[set[str], set[str]]:
    """Return the keys of `groups` that `stored_keys` lacks, and the stored keys that no group has."""
    missing_keys: set[str] = set()
    unknown_keys = set(stored_keys)
    for group in groups:
        fixed_keys = {key for key in group.attribute_paths if not key.endswith(WILDCARD)}
        prefixes = tuple(key.removesuffix("*") for key in group.attribute_paths if key.endswith(WILDCARD))
        present_keys = {key for key in stored_keys if key in fixed_keys or key.startswith(prefixes)}
        unknown_keys -= present_keys
        if present_keys or group.condition is None:
            missing_keys |= fixed_keys - present_keys
    return missing_keys, unknown_keys
