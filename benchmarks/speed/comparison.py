"""One row of the benchmark's table."""

from dataclasses import dataclass
from typing import Any

TABLE_HEADER = "| Work | facetrec | Against | Ratio | Target |\n|---|---|---|---|---|"
_TIME_UNITS = ("s", "ms")


@dataclass
class Comparison:
    """A measured value, a baseline's value in the same unit, and optional bounds on their ratio."""

    workload: str
    unit: str
    value: float
    baseline_name: str
    baseline_value: float
    min_ratio: float | None = None
    max_ratio: float | None = None

    @property
    def ratio(self) -> float:
        """`value` divided by `baseline_value`. For a time with a `min_ratio` it is the inverse, the speedup."""
        if self.min_ratio and self.unit in _TIME_UNITS:
            return self.baseline_value / self.value
        return self.value / self.baseline_value

    @property
    def is_target_met(self) -> bool:
        return bool((self.min_ratio or 0) <= self.ratio <= (self.max_ratio or self.ratio))

    def to_dict(self) -> dict[str, Any]:
        """Return the entry of `rows` in the JSON report."""
        return {
            "work": self.workload,
            "unit": self.unit,
            "own": self.value,
            "against": self.baseline_name,
            "other": self.baseline_value,
            "least": self.min_ratio,
            "most": self.max_ratio,
            "ratio": self.ratio,
            "met": self.is_target_met,
        }

    def __str__(self) -> str:
        """Return the row of a Markdown table under TABLE_HEADER."""
        column_values = [
            self.workload,
            f"{_format_value(self.value)} {self.unit}".strip(),
            f"{self.baseline_name}, {_format_value(self.baseline_value)}",
            f"{self.ratio:.2f}",
            self._format_target() + ("" if self.is_target_met else ", missed"),
        ]
        return f"| {' | '.join(column_values)} |"

    def _format_target(self) -> str:
        if self.min_ratio:
            return f"≥ {self.min_ratio:g}"
        return f"≤ {self.max_ratio:g}" if self.max_ratio else ""


def _format_value(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
