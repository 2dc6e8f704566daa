"""Per-user means of each variant with confidence intervals, and anytime-valid tests against the control."""

import sys
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from facetrec.serving.shop.impact.outcomes import ALL_PLACEMENTS, METRIC_NAMES, Exposures
from facetrec.serving.shop.recommend.traffic_split import TrafficSplit

SIGNIFICANCE_LEVEL = 0.05
# Below this p-value, the variants' user counts don't fit their shares: a sample ratio mismatch.
SAMPLE_RATIO_P_VALUE = 0.001
# For each variant. With fewer, the distribution of a mean is too skewed for a t interval.
MIN_USER_COUNT = 100
MIN_EXPECTED_BUYER_COUNT = 10
# Only purchases are tested, because a test of each of the three metrics would inflate the false positive rate.
TESTED_METRIC_INDEX = METRIC_NAMES.index("purchases")

_MIN_CHI_SQUARED_COUNT = 5  # the chi-squared test is invalid if a variant has fewer expected users
# The normal mixture's parameter, in units of information. An interval has the fewest standard errors, 3.0, at 8 times
# this value, and at most 3.8 up to 5,000 times this value. It must not depend on the data.
_MIXTURE_INFORMATION = 20.0


class Estimate(NamedTuple):
    """A value with its confidence interval. The bounds are NaN for a single user."""

    value: float
    lower_bound: float
    upper_bound: float


class GroupMeans(NamedTuple):
    """The means over the users of one variant who were shown one placement, or any for `ALL_PLACEMENTS`."""

    placement: str
    variant: str
    user_count: int
    means: tuple[Estimate, ...]  # in the order of METRIC_NAMES
    totals: tuple[float, ...]


class TestResult(NamedTuple):
    """The comparison of one variant with the control.

    `conclusion` is "unclear" if the difference is not significant, "early" if there are too few users or buyers, and
    "uneven" for a sample ratio mismatch. The last two have no `differences`.
    """

    variant: str
    conclusion: Literal["better", "worse", "unclear", "early", "uneven"]
    differences: tuple[Estimate, ...] = ()  # variant minus control, in the order of METRIC_NAMES
    relative_lifts: tuple[float, ...] = ()  # each difference divided by the control's mean; NaN if that is 0


class VariantComparison:
    """The statistics of one traffic split. The unit of analysis is the user."""

    def __init__(self, traffic_split: TrafficSplit, exposures: Exposures) -> None:
        self.traffic_split = traffic_split
        self.exposures = exposures
        rows_by_group: dict[tuple[str, str], list] = {(ALL_PLACEMENTS, name): [] for name in traffic_split.variants}
        for user in exposures.users.values():
            for placement, totals in user.totals_by_placement.items():
                rows_by_group.setdefault((placement, user.variant), []).append(totals.to_row())
        # [user_count, metric_count] for each (placement, variant).
        self._values = {
            group: np.array(rows, float).reshape(-1, len(METRIC_NAMES)) for group, rows in sorted(rows_by_group.items())
        }
        self.user_counts = {name: len(self._values[ALL_PLACEMENTS, name]) for name in traffic_split.variants}

    def compute_group_means(self) -> list[GroupMeans]:
        """Return the means of each group that has users, sorted by placement and variant."""
        return [
            GroupMeans(placement, variant, len(values), _estimate_means(values), tuple(values.sum(0)))
            for (placement, variant), values in self._values.items()
            if len(values)
        ]

    def run_tests(self) -> list[TestResult]:
        """Compare each other variant with the control, at a family-wise `SIGNIFICANCE_LEVEL` (Bonferroni).

        The level holds for all readings of a running experiment together, so it may stop at any of them.
        """
        treatments = [name for name in self.traffic_split.variants if name != self.traffic_split.control_variant]
        return [self._compare_with_control(name, SIGNIFICANCE_LEVEL / len(treatments)) for name in treatments]

    def _compare_with_control(self, variant: str, significance_level: float) -> TestResult:
        if self._has_sample_ratio_mismatch():
            return TestResult(variant, "uneven")
        treatment_values = self._values[ALL_PLACEMENTS, variant]
        control_values = self._values[ALL_PLACEMENTS, self.traffic_split.control_variant]
        return compare_user_values(variant, treatment_values, control_values, significance_level)

    def _has_sample_ratio_mismatch(self) -> bool:
        shares = np.array([variant.share for variant in self.traffic_split.variants.values()])
        observed_counts = np.array(list(self.user_counts.values()))
        expected_counts = shares / shares.sum() * observed_counts.sum()
        if expected_counts.min() < _MIN_CHI_SQUARED_COUNT:
            return False
        return stats.chisquare(observed_counts, expected_counts).pvalue < SAMPLE_RATIO_P_VALUE


