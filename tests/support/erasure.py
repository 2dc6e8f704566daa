"""Searching a root for what an erasure must have removed."""

import base64
import io
import zipfile

import numpy as np
import pandas as pd
import tensorflow as tf

from facetrec.store.registry.metadata import read_trained_users


def find_files_containing(root, strings):
    """Return the names of the files under `root` that contain one of `strings`, as UTF-8 or as a line of base64."""
    patterns = [string.encode() for string in strings]
    patterns += [base64.urlsafe_b64encode(pattern).rstrip(b"=") + b"\n" for pattern in patterns]
    return find_files_containing_bytes(root, patterns)


def find_files_containing_bytes(root, patterns):
    """Return the names of the files under `root` whose raw or decompressed content contains one of `patterns`."""
    files = (file for file in root.rglob("*") if file.is_file())
    return {
        file.name
        for file in files
        if any(pattern in content for content in _iterate_contents(file) for pattern in patterns)
    }


def read_user_vectors(version, user):
    """Return the bytes of the user's row in each float table of the checkpoint that has one row for each user.

    The tables are found by shape and not by key, so this also finds one that the erasure doesn't know.
    """
    trained_users = read_trained_users(version)
    user_index = 1 + trained_users.index(user)
    reader = tf.train.load_checkpoint(f"{version}/variables/variables")
    shapes = reader.get_variable_to_shape_map()
    tables = [reader.get_tensor(name) for name, shape in shapes.items() if shape[:1] == [1 + len(trained_users)]]
    return [table[user_index].tobytes() for table in tables if table.dtype == np.float32]


def _iterate_contents(file):
    """Yield a file's bytes and, for Parquet and zip files, their decompressed content."""
    content = file.read_bytes()
    yield content
    if content.startswith(b"PAR1"):
        yield pd.read_parquet(file).to_json().encode()
    elif zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(file) as archive:
            yield from map(archive.read, archive.namelist())
