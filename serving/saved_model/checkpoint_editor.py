"""Writing a copy of a SavedModel whose tables hold the current catalogue, ratings and erasures.

Nothing is traced, because the graph reads tables of any length.
"""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
from upath import UPath

from facetrec.models.recommender.rating_history import RatingHistory
from facetrec.models.retrieval.item_table import ItemTable
from facetrec.models.retrieval.ivf_index import compute_max_block_boosts
from facetrec.schema import columns as c
from facetrec.schema.signatures import ITEM_ATTRIBUTE_INPUTS
from facetrec.serving.saved_model import checkpoint_keys
from facetrec.serving.saved_model.checkpoint import Checkpoint
from facetrec.serving.saved_model.loader import LoadedModel
from facetrec.serving.saved_model.user_erasure import erase_users
from facetrec.store.io import local_copy
from facetrec.store.io.parquet import read_table, write_table
from facetrec.store.registry import versions
from facetrec.store.registry.metadata import ModelMetadata
from facetrec.store.state.snapshot import ServingSnapshot
from facetrec.store.version_files import CATALOGUE_FILE, RATERS_FILE

EMBED_BATCH_SIZE = 256
_CHECKPOINT_FILE_PREFIXES = ("variables/", "fingerprint.pb")  # the fingerprint is a hash of the checkpoint too


def write_refreshed_copy(
    version: UPath, snapshot: ServingSnapshot, output_directory: UPath, excluded_files: tuple[str, ...] = ()
) -> None:
    """Copy `version`, without its manifest and `excluded_files`, and replace its tables with those of `snapshot`."""
    with local_copy.open_for_reading(version) as source, local_copy.open_for_writing(output_directory) as target:
        _write_local_copy(UPath(source), snapshot, UPath(target), excluded_files)


def _write_local_copy(
    version: UPath, snapshot: ServingSnapshot, output_directory: UPath, excluded_files: tuple[str, ...]
) -> None:
    metadata = ModelMetadata.load(version)
    checkpoint = Checkpoint.load(str(version))
    checkpoint.validate_keys()
    versions.copy_saved_model(version, output_directory, (*_CHECKPOINT_FILE_PREFIXES, *excluded_files))

    _replace_new_item_rows(checkpoint, version, snapshot.catalogue, metadata.rows)
    _replace_item_table(checkpoint, ItemTable(snapshot.catalogue, snapshot.is_complete))
    write_table(output_directory / CATALOGUE_FILE, snapshot.catalogue)

    if snapshot.ratings is not None and metadata.least_liked is not None:
        history = RatingHistory.from_ratings(snapshot.ratings, snapshot.catalogue[c.ITEM], metadata.least_liked)
        checkpoint.set_group(checkpoint_keys.RATING_HISTORY, SimpleNamespace(rating_history=history))
        write_table(output_directory / RATERS_FILE, pa.table({c.USER: snapshot.ratings[c.USER].unique()}))

    if snapshot.erased_users:
        erase_users(checkpoint, output_directory, snapshot.erased_users)
    checkpoint.save(str(output_directory))


def _replace_new_item_rows(checkpoint: Checkpoint, version: UPath, catalogue: pa.Table, trained_row_count: int) -> None:
    """In each per-item table, replace the rows after the trained ones with those of the catalogue's new items."""
    new_items = catalogue[trained_row_count:]
    has_stored_new_items = len(read_table(version / CATALOGUE_FILE)) != trained_row_count
    if not len(new_items) and not has_stored_new_items:
        return
    for output_name, new_rows in _embed_items(version, new_items).items():
        key = output_name.replace(".", "/")  # each output of `embed` is named after the key that it extends
        trained_rows = checkpoint.get_variable(key)[:trained_row_count]
        checkpoint.set_variable(key, np.concatenate([trained_rows, new_rows]))


def _embed_items(version: UPath, items: pa.Table) -> dict[str, np.ndarray]:
    """Return the outputs of the version's `embed` signature, each [len(items), ...]."""
    # One padding item is appended, so that the outputs' names and shapes are known even if `items` is empty.
    inputs = {name: np.r_[items[name].to_numpy(), [""]].astype(object) for name in ITEM_ATTRIBUTE_INPUTS}
    batch_outputs = []
    with closing(LoadedModel(version)) as model:
        for start in range(0, len(items) + 1, EMBED_BATCH_SIZE):
            batch = {name: values[start : start + EMBED_BATCH_SIZE] for name, values in inputs.items()}
            batch_outputs.append(model.call("embed", batch))
    return {name: np.concatenate([outputs[name] for outputs in batch_outputs])[:-1] for name in batch_outputs[0]}


def _replace_item_table(checkpoint: Checkpoint, item_table: ItemTable) -> None:
    """Store `item_table`, and update the two copies of its log boosts that retrieval reads."""
    checkpoint.set_group(checkpoint_keys.ITEM_TABLE, SimpleNamespace(item_table=item_table))
    log_boosts = item_table.log_boosts.numpy()
    checkpoint.get_variable("outputs")[:, -1] = log_boosts
    if "clusters/blocks" in checkpoint.keys:
        blocks = checkpoint.get_variable("clusters/blocks")
        checkpoint.set_variable("clusters/lift", compute_max_block_boosts(log_boosts, blocks))
