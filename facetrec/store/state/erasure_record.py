"""The root's cumulative record of erased users and sessions. It holds keyed hashes, and no id."""

import hashlib
import secrets
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal, Self

import pyarrow as pa
from pydantic import Field

from facetrec.buckets import translate_bucket_errors
from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.reader.tables.erased_ids import ErasedIds, hash_id, hash_longest_words
from facetrec.reader.tables.erasure_list import read_erasure_list
from facetrec.schema.normalization import expand_id_spellings
from facetrec.schema.visitors import SESSION_PREFIX, format_session_visitor
from facetrec.store.io.atomic import write_atomically
from facetrec.store.io.stored_model import StoredModel
from facetrec.store.layout import RootLayout
from facetrec.store.registry.erasure_state import ErasureState

_KEY_BYTES = 32
_MAX_APPENDED_IDS = 200  # a list that has grown by more than this is not recognized as the earlier list


class ErasureRecord(StoredModel):
    """The content of `ROOT/erased-ids.json`. Code that changes it must hold the root's lock."""

    format: Literal[1] = 1
    key: str = Field(default_factory=lambda: secrets.token_hex(_KEY_BYTES))
    revision: str = ""  # changes whenever ids are added; each store records the revision that it was purged for
    ids: dict[str, str] = Field(default_factory=dict)  # the hash of each id -> the hash of its longest word
    owners: dict[str, str] = Field(default_factory=dict)  # the hash of a session -> that of the user it was erased with
    unmatched: list[str] = Field(default_factory=list)  # the hashes of the ids that no data has had
    restore_count: int = 0
    # A release without this record stored only one digest of its whole list. That digest, until the list is recorded.
    earlier_list: str = ""

    @classmethod
    def load(cls, layout: RootLayout) -> Self:
        """Read the root's record, or return an empty one if it has none."""
        with translate_bucket_errors(layout.root):
            if layout.erasure_record_file.exists():
                return cls.read(layout.erasure_record_file)
            return cls(earlier_list=ErasureState.load(layout).users)

    @classmethod
    @contextmanager
    def edit(cls, layout: RootLayout) -> Iterator[Self]:
        """Yield the root's record, and save it on exit if the block has changed it."""
        record = cls.load(layout)
        original_json = record.model_dump_json()
        yield record
        if (updated_json := record.model_dump_json()) != original_json:
            with write_atomically(layout.erasure_record_file) as staged_file:
                staged_file.write_text(updated_json)

    def hash_id(self, value: str) -> str:
        return hash_id(bytes.fromhex(self.key), value)

    def add_listed_ids(self, listed_ids: Sequence[str]) -> None:
        """Add the ids of an erasure list, given in file order. Each new one is unmatched until `mark_matched`."""
        earlier_count = self._count_earlier_ids(listed_ids)
        if earlier_count:
            self._add_ids(listed_ids[:earlier_count], listed_ids[:earlier_count])
            self.earlier_list = ""
        self.unmatched += self._add_ids(listed_ids, listed_ids)

    def add_sessions(self, users_by_session: Mapping[str, str]) -> None:
        """Add sessions, each with the erased user to whom it belonged."""
        self._add_ids([format_session_visitor(session) for session in users_by_session], users_by_session.keys())
        for session, user in users_by_session.items():
            self.owners[self.hash_id(format_session_visitor(session))] = self.hash_id(user)

    def mark_matched(self, erased_ids: ErasedIds, visitors: Iterable[str]) -> None:
        """Record that there has been data of `visitors`."""
        matched_hashes = {id_hash for visitor in visitors for id_hash in erased_ids.compute_hashes(visitor)}
        self.unmatched = [id_hash for id_hash in self.unmatched if id_hash not in matched_hashes]

    def remove_ids(self, ids: Iterable[str]) -> None:
        """Remove `ids`, and the sessions that were erased with them."""
        removed_hashes = set(map(self.hash_id, ids))
        removed_hashes |= {session for session, user in self.owners.items() if user in removed_hashes}
        for id_hash in removed_hashes:
            self.ids.pop(id_hash, None)
            self.owners.pop(id_hash, None)
        self.unmatched = [id_hash for id_hash in self.unmatched if id_hash not in removed_hashes]
        self.restore_count += 1

    def build_erased_ids(self, listed_ids: Sequence[str] = (), session_prefix: str = SESSION_PREFIX) -> ErasedIds:
        """Return the recorded ids together with `listed_ids`, which need not have been recorded yet.

        `session_prefix` precedes a session's id in the export's rows.
        """
        key = bytes.fromhex(self.key)
        listed_hashes = {hash_id(key, value) for value in listed_ids}
        return ErasedIds(
            key=key,
            id_hashes=frozenset({*self.ids, *listed_hashes}),
            word_hashes=frozenset({*self.ids.values(), *hash_longest_words(key, listed_ids)}),
            listed_ids=tuple(listed_ids),
            has_unlisted_users=bool(self.ids.keys() - self.owners.keys() - listed_hashes),
            session_prefixes=tuple({SESSION_PREFIX, session_prefix}),
        )

    def check_earlier_list(self, listed_ids: Sequence[str]) -> None:
        """Raise InputError if an earlier release has erased users who may be neither recorded nor in `listed_ids`."""
        if self.earlier_list and not self._count_earlier_ids(listed_ids):
            raise InputError(
                "An earlier release erased users from this root, and `erase` no longer starts with the list that it "
                "used, so they could be served again. Run `facetrec refresh` once with that list. If `erase` does "
                "have every one of those users, run `facetrec refresh --accept-erasure-list`."
            )

    def _add_ids(self, visitors: Sequence[str], texts: Collection[str]) -> list[str]:
        """Add `visitors`, whose ids appear in input files as `texts`. Returns the hashes of those that are new."""
        word_hashes = hash_longest_words(bytes.fromhex(self.key), texts)
        entries = zip(map(self.hash_id, visitors), word_hashes, strict=True)
        new_entries = {id_hash: word_hash for id_hash, word_hash in entries if id_hash not in self.ids}
        if new_entries:
            self.ids.update(new_entries)
            self.revision = uuid.uuid4().hex
        return list(new_entries)

    def _count_earlier_ids(self, listed_ids: Sequence[str]) -> int:
        """Return the length of the prefix of `listed_ids` that has the digest `earlier_list`, or 0 if none has."""
        if not self.earlier_list:
            return 0
        ids = pa.chunked_array([listed_ids], pa.string())
        for count in range(len(ids), 0, -1)[: _MAX_APPENDED_IDS + 1]:
            if _compute_list_digest(ids[:count]) == self.earlier_list:
                return count
        return 0


def load_erased_ids(config: Config, session_prefix: str = SESSION_PREFIX) -> ErasedIds:
    """Return the ids that the root has recorded, and those on the config's `erase` list.

    Raises InputError if the list is unreadable, or may lack users whom an earlier release has erased.
    """
    listed_ids = read_erasure_list(config.erase)
    record = ErasureRecord.load(RootLayout(config.root))
    record.check_earlier_list(listed_ids)
    return record.build_erased_ids(listed_ids, session_prefix)


def _compute_list_digest(ids: pa.ChunkedArray) -> str:
    """Return the digest that releases without an ErasureRecord stored for an erasure list of `ids`."""
    spellings = sorted(expand_id_spellings(ids).to_pylist())
    return hashlib.sha256(repr((spellings,)).encode()).hexdigest()[:16]
