"""The set of erased users and sessions, held as keyed hashes, and the removal of their text from the rejects."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.reader.files import limits
from facetrec.schema.normalization import expand_id_spellings
from facetrec.schema.visitors import SESSION_PREFIX, format_session_visitor

_HASH_BYTES = 16
_FLOAT_ID_PATTERN = re.compile(r"\d+\.0")
_WORD_SEPARATOR_PATTERN = r"[^\pL\pN]+"


def hash_id(key: bytes, value: str) -> str:
    """Return the keyed BLAKE2b hash of an id, in hexadecimal. " 7", "7" and "7.0" have the same hash.

    The root stores these hashes, so a change here needs a new format version.
    """
    value = value.strip()
    if _FLOAT_ID_PATTERN.fullmatch(value):
        value = value.removesuffix(".0")
    return hashlib.blake2b(value.encode(), key=key, digest_size=_HASH_BYTES).hexdigest()


def hash_longest_words(key: bytes, ids: Iterable[str]) -> list[str]:
    """Return the hash of the longest word of each of `ids`, by which `redact_rejects` recognizes the id."""
    words_by_id = pc.split_pattern_regex(pa.array(list(ids), pa.string()), _WORD_SEPARATOR_PATTERN).to_pylist()
    return [hash_id(key, max(words, key=len)) for words in words_by_id]


@dataclass(frozen=True)
class ErasedIds:
    """A set of visitor ids that supports membership tests, but not iteration. The default is the empty set.

    An id from the erasure list matches both the user and the session that have it. The session of an erased user
    matches only as a session, so that it never erases a user who has the same id.
    """

    key: bytes = b""
    id_hashes: frozenset[str] = frozenset()
    word_hashes: frozenset[str] = frozenset()
    listed_ids: tuple[str, ...] = ()  # the ids whose text is known, because they are on the current erasure list
    has_unlisted_users: bool = False  # whether `id_hashes` has a user who is not in `listed_ids`
    session_prefixes: tuple[str, ...] = (SESSION_PREFIX,)  # each marks an id as that of a session

    def __bool__(self) -> bool:
        return bool(self.id_hashes)

    def __contains__(self, visitor: object) -> bool:
        if not self.id_hashes or not isinstance(visitor, str):
            return False
        return not self.id_hashes.isdisjoint(self.compute_hashes(visitor))

    def compute_hashes(self, visitor: str) -> list[str]:
        """Return the hash of each id whose erasure erases `visitor`."""
        ids = [visitor]
        for prefix in self.session_prefixes:
            if visitor.startswith(prefix):
                session = visitor.removeprefix(prefix)
                ids += [session, format_session_visitor(session)]
        return [hash_id(self.key, value) for value in ids]

    def select(self, visitors: Iterable[str]) -> set[str]:
        """Return the erased ids among `visitors`."""
        return {visitor for visitor in visitors if visitor in self} if self else set()

    def compute_mask(self, visitors: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Return whether each of `visitors` is erased. Only the distinct ids that may be erased are hashed."""
        if not self:
            return np.zeros(len(visitors), bool)
        candidates = pc.unique(visitors)
        if not self.has_unlisted_users:
            spellings = expand_id_spellings(pa.chunked_array([self.listed_ids], pa.string()))
            is_candidate = pc.is_in(pc.utf8_trim_whitespace(candidates), spellings)
            for prefix in self.session_prefixes:
                is_candidate = pc.or_(is_candidate, pc.starts_with(candidates, prefix))
            candidates = candidates.filter(is_candidate)
        erased_visitors = pa.array(self.select(candidates.to_pylist()), pa.string())
        return np.asarray(pc.is_in(visitors, erased_visitors))

    def redact_rejects(self, rejects: pa.Table) -> pa.Table:
        """Blank the text of each reject that may belong to an erased visitor.

        A rejected row has no reliable columns, so it matches if it contains the longest word of an erased id.
        """
        if not self or not len(rejects):
            return rejects
        texts = rejects["text"].combine_chunks()
        words_by_row = pc.split_pattern_regex(texts, _WORD_SEPARATOR_PATTERN)
        words = words_by_row.flatten()
        erased_words = [word for word in words.unique().to_pylist() if hash_id(self.key, word) in self.word_hashes]
        matching_rows = pc.list_parent_indices(words_by_row).filter(pc.is_in(words, pa.array(erased_words, words.type)))

        should_redact = pc.utf8_length(texts).to_numpy() >= limits.MAX_REJECT_CHARS  # the id may have been truncated
        should_redact[matching_rows.to_numpy()] = True
        return rejects.set_column(rejects.column_names.index("text"), "text", pc.if_else(should_redact, "", texts))
