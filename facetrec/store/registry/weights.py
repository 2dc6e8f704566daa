"""A version's weights file: the network's arrays by Keras weight name, with the raw id of each table row.

Its metadata entry is JSON with the fields `format`, `settings` (a hash), `items` (those with training data), `ids`
(lists of raw ids) and `tables` (for each table's weight name, an index into `ids`).
"""

import json
from collections.abc import Mapping

import numpy as np
from upath import UPath

from facetrec.errors import InputError
from facetrec.schema import columns as c
from facetrec.store.registry.metadata import WEIGHTS_METADATA_KEY, read_weights_metadata
from facetrec.store.version_files import WEIGHTS_FILE

WEIGHTS_FORMAT = 2
USER_TABLE_WEIGHT = f"{c.USER}/table:0"


def read_weights(version: UPath) -> dict[str, np.ndarray]:
    """Return the stored arrays by weight name."""
    with (version / WEIGHTS_FILE).open("rb") as stream, np.load(stream) as archive:
        return {name: archive[name] for name in archive.files if name != WEIGHTS_METADATA_KEY}


def write_weights(version: UPath, arrays: Mapping[str, np.ndarray], metadata: dict) -> None:
    """Write `arrays` and `metadata` as the weights file of `version`."""
    weights_file = version / WEIGHTS_FILE
    weights_file.parent.mkdir(parents=True, exist_ok=True)
    encoded_metadata = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
    with weights_file.open("wb") as stream:
        np.savez(stream, **arrays, **{WEIGHTS_METADATA_KEY: encoded_metadata})


def copy_without_users(version: UPath, output_directory: UPath, erased_users: set[str]) -> None:
    """Write the weights file of a MAMF version to `output_directory`, without the ids and rows of `erased_users`."""
    metadata = read_weights_metadata(version)
    arrays = read_weights(version)
    if USER_TABLE_WEIGHT not in arrays or USER_TABLE_WEIGHT not in metadata["tables"]:
        raise InputError(f"Can't erase users from {version / WEIGHTS_FILE}: it has no table {USER_TABLE_WEIGHT!r}.")
    id_list_index = metadata["tables"][USER_TABLE_WEIGHT]
    user_ids = metadata["ids"][id_list_index]
    is_retained = [user not in erased_users for user in user_ids]
    arrays[USER_TABLE_WEIGHT] = arrays[USER_TABLE_WEIGHT][is_retained]
    metadata["ids"][id_list_index] = [user for user in user_ids if user not in erased_users]
    write_weights(output_directory, arrays, metadata)


def read_settings_hash(version: UPath) -> str:
    """Return the hash of the settings that the weights were trained with."""
    return read_weights_metadata(version)["settings"]


def read_known_items(version: UPath) -> list[str]:
    """Return the ids of the items that had rows in the training data."""
    return read_weights_metadata(version)["items"]
