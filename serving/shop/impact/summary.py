"""The results of an A/B test as sentences and tables, for the terminal and as an HTML page."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

import jinja2

from facetrec.config.config import Config
from facetrec.serving.shop.impact.comparison import (
    MIN_EXPECTED_BUYER_COUNT,
    MIN_USER_COUNT,
    TESTED_METRIC_INDEX,
    Estimate,
    TestResult,
    VariantComparison,
)
from facetrec.serving.shop.impact.logs import ExperimentLogs
from facetrec.serving.shop.impact.outcomes import ALL_PLACEMENTS, METRIC_NAMES, Exposures

_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("facetrec.serving.shop.impact", "."), autoescape=True)
_DECIMALS = (3, 3, 2)  # in the order of METRIC_NAMES
_TOTAL_DECIMALS = (0, 0, 2)
_SINGLE_VARIANT_VERDICT = (
    "unclear",
    "All users get the same variant, so there is no control to compare with; set `shop.variants`.",
)


class SummaryTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


class ImpactSummary(NamedTuple):
    """The text that `facetrec impact` prints and writes."""

    title: str
    verdicts: list[tuple[str, str]]  # a `TestResult.conclusion`, which styles the page, and its sentence
    tables: list[SummaryTable]
    notes: list[str]

    @classmethod
    def from_logs(cls, config: Config, split_id: str | None = None) -> Self:
        """Analyse the split `split_id`, which is by default the one with the latest impression."""
        logs = ExperimentLogs(config, split_id)
        comparison = logs.compare_variants()
        test_results = comparison.run_tests()
        verdicts = [(result.conclusion, _describe_result(result, comparison)) for result in test_results]
        return cls(
            title=_format_title(comparison),
            # A sample ratio mismatch gives every variant the same sentence.
            verdicts=list(dict.fromkeys(verdicts)) or [_SINGLE_VARIANT_VERDICT],
            tables=[table for table in _build_tables(comparison, test_results) if table.rows],
            notes=_build_notes(comparison.exposures, logs),
        )

    def render_html(self) -> str:
        template = _TEMPLATES.get_template("page.html.jinja")
        return template.render(title=self.title, verdicts=self.verdicts, tables=self.tables, notes=self.notes)


def _format_title(comparison: VariantComparison) -> str:
    split = comparison.traffic_split
    start = _format_time(comparison.exposures.start_time)
    end = _format_time(comparison.exposures.end_time)
    return f"Experiment {split.experiment} (split {split.id}), {start} to {end} UTC"


def _format_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.gmtime(timestamp))


def _describe_result(result: TestResult, comparison: VariantComparison) -> str:
    if result.conclusion == "uneven":
        return _describe_sample_ratio_mismatch(comparison)
    control = comparison.traffic_split.control_variant
    if result.conclusion == "early":
        return (
            f"It is too early to compare {result.variant} with {control}: each needs at least {MIN_USER_COUNT} users "
            f"and {MIN_EXPECTED_BUYER_COUNT} expected buyers."
        )
    estimate = _format_estimate(result.differences[TESTED_METRIC_INDEX], _DECIMALS[TESTED_METRIC_INDEX], sign="+")
    difference = f"{estimate} purchases per user"
    relative_lift = result.relative_lifts[TESTED_METRIC_INDEX]
    if not math.isnan(relative_lift):
        difference += f", or {_format_relative_lift(relative_lift)}"
    if result.conclusion == "unclear":
        return f"The difference between {result.variant} and {control} is not significant: {difference}."
    direction = "more" if result.conclusion == "better" else "less"
    return f"{result.variant} sells {direction} than {control}: {difference}."


def _describe_sample_ratio_mismatch(comparison: VariantComparison) -> str:
    variants = comparison.traffic_split.variants
    total_share = sum(variant.share for variant in variants.values())
    total_user_count = sum(comparison.user_counts.values())
    observations = ", ".join(
        f"{name} has {comparison.user_counts[name] / total_user_count:.1%} "
        f"for a share of {variant.share / total_share:.1%}"
        for name, variant in variants.items()
    )
    return f"The split is uneven (a sample ratio mismatch), so no comparison is valid. Of the users, {observations}."


def _build_tables(comparison: VariantComparison, test_results: list[TestResult]) -> list[SummaryTable]:
    variant_rows = []
    total_rows = []
    placement_rows = []
    for group in comparison.compute_group_means():
        row = [group.variant, f"{group.user_count:,}", *_format_metrics(group.means)]
        if group.placement == ALL_PLACEMENTS:
            variant_rows.append(row)
            counts = [group.user_count, comparison.exposures.impression_counts[group.variant]]
            totals = [f"{total:,.{decimals}f}" for total, decimals in zip(group.totals, _TOTAL_DECIMALS, strict=True)]
            total_rows.append([group.variant, *(f"{count:,}" for count in counts), *totals])
        else:
            placement_rows.append([group.placement, *row])
    difference_rows = [
        [result.variant, *_format_metrics(result.differences, sign="+")]
        for result in test_results
        if result.differences
    ]
    lift_rows = [
        [result.variant, *map(_format_relative_lift, result.relative_lifts)]
        for result in test_results
        if result.relative_lifts
    ]
    control = comparison.traffic_split.control_variant
    return [
        SummaryTable("Totals", ["variant", "users", "impressions", *METRIC_NAMES], total_rows),
        SummaryTable(
            "Per user: clicks on any recommendation, and all purchases since the user's first impression",
            ["variant", "users", *METRIC_NAMES],
            variant_rows,
        ),
        SummaryTable(f"Difference from {control}, per user", ["variant", *METRIC_NAMES], difference_rows),
        SummaryTable(f"Relative lift over {control}", ["variant", *METRIC_NAMES], lift_rows),
        SummaryTable(
            "Per user who was shown the placement: only the events attributed to its impressions",
            ["placement", "variant", "users", *METRIC_NAMES],
            placement_rows,
        ),
    ]


def _format_relative_lift(relative_lift: float) -> str:
    return "n/a" if math.isnan(relative_lift) else f"{relative_lift:+,.1%}"


def _format_metrics(estimates: Sequence[Estimate], sign: str = "") -> list[str]:
    return [_format_estimate(estimate, decimals, sign) for estimate, decimals in zip(estimates, _DECIMALS, strict=True)]


def _format_estimate(estimate: Estimate, decimals: int, sign: str) -> str:
    """Return "VALUE (LOW to HIGH)", or only the value if all users are equal. `sign` is a format spec's sign option."""
    number_format = f"{sign},.{decimals}f"
    text = f"{estimate.value:{number_format}}"
    if estimate.upper_bound > estimate.lower_bound:
        text += f" ({estimate.lower_bound:{number_format}} to {estimate.upper_bound:{number_format}})"
    return text


def _build_notes(exposures: Exposures, logs: ExperimentLogs) -> list[str]:
    counted_notes = [
        (
            exposures.fallback_counts[variant],
            f"of {variant}'s {impression_count:,} impressions were the fallback, "
            "because the model was unavailable or timed out",
        )
        for variant, impression_count in exposures.impression_counts.items()
    ]
    switched_user_count = sum(user.has_multiple_variants for user in exposures.users.values())
    counted_notes += [
        (exposures.anonymous_impression_count, "impressions have no user or session, and are skipped"),
        (switched_user_count, "users saw several variants because of a login, and count in their first"),
        (exposures.unpriced_purchase_count, "purchases have no price, and add no revenue"),
        (logs.rejected_row_count, "rows of the export were rejected; `facetrec check` gives the causes"),
    ]
    return [
        "Confidence intervals are 95%. Those of the differences hold for all variants and all readings together, "
        "so the verdict may be read at any time.",
        *(f"{count:,} {text}." for count, text in counted_notes if count),
        *(
            f"The impression log also has split {split_id}, which `--split {split_id}` shows."
            for split_id in logs.other_split_ids
        ),
    ]
