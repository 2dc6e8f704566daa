"""Statistics and validation of a source as the reader parses it, for `facetrec check`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.config.sources import EventSource, ItemSource, Source
from facetrec.reader.files.paths import list_files
from facetrec.reader.formats.column_mapping import NULL_MARKERS, find_columns, normalize_name
from facetrec.reader.formats.scanner import peek_table
from facetrec.reader.parsing.converter import make_empty_rows, read_file, read_rows
from facetrec.reader.parsing.extractor import GUEST_PREFIX
from facetrec.reader.parsing.rejects import check_rejected, describe_rejects, filter_errors, make_missing_target_error
from facetrec.reader.parsing.values import count_values
from facetrec.reader.tables.catalogue import detect_catalogue_table, read_items
from facetrec.reader.tables.coverage import check_log_coverage
from facetrec.reader.tables.deduplication import deduplicate
from facetrec.reader.tables.tie_breaking import UNORDERED_MESSAGE, check_order, count_unordered_users
from facetrec.reader.tables.time_zone_overlap import count_shifted_copies, find_overlaps
from facetrec.schema import columns as c

_MAX_LISTED_VALUES = 20  # behaviours, ratings or unused columns
# The columns whose values are retained. Of the others, only whether each value is set.
_VALUE_COLUMNS = (c.USER, c.ITEM, c.BEHAVIOR, c.TIMESTAMP, c.RATING, c.AVAILABLE, c.SEQUENCE)
_OPTIONAL_ITEM_COLUMNS = (c.TITLE, c.DESCRIPTION, c.CATEGORY, c.BRAND, c.GROUP, c.PRICE, c.BOOST)

# A label, and a text that may have several lines.
ProfileEntry = tuple[str, str]


class DataProfile:
    """The first `max_rows` rows of a log, rounded up to whole batches, or a whole catalogue.

    Attributes:
        rows: The usable rows. To save memory, columns of texts and amounts are booleans: whether there is a value.
        rejects: The rejected and skipped rows, in `REJECTS_SCHEMA`.
    """

    def __init__(self, source: Source, spec: c.TableSpec, max_rows: int) -> None:
        self._source = source
        self._spec = spec
        self._files = list_files(source)
        self._read_row_count = 0
        self._is_truncated = False
        row_chunks = [_reduce_to_presence(make_empty_rows(source, spec))]
        reject_chunks = [c.REJECTS_SCHEMA.empty_table()]
        log_batches = (batch for file in self._files for batch in read_file(file, source, spec))
        batches = [read_items(source)] if spec is c.ITEMS else log_batches
        for batch in batches:
            if self._read_row_count >= max_rows:
                self._is_truncated = True
                break
            row_chunks.append(_reduce_to_presence(batch.rows))
            reject_chunks.append(batch.rejects)
            self._read_row_count += len(batch.rows) + len(batch.rejects)
        self.rows = pa.concat_tables(row_chunks)
        self.rejects = pa.concat_tables(reject_chunks)

    def validate(self) -> None:
        """Raise the InputError that a run would raise for these rows."""
        errors = filter_errors(self.rejects)
        check_rejected(self._source, self._spec, len(self.rows) + len(errors), len(errors), errors)
        if isinstance(self._source, EventSource) and not self._is_truncated:
            behavior_counts = count_values(self.rows[c.BEHAVIOR])
            if self._source.target not in behavior_counts:
                raise make_missing_target_error(self._source.target, behavior_counts)
            check_order(self._source, self.rows)

    def describe(self, catalogue: Self | None) -> Iterator[ProfileEntry]:
        """Yield the profile's entries. With a `catalogue`, a log's entries include its coverage."""
        yield from self._describe_files()
        if self._spec is c.ITEMS:
            yield "items", f"{len(self.rows):,}, of which {_format_share(self.rows[c.AVAILABLE])} available"
            yield "filled", ", ".join(f"{name} {_format_share(self.rows[name])}" for name in _OPTIONAL_ITEM_COLUMNS)
        elif len(self.rows):
            yield from self._describe_log(catalogue)
        yield from self._describe_rejects()

    def describe_completeness(self, logs: Sequence[Self]) -> str:
        """Return whether this catalogue is complete, and why. Raises InputError if it shares no id with a log."""
        assert isinstance(self._source, ItemSource)
        is_inferred = self._source.complete is None
        is_covered = [log._check_coverage(self.rows[c.ITEM], needs_latest_rows=is_inferred) for log in logs]
        is_complete = all(is_covered) if is_inferred else self._source.complete
        verdict = "yes: an id that it lacks is unavailable" if is_complete else "no: an id that it lacks is available"
        origin = "inferred from the latest rows" if is_inferred else "set in the config"
        return f"{verdict} ({origin})"

    def _check_coverage(self, catalogue_ids: pa.ChunkedArray, needs_latest_rows: bool) -> bool:
        """Return whether the catalogue covers this log. A truncated log is read to its end only if necessary."""
        needs_all_rows = self._is_truncated and (
            needs_latest_rows or not pc.any(pc.is_in(self.rows[c.ITEM], catalogue_ids.combine_chunks())).as_py()
        )
        chunks = read_rows(self._source, self._spec) if needs_all_rows else [self.rows]
        return check_log_coverage(chunks, catalogue_ids)

    def _describe_files(self) -> Iterator[ProfileEntry]:
        """Yield the file names, and the format and column mapping of the first file."""
        file_format, column_names = peek_table(self._files[0], self._source)
        description = _escape_control_characters(self._files[0].name)
        if len(self._files) > 1:
            description += f" and {len(self._files) - 1:,} more"
        if file_format.name:
            description += f" ({file_format.name})"
        yield "files", description

        spec = detect_catalogue_table(column_names, file_format) if self._spec is c.ITEMS else self._spec
        mapping = find_columns(column_names, spec, file_format)
        pairs = [f"{column} = {_escape_control_characters(' + '.join(names))}" for column, names in mapping.items()]
        yield "columns", ", ".join(pairs)

        mapped_names = {name for names in mapping.values() for name in names}
        unused_names = [name for name in column_names if name and name not in mapped_names]
        if len(unused_names) > _MAX_LISTED_VALUES:
            unused_names = [*unused_names[:_MAX_LISTED_VALUES], "..."]
        if unused_names:
            yield "not used", _escape_control_characters(", ".join(unused_names))

    def _describe_rejects(self) -> Iterator[ProfileEntry]:
        errors = filter_errors(self.rejects)
        error_counts = Counter(count_values(errors["reason"]))
        skipped_counts = Counter(count_values(self.rejects["reason"])) - error_counts
        if skipped_counts:
            yield "skipped", f"{format_counts(skipped_counts)} (no error)"
        yield "rejected", "\n".join([format_counts(error_counts) or "none", *map(str.strip, describe_rejects(errors))])

    def _describe_log(self, catalogue: Self | None) -> Iterator[ProfileEntry]:
        # Deduplication sorts the rows, which is many times faster on integer indices than on string ids.
        users = self.rows[c.USER].combine_chunks().dictionary_encode()
        items = self.rows[c.ITEM].combine_chunks().dictionary_encode()
        columns = {name: self.rows[name] for name in self.rows.column_names}
        indexed_rows = deduplicate(pa.table(columns | {c.USER: users.indices, c.ITEM: items.indices}), self._spec)

        yield "rows", self._format_row_counts(len(indexed_rows))
        yield from self._describe_users(users.dictionary, indexed_rows[c.USER].to_numpy())
        yield from _describe_null_markers(c.USER, users.dictionary)
        yield from _describe_null_markers(c.ITEM, items.dictionary)
        item_description = f"{len(items.dictionary):,}"
        if catalogue:
            is_in_catalogue = pc.is_in(items.dictionary, catalogue.rows[c.ITEM].unique())
            item_description += f", of which {_format_share(is_in_catalogue)} are in the catalogue"
        yield "items", item_description
        padded_ids = _find_padded_ids(users.dictionary) + _find_padded_ids(items.dictionary)
        if padded_ids:
            yield (
                "note",
                f"spaces around an id are part of it; {len(padded_ids):,} have some, such as {padded_ids[0]!r}",
            )
        yield "time", _format_time_range(indexed_rows[c.TIMESTAMP].to_numpy())
        if isinstance(self._source, EventSource):
            yield from self._describe_ties()
            yield from _describe_time_zone_overlaps(indexed_rows)
            yield "behaviours", "\n".join(_describe_behaviors(indexed_rows, self._source.target))
            yield "categories", f"in {_format_share(indexed_rows[c.CATEGORY])} rows"
        else:
            yield "ratings", _format_ratings(indexed_rows[c.RATING])
            yield "texts", f"in {_format_share(indexed_rows[c.REVIEW])} rows"

    def _format_row_counts(self, distinct_row_count: int) -> str:
        truncation_note = " from the start (--rows reads more)" if self._is_truncated else ""
        duplicate_count = len(self.rows) - distinct_row_count
        duplicate_label = "repeated ratings" if self._spec is c.REVIEWS else "duplicates"
        return (
            f"{self._read_row_count:,} read{truncation_note}, {distinct_row_count:,} used, "
            f"{duplicate_count:,} {duplicate_label}"
        )

    def _describe_users(self, user_ids: pa.Array, user_indices: np.ndarray) -> Iterator[ProfileEntry]:
        """Yield the user and guest counts. `user_indices` has each deduplicated row's index into `user_ids`."""
        row_counts = np.bincount(user_indices)
        most_active_user = user_ids[row_counts.argmax()].as_py()
        yield "users", f"{len(user_ids):,}; the most active, {most_active_user!r}, has {row_counts.max():,} rows"
        guest_ids = pc.filter(user_ids, pc.starts_with(user_ids, GUEST_PREFIX))
        if len(guest_ids):
            row_count = pc.sum(pc.is_in(self.rows[c.USER], guest_ids)).as_py()
            yield "guests", f"{len(guest_ids):,} orders without a user count as one user each, in {row_count:,} rows"

    def _describe_ties(self) -> Iterator[ProfileEntry]:
        """Yield a note if the events of most users with several items have no order, and `sequence` is not set."""
        if c.SEQUENCE in self._source.columns:
            return
        unordered_count, user_count = count_unordered_users(self.rows)
        if 2 * unordered_count > user_count:
            remedy = "`columns: {sequence: NAME}` breaks the ties"
            yield "note", f"{UNORDERED_MESSAGE} for {unordered_count:,} users; {remedy}"


