"""Checks the category and brand names of a filter against the catalogue."""

import difflib
from collections.abc import Iterable

import pyarrow as pa

from facetrec.errors import InputError
from facetrec.schema import columns as c
from facetrec.schema.normalization import list_category_names, make_label_key


def validate_label_names(names: Iterable[str], catalogue: pa.Table, column: str) -> None:
    """Raise `InputError` if no item has one of `names` in `column`, which is the category or the brand.

    The SavedModel rejects such a name too. This check comes before any scoring, and suggests the nearest names.
    """
    catalogue_names = catalogue[column].unique().to_pylist()
    if column == c.CATEGORY:
        catalogue_names = [name for path in catalogue_names for name in list_category_names(path)]
    names_by_key = {make_label_key(name): name for name in catalogue_names if name}

    for name in names:
        key = make_label_key(name)
        if not name or key in names_by_key:
            continue
        nearest_keys = difflib.get_close_matches(key, names_by_key, cutoff=0)
        suggestions = ", ".join(repr(names_by_key[nearest_key]) for nearest_key in nearest_keys)
        if suggestions:
            raise InputError(f"No item has the {column} {name!r}; the nearest are {suggestions}.")
        raise InputError(f"No item has the {column} {name!r}.")
