"""Saving a network's weights with the raw id of each table row, and transferring them into another network."""

import numpy as np
import pandas as pd
from upath import UPath

from facetrec.components.plugin import Learner
from facetrec.errors import InputError
from facetrec.serving.saved_model.format_v1 import migrate_weight_name
from facetrec.store.registry.metadata import read_weights_metadata
from facetrec.store.registry.weights import WEIGHTS_FORMAT, read_weights, write_weights
from facetrec.store.version_files import WEIGHTS_FILE


def save_network_weights(learner: Learner, version: UPath, settings_hash: str, known_items: list[str]) -> None:
    """Write the weights file of `version`. `known_items` are the ids that have rows in the training data."""
    # Tables that share one array of ids store it once.
    distinct_id_arrays = {id(ids): ids for ids in learner.table_ids.values()}
    id_list_indices = {identity: index for index, identity in enumerate(distinct_id_arrays)}
    metadata = {
        "format": WEIGHTS_FORMAT,
        "settings": settings_hash,
        "items": known_items,
        "ids": [_decode_ids(ids) for ids in distinct_id_arrays.values()],
        "tables": {name: id_list_indices[id(ids)] for name, ids in learner.table_ids.items()},
    }
    write_weights(version, {weight.name: weight.numpy() for weight in learner.network.weights}, metadata)


def transfer_weights(version: UPath, learner: Learner) -> None:
    """Assign the weights of `version`, which was trained with the same settings, to the learner's network.

    Table rows are matched by raw id, and the rows of new ids keep their initial values. So does any other weight
    whose shape has changed with the data. Raises `InputError` if the version lacks one of the network's weights.
    """
    metadata = read_weights_metadata(version)
    stored_arrays = read_weights(version)
    weights = learner.network.weights
    if metadata["format"] == 1:
        stored_arrays = {migrate_weight_name(name): values for name, values in stored_arrays.items()}
        # Format 1 predates some of the non-trainable weights, which calibration sets.
        weights = [weight for weight in weights if weight.trainable or weight.name in stored_arrays]

    missing_names = {weight.name for weight in weights} - stored_arrays.keys()
    missing_names |= learner.table_ids.keys() - metadata["tables"].keys()
    if missing_names:
        raise InputError(
            f"{version / WEIGHTS_FILE} lacks the weights {sorted(missing_names)}; "
            "set `warm_start: false` to train without it."
        )

    for weight in weights:
        stored_values = stored_arrays[weight.name]
        if weight.name in learner.table_ids and stored_values.shape[1:] == weight.shape[1:]:
            stored_ids = metadata["ids"][metadata["tables"][weight.name]]
            stored_indices = _find_stored_indices(stored_ids, learner.table_ids[weight.name])
            is_stored = stored_indices >= 0
            values = weight.numpy()
            values[is_stored] = stored_values[stored_indices[is_stored]]
            weight.assign(values)
        elif stored_values.shape == weight.shape:
            weight.assign(stored_values)


def _find_stored_indices(stored_ids: list[str], ids: np.ndarray) -> np.ndarray:
    """Return the first index in `stored_ids` of each of `ids`, or -1."""
    index_by_id = pd.Series(range(len(stored_ids)), stored_ids)
    index_by_id = index_by_id[~index_by_id.index.duplicated()]
    return index_by_id.reindex(_decode_ids(ids), fill_value=-1).to_numpy()


def _decode_ids(ids: np.ndarray) -> list[str]:
    return [value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value) for value in ids]