def format_counts(counts: Counter[str]) -> str:
    """Return `counts` in descending order, such as "1,200 anonymous, 3 no item"."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common())


def _reduce_to_presence(rows: pa.Table) -> pa.Table:
    """Replace each column that is not in _VALUE_COLUMNS with whether its value is neither "" nor 0."""
    columns = {}
    for field in rows.schema:
        empty_value = "" if field.type == pa.string() else 0
        column = rows[field.name]
        columns[field.name] = column if field.name in _VALUE_COLUMNS else pc.not_equal(column, empty_value)
    return pa.table(columns)


def _format_share(mask: pa.Array) -> str:
    """Return the count and percentage of true values, such as "3 (75.0%)"."""
    return f"{pc.sum(mask).as_py() or 0:,} ({pc.mean(mask).as_py() or 0:.1%})"


def _escape_control_characters(text: str) -> str:
    """Return `text`, or its repr if it has control characters, which must not reach the terminal."""
    return text if text.isprintable() else repr(text)


def _describe_null_markers(column: str, ids: pa.Array) -> Iterator[ProfileEntry]:
    for marker in pc.filter(ids, pc.is_in(ids, pa.array(NULL_MARKERS))).to_pylist():
        yield "note", f"{marker!r} is read as an id; if it means no value, set `missing: {{{column}: [{marker!r}]}}`"


def _describe_time_zone_overlaps(rows: pa.Table) -> Iterator[ProfileEntry]:
    """Yield a note for each period that was exported twice. `rows` has integer user and item indices."""
    behavior_indices = pc.index_in(rows[c.BEHAVIOR], rows[c.BEHAVIOR].unique()).to_numpy()
    copy_counts = count_shifted_copies(_compute_pair_keys(rows), behavior_indices, rows[c.TIMESTAMP].to_numpy())
    for overlap in find_overlaps(copy_counts):
        yield "note", overlap.describe()


def _compute_pair_keys(rows: pa.Table) -> np.ndarray:
    return rows[c.USER].to_numpy().astype(np.int64) << 32 | rows[c.ITEM].to_numpy()


def _find_padded_ids(ids: pa.Array) -> list[str]:
    return pc.filter(ids, pc.not_equal(pc.utf8_trim_whitespace(ids), ids)).to_pylist()


def _format_time_range(timestamps: np.ndarray) -> str:
    timestamps = timestamps[timestamps != c.MISSING_TIMESTAMP]
    if not len(timestamps):
        return "none"
    quantiles = np.quantile(timestamps, [0, 0.01, 0.99, 1], method="nearest").tolist()
    first, lower, upper, last = (datetime(1970, 1, 1) + timedelta(seconds=seconds) for seconds in quantiles)
    return f"{first} to {last} UTC; the middle 98% from {lower.date()} to {upper.date()}"


def _format_ratings(ratings: pa.ChunkedArray) -> str:
    """Return the range and mean of `ratings`, with the count of each value if there are few distinct values."""
    values, counts = np.unique(ratings.to_numpy(), return_counts=True)
    description = f"{values[0]:g} to {values[-1]:g}, mean {pc.mean(ratings).as_py():.2f}"
    if len(values) > _MAX_LISTED_VALUES:
        return description
    histogram = ", ".join(f"{value:g}: {count:,}" for value, count in zip(values, counts, strict=True))
    return f"{description} ({histogram})"


def _describe_behaviors(rows: pa.Table, target: str) -> Iterator[str]:
    """Yield a line with each behaviour's count and conversion rate. `rows` has integer user and item indices.

    A (user, item) pair converts if the target behaviour occurs at or after one of the pair's events of that behaviour.
    """
    user_indices = rows[c.USER].to_numpy()
    distinct_keys, pair_indices = np.unique(_compute_pair_keys(rows), return_inverse=True)
    timestamps = rows[c.TIMESTAMP].to_numpy()
    is_target = pc.equal(rows[c.BEHAVIOR], target).to_numpy()
    last_target_times = np.full(len(distinct_keys), -np.inf)
    np.maximum.at(last_target_times, pair_indices[is_target], timestamps[is_target])
    precedes_target = timestamps <= last_target_times[pair_indices]

    behavior_counts = Counter(count_values(rows[c.BEHAVIOR]))
    top_counts = dict(behavior_counts.most_common(_MAX_LISTED_VALUES))
    name_width = max(len(_escape_control_characters(behavior)) for behavior in top_counts)
    for behavior, row_count in top_counts.items():
        if behavior == target:
            remark = f"the target; {len(np.unique(user_indices[is_target])):,} users"
        else:
            has_behavior = pc.equal(rows[c.BEHAVIOR], behavior).to_numpy()
            pair_count = len(np.unique(pair_indices[has_behavior]))
            converted_count = len(np.unique(pair_indices[has_behavior & precedes_target]))
            remark = f"{converted_count / pair_count:.1%} of its user and item pairs convert"
        name = _escape_control_characters(behavior)
        yield f"{name:{name_width}}  {row_count:>11,}  {row_count / len(rows):6.1%}  {remark}"
    if len(behavior_counts) > _MAX_LISTED_VALUES:
        yield f"and {len(behavior_counts) - _MAX_LISTED_VALUES:,} more"
    yield from _describe_similar_behaviors(list(top_counts))


def _describe_similar_behaviors(behaviors: list[str]) -> Iterator[str]:
    """Yield a line for each behaviour whose normalised name is that of an earlier, more frequent one."""
    first_spellings: dict[str, str] = {}
    for behavior in behaviors:
        first_spelling = first_spellings.setdefault(normalize_name(behavior), behavior)
        is_number = behavior[0].isdigit()  # the ratings 1.5 and 15 have the same normalised name
        if behavior != first_spelling and not is_number:
            yield f"{behavior!r} looks like {first_spelling!r}; `behaviors` can rename it"
