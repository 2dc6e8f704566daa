"""Removing users from a MAMF SavedModel. MAINT's versions hold no user."""

import base64

import numpy as np
import pyarrow as pa
from upath import UPath

from facetrec.schema import columns as c
from facetrec.serving.saved_model.checkpoint import Checkpoint
from facetrec.store.io.parquet import write_table
from facetrec.store.registry.metadata import read_trained_users
from facetrec.store.version_files import RATERS_FILE, USER_VOCABULARY_FILE

UNKNOWN_USER_INDEX = 0
# Variables with one row for each user. A model's settings decide which of the optional ones it has.
USER_EMBEDDINGS_KEY = "user_vectors"
OPTIONAL_PER_USER_KEYS = (
    "predictor/profiles",
    "predictor/has_profile",
    "predictor/factors/users",
    "predictor/ngrams/users",
)


def erase_users(checkpoint: Checkpoint, saved_model_directory: UPath, erased_users: set[str]) -> None:
    """Remove `erased_users` from `checkpoint`, whose keys are validated, and from the SavedModel's asset files.

    Their rows take the unknown user's values, and their ids, residuals and ratings are deleted.
    """
    trained_users = read_trained_users(saved_model_directory)
    erased_indices = 1 + np.flatnonzero([user in erased_users for user in trained_users])
    _reset_user_rows(checkpoint, erased_indices)
    if "predictor/factors/users" in checkpoint.keys:
        _delete_residuals(checkpoint, erased_indices)
    _write_user_vocabulary(saved_model_directory, trained_users, erased_users)
    remaining_raters = _delete_ratings(checkpoint, erased_users)
    write_table(saved_model_directory / RATERS_FILE, pa.table({c.USER: pa.array(remaining_raters, pa.string())}))


def _reset_user_rows(checkpoint: Checkpoint, erased_indices: np.ndarray) -> None:
    for key in (USER_EMBEDDINGS_KEY, *checkpoint.keys.intersection(OPTIONAL_PER_USER_KEYS)):
        table = checkpoint.get_variable(key)
        table[erased_indices] = table[UNKNOWN_USER_INDEX]


def _delete_residuals(checkpoint: Checkpoint, erased_indices: np.ndarray) -> None:
    """Delete the users' entries of the residual kNN, whose keys are `user_index * item_count + item_index`."""
    item_count = len(checkpoint.get_variable("predictor/factors/neighbours/nearest"))
    user_indices = checkpoint.get_variable("predictor/factors/neighbours/keys") // item_count
    is_retained = ~np.isin(user_indices, erased_indices)
    for key in ("predictor/factors/neighbours/keys", "predictor/factors/neighbours/residuals"):
        checkpoint.set_variable(key, checkpoint.get_variable(key)[is_retained])


def _write_user_vocabulary(saved_model_directory: UPath, trained_users: list[str], erased_users: set[str]) -> None:
    """Write one base64 id a line. A placeholder replaces each erased id, so that the other indices stay."""
    lines = []
    for index, user in enumerate(trained_users):
        stored_id = f"\0{index}" if user in erased_users else user  # the reader accepts no id with a zero byte
        lines.append(base64.urlsafe_b64encode(stored_id.encode()).rstrip(b"=") + b"\n")
    (saved_model_directory / USER_VOCABULARY_FILE).write_bytes(b"".join(lines))


def _delete_ratings(checkpoint: Checkpoint, erased_users: set[str]) -> np.ndarray:
    """Delete the users from the rating history, and return the ids of the remaining users."""
    user_ids, user_indices = checkpoint.get_lookup_table("rated/index/table")
    is_erased = np.array([user.decode() in erased_users for user in user_ids], bool)
    checkpoint.set_lookup_table("rated/index/table", user_ids[~is_erased], user_indices[~is_erased])

    row_splits = checkpoint.get_variable("rated/starts")
    rating_counts = np.diff(row_splits)
    is_user_retained = ~np.isin(np.arange(len(rating_counts)), user_indices[is_erased])
    is_rating_retained = np.repeat(is_user_retained, rating_counts)
    for key in ("rated/items", "rated/high", "rated/times"):
        checkpoint.set_variable(key, checkpoint.get_variable(key)[is_rating_retained])
    row_splits[1:] = np.cumsum(rating_counts * is_user_retained)
    return user_ids[~is_erased]
