"""A table in one of the files that were passed to `init`, with the read options inferred so far."""

from typing import Any, NamedTuple, Self

from upath import UPath

from facetrec.config.sources import ReadOptions
from facetrec.reader.formats.column_mapping import FileFormat, find_columns
from facetrec.schema import columns as c

LOG_SECTIONS = (c.EVENTS.name, c.REVIEWS.name)
MAX_INSPECTED_COLUMNS = 200  # a JSON file may have new keys in every row


class InputTable(NamedTuple):
    """A file, a workbook's sheet or an archive's entry."""

    path: UPath
    entry_name: str  # of the sheet or the archive's entry; "" for a plain file
    options: ReadOptions  # the user's options that apply to this table, and the inferred ones
    file_format: FileFormat  # `options` over those of the published format, if one was detected
    column_names: list[str]
    section: str | None = None  # "events", "reviews" or "items"; None if the table is not recognised

    def map_columns(self, spec: c.TableSpec) -> dict[str, list[str]]:
        """Return the source columns of each column of `spec` that the table has."""
        return find_columns(self.column_names, spec, self.file_format)

    def with_options(self, **overrides: Any) -> Self:
        """Return a copy with these read options replaced. The published format's `missing` markers are retained."""
        options = self.options.model_copy(update=overrides)
        missing = self.file_format.missing | options.missing
        file_format = self.file_format.model_copy(update=overrides | {"missing": missing})
        return self._replace(options=options, file_format=file_format)

    def with_default_columns(self, columns: dict[str, Any]) -> Self:
        """Return a copy with `columns` added to its `columns` option. Existing entries take precedence."""
        return self.with_options(columns=columns | self.options.columns)  # type: ignore[operator]