def compare_user_values(
    variant: str, treatment_values: np.ndarray, control_values: np.ndarray, significance_level: float
) -> TestResult:
    """Test the difference in purchases between two groups of users. The values are [user_count, metric_count]."""
    if not _has_enough_data(treatment_values, control_values):
        return TestResult(variant, "early")
    differences = _estimate_differences(treatment_values, control_values, significance_level)
    relative_lifts = tuple(
        difference.value / control_mean if control_mean else np.nan
        for difference, control_mean in zip(differences, control_values.mean(0), strict=True)
    )
    tested_difference = differences[TESTED_METRIC_INDEX]
    if tested_difference.lower_bound > 0:
        return TestResult(variant, "better", differences, relative_lifts)
    if tested_difference.upper_bound < 0:
        return TestResult(variant, "worse", differences, relative_lifts)
    return TestResult(variant, "unclear", differences, relative_lifts)


def _has_enough_data(treatment_values: np.ndarray, control_values: np.ndarray) -> bool:
    """Return whether the smaller variant has enough users, and enough expected buyers at the pooled buyer rate."""
    user_count = min(len(treatment_values), len(control_values))
    if user_count < MIN_USER_COUNT:
        return False
    purchase_counts = np.concatenate([treatment_values, control_values])[:, TESTED_METRIC_INDEX]
    return bool(user_count * np.mean(purchase_counts > 0) >= MIN_EXPECTED_BUYER_COUNT)


def _estimate_means(values: np.ndarray) -> tuple[Estimate, ...]:
    """Return the mean and t interval of each column of `values` [user_count, metric_count]. No bound is below 0."""
    user_count = len(values)
    means = values.mean(0)
    margins = stats.t.isf(SIGNIFICANCE_LEVEL / 2, user_count - 1) * stats.sem(values) if user_count > 1 else np.nan
    return tuple(map(Estimate, means, np.maximum(means - margins, 0), means + margins))


def _estimate_differences(
    treatment_values: np.ndarray, control_values: np.ndarray, significance_level: float
) -> tuple[Estimate, ...]:
    """Return each metric's difference of means, with an anytime-valid interval.

    The standard error is the larger of Welch's and Student's. Most users buy nothing, so a small variant that has few
    buyers by accident also has a low sample variance. Welch's alone would then give too many false positives under a
    split such as 95 to 5.
    """
    user_counts = np.array([[len(treatment_values)], [len(control_values)]])  # [2, 1]
    variances = np.stack([treatment_values.var(0, ddof=1), control_values.var(0, ddof=1)])  # [2, metric_count]
    pooled_variances = ((user_counts - 1) * variances).sum(0) / (user_counts.sum() - 2)
    welch_variances = (variances / user_counts).sum(0)
    student_variances = (pooled_variances / user_counts).sum(0)
    standard_errors = np.sqrt(np.maximum(welch_variances, student_variances))
    # The variance of the purchase counts' contrast. Unlike the user count, it also grows while the same users buy more.
    effective_user_count = 1 / (1 / user_counts).sum()
    information = (standard_errors[TESTED_METRIC_INDEX] * effective_user_count) ** 2
    margins = _compute_critical_value(information, significance_level) * standard_errors
    differences = treatment_values.mean(0) - control_values.mean(0)
    return tuple(map(Estimate, differences, differences - margins, differences + margins))


def _compute_critical_value(information: float, significance_level: float) -> float:
    """Return the half-width, in standard errors, of the two-sided normal-mixture confidence sequence.

    A Brownian motion with variance V = `information` ever leaves ±sqrt((V + r) log((V + r) / (r a²))) with probability
    a = `significance_level`, where r is `_MIXTURE_INFORMATION`. The result is that boundary divided by sqrt(V).
    """
    ratio = max(information, sys.float_info.epsilon) / _MIXTURE_INFORMATION
    return np.sqrt((1 + 1 / ratio) * np.log((1 + ratio) / significance_level**2))
