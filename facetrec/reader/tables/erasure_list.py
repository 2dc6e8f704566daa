"""Reading the list of users whose data must be erased."""

import pyarrow as pa

from facetrec.config.sources import Source
from facetrec.errors import InputError
from facetrec.reader.files.paths import list_files
from facetrec.reader.parsing.converter import read_file
from facetrec.schema.columns import USER, TableSpec

_USERS = TableSpec("users", pa.schema({USER: pa.string()}), required=(USER,))


def read_erasure_list(path: str | None) -> list[str]:
    """Return the distinct ids of the erasure list at `path`, trimmed and in file order. None gives no ids.

    Raises InputError if any row is unreadable, since skipping it would leave a user unerased.
    """
    source = Source(path=path or [])
    batches = [batch for file in list_files(source) for batch in read_file(file, source, _USERS)]
    for batch in batches:
        if len(batch.rejects):
            reject = batch.rejects[:1].to_pylist()[0]
            raise InputError(
                f"Row {reject['row']} of the erasure list {reject['source']} can't be read: {reject['reason']}."
            )
    ids = (user.strip() for batch in batches for user in batch.rows[USER].to_pylist())
    return list(dict.fromkeys(filter(None, ids)))
