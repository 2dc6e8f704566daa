"""How an export spells numeric user ids, so that "12583" and "12583.0" find the same user.

pandas writes an integer column that has a missing value as floats, while the shop's other systems use integers.
"""

import re
from enum import Enum
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from facetrec.schema.columns import USER

# All three are valid for `re` and for RE2. "007" is not a number's spelling, and so is never converted.
_INTEGER = "(0|-?[1-9][0-9]*)"
_INTEGER_PATTERN = f"^{_INTEGER}$"
_FLOAT_PATTERN = rf"^{_INTEGER}\.0$"


class UserIdFormat(Enum):
    """The spelling of whole numbers among an export's user ids."""

    INTEGER = "integer"
    FLOAT = "float"
    TEXT = "text"  # there are no numbers, or there are both spellings, which are then different ids

    @classmethod
    def from_ids(cls, user_ids: pa.Array | pa.ChunkedArray) -> Self:
        """Return the format in which all numeric `user_ids` are written."""
        has_integers = pc.any(pc.match_substring_regex(user_ids, _INTEGER_PATTERN), min_count=0).as_py()
        has_floats = pc.any(pc.match_substring_regex(user_ids, _FLOAT_PATTERN), min_count=0).as_py()
        if has_integers == has_floats:
            return cls(cls.TEXT)
        return cls(cls.FLOAT if has_floats else cls.INTEGER)

    def convert_id(self, user_id: str) -> str:
        """Return `user_id` in this format. An id that is not a whole number is unchanged."""
        return user_id if self is UserIdFormat.TEXT else re.sub(*_REPLACEMENTS[self], user_id)

    def convert_record(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return a copy of a logged event or login with its user in this format."""
        return record | {USER: self.convert_id(record[USER])}

    def convert_rows(self, rows: pa.Table) -> pa.Table:
        """Return `rows` with the `user` column in this format."""
        if self is UserIdFormat.TEXT:
            return rows
        # A suffix test is many times faster than a replacement, which an export's own rows don't need.
        has_float_suffix = pc.ends_with(rows[USER], ".0")
        may_differ = pc.invert(has_float_suffix) if self is UserIdFormat.FLOAT else has_float_suffix
        if not pc.any(may_differ).as_py():
            return rows
        user_ids = pc.replace_substring_regex(rows[USER], *_REPLACEMENTS[self])
        return rows.set_column(rows.column_names.index(USER), USER, user_ids)


# The pattern of the other spelling, and its replacement.
_REPLACEMENTS = {UserIdFormat.INTEGER: (_FLOAT_PATTERN, r"\1"), UserIdFormat.FLOAT: (_INTEGER_PATTERN, r"\1.0")}
