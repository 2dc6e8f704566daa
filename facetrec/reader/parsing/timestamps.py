"""Parsing timestamps in any common notation to epoch seconds. A timestamp without a time zone is in UTC."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from facetrec.errors import InputError
from facetrec.reader.files.batch import to_numpy_mask
from facetrec.reader.parsing.values import parse_plain_numbers
from facetrec.schema.units import SECONDS_PER_DAY, SECONDS_PER_HOUR, TIME_UNIT_THRESHOLDS

MIN_TIMESTAMP = 315_532_800  # 1980-01-01; an earlier one is a placeholder or a truncated number
_MAX_FUTURE_SECONDS = 366 * SECONDS_PER_DAY
_MAX_AMBIGUOUS_FRACTION = 0.01  # of a file's rows; up to this, ambiguous dates are rejected and the file is still read
_SPREADSHEET_EPOCH_DAYS = 25_569  # the serial number of 1970-01-01 in a spreadsheet

_COMPACT_DATE_PATTERN = r"^((?:19|20)\d\d)(\d\d)(\d\d)"
_COMPACT_LENGTHS = (8, 14)  # of YYYYMMDD and YYYYMMDDhhmmss, which are not epoch values
_ISO_REWRITES = {
    _COMPACT_DATE_PATTERN + "$": r"\1-\2-\3",
    _COMPACT_DATE_PATTERN + r"T?(\d\d)(\d\d)(\d\d)($|[Z+-])": r"\1-\2-\3 \4:\5:\6\7",
    r"^(\d{4}-\d\d-\d\d[T ]\d\d)$": r"\1:00",
}
_DATETIME_PATTERN = (
    r"(?i)^(?P<date>[^:]*?)"
    r"(?:[T ,_:]+(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d|60)(?:[.,]\d+)?)?\pZ*(?P<meridiem>[AP]M)?"
    r" *(?:Z|GMT)?(?:(?P<offset_sign>[+-])(?P<offset_hour>[01]?\d):?(?P<offset_minute>[0-5]\d)?)?)?$"
)
# Weekdays, ordinal suffixes and separators, which are replaced by spaces before a date is parsed.
_DATE_NOISE_PATTERN = r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|[-/.,年月日]"
_UNAMBIGUOUS_DATE_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d %b %y")
# The formats of numeric dates for each order of their fields: day first, month first, and year first.
_DATE_ORDERS = (("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y"), ("%y %m %d",))


class TimestampParser:
    """Parses the timestamps of one file, batch by batch, and infers the order of day and month from them.

    `time_format` is a strptime pattern, "seconds", "spreadsheet", or None to detect the notation.
    """

    def __init__(self, time_format: str | None) -> None:
        self._time_format = time_format
        self.date_orders = list(_DATE_ORDERS)  # those that the dates so far are consistent with
        self.row_count = 0  # the rows so far, of which a fraction may be ambiguous

    def parse(self, strings: pa.Array) -> np.ndarray:
        """Return float64 epoch seconds, with NaN where a string is not a timestamp.

        Raises InputError if too many dates depend on an order of day and month that the file has not shown.
        """
        strings = pc.utf8_trim_whitespace(strings)
        self.row_count += len(strings)
        if self._time_format == "seconds":
            return parse_plain_numbers(strings)
        if self._time_format == "spreadsheet":
            return np.round((parse_plain_numbers(strings) - _SPREADSHEET_EPOCH_DAYS) * SECONDS_PER_DAY)
        if self._time_format:
            datetimes = pd.to_datetime(strings.to_pandas(), format=self._time_format, errors="coerce", utc=True)
            return np.floor((datetimes - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy())
        return self._parse_any_notation(strings)

    def is_out_of_range(self, seconds: np.ndarray) -> np.ndarray:
        """Return a mask of the implausible timestamps. NaN is not among them."""
        if self._time_format == "seconds":  # counted from any origin
            return (seconds < 0) | (seconds > TIME_UNIT_THRESHOLDS[0])
        return _is_out_of_range(seconds)

    def _parse_any_notation(self, strings: pa.Array) -> np.ndarray:
        # Arrow casts a column that is all integers or all ISO 8601 many times faster than a regex parses it.
        is_all_digits = pc.all(pc.ascii_is_decimal(strings)).as_py()
        if is_all_digits and not np.isin(pc.binary_length(strings), _COMPACT_LENGTHS).any():
            return _convert_to_seconds(strings.cast(pa.float64()).to_numpy())
        strings = pc.replace_substring(strings, " UTC", "")
        for time_zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                return strings.cast(pa.timestamp("us", time_zone)).cast(pa.int64()).to_numpy() // 1e6

        for pattern, replacement in _ISO_REWRITES.items():
            strings = pc.replace_substring_regex(strings, pattern, replacement)
        seconds = _convert_to_seconds(parse_plain_numbers(strings))
        is_text = np.isnan(seconds)
        if is_text.any():
            seconds[is_text] = self._parse_datetimes(pc.filter(strings, is_text))
        return seconds

    def _parse_datetimes(self, strings: pa.Array) -> np.ndarray:
        """Parse dates with an optional time of day and UTC offset."""
        matches = pc.extract_regex(strings, _DATETIME_PATTERN)
        groups = {field.name: group.fill_null("") for field, group in zip(matches.type, matches.flatten(), strict=True)}

        def parse_integers(group_name: str) -> np.ndarray:
            return pc.utf8_lpad(groups[group_name], 1, "0").cast(pa.int64()).to_numpy()

        meridiem = pc.ascii_upper(groups["meridiem"])
        is_24_hour = to_numpy_mask(pc.equal(meridiem, ""))
        is_afternoon = to_numpy_mask(pc.equal(meridiem, "PM"))
        hours = parse_integers("hour")
        hours = np.where(is_24_hour, hours, hours % 12 + 12 * is_afternoon)
        seconds_of_day = hours * SECONDS_PER_HOUR + parse_integers("minute") * 60 + parse_integers("second")

        offset_signs = np.where(to_numpy_mask(pc.equal(groups["offset_sign"], "-")), -1, 1)
        offset_seconds = parse_integers("offset_hour") * SECONDS_PER_HOUR + parse_integers("offset_minute") * 60
        seconds = self._parse_dates(groups["date"]) + seconds_of_day - offset_signs * offset_seconds
        return np.where(hours < 24, seconds, np.nan)

    def _parse_dates(self, strings: pa.Array) -> np.ndarray:
        """Return each date's midnight, by the date orders that parse the most dates, or NaN where those disagree."""
        encoded = strings.dictionary_encode()
        dates = encoded.dictionary.to_pylist()
        date_indices = encoded.indices.to_numpy()
        seconds_by_order = {
            order: np.array([_parse_date(date, _UNAMBIGUOUS_DATE_FORMATS + order) for date in dates])
            for order in self.date_orders
        }
        valid_counts = {
            order: np.sum(~np.isnan(seconds) & ~_is_out_of_range(seconds))
            for order, seconds in seconds_by_order.items()
        }
        self.date_orders = [order for order, count in valid_counts.items() if count == max(valid_counts.values())]

        candidates = np.stack([seconds_by_order[order] for order in self.date_orders])  # [order_count, date_count]
        is_ambiguous = (np.abs(candidates - candidates[0]) > 0).any(axis=0)[date_indices]
        if is_ambiguous.sum() > _MAX_AMBIGUOUS_FRACTION * self.row_count:
            raise InputError(
                f"the date {dates[date_indices[is_ambiguous.argmax()]]!r} can be read more than one way; set "
                "`time_format`, such as '%d/%m/%Y' or '%m/%d/%Y %H:%M'",
                config_keys=["time_format"],
            )
        return np.where(is_ambiguous, np.nan, candidates[0, date_indices])


def _is_out_of_range(seconds: np.ndarray) -> np.ndarray:
    return (seconds < MIN_TIMESTAMP) | (seconds > time.time() + _MAX_FUTURE_SECONDS)


def _convert_to_seconds(epoch_values: np.ndarray) -> np.ndarray:
    """Convert from seconds, milli-, micro- or nanoseconds. For any time since 1980, the magnitude tells the unit."""
    return np.floor(epoch_values / 1000.0 ** np.digitize(epoch_values, TIME_UNIT_THRESHOLDS))


@lru_cache(maxsize=1 << 16)
def _parse_date(text: str, date_formats: tuple[str, ...]) -> float:
    """Return the epoch seconds of a date by the first of `date_formats` that parses it, or NaN."""
    fields = re.sub(_DATE_NOISE_PATTERN, " ", text).split()
    if len(fields) != 3:
        return np.nan
    for date_format in date_formats:
        with suppress(ValueError):
            return datetime.strptime(" ".join(fields), date_format).replace(tzinfo=UTC).timestamp()
    return np.nan
