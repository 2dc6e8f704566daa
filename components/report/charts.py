"""The report's charts, as SVG data URLs."""

import base64
import io
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.stats import beta

from facetrec.store.results import EvaluationResult, TrainingHistory

_BLUE = "#1f5fa8"
_ORANGE = "#c2570c"
_LIGHT_GREY = "#e8ebef"


def plot_learning_curves(history: TrainingHistory) -> str:
    """Plot the training and validation loss by epoch, with a dotted line at the best epoch."""
    # After a cold start, the loss before the first step is so high that it would flatten the rest of the curve.
    first_epoch = 0 if history.warm or len(history.epochs) == 1 else 1
    records = history.epochs[first_epoch:]
    curves = [
        ("Training loss", [record.loss for record in records], _BLUE),
        ("Validation loss", [record.validation_loss for record in records], _ORANGE),
    ]
    figure = Figure(figsize=(8, 2.4), layout="constrained")
    for axes, (title, losses, color) in zip(figure.subplots(1, 2), curves, strict=True):
        axes.plot(range(first_epoch, len(history.epochs)), losses, ".-", color=color)
        axes.axvline(history.best_epoch, color="grey", linestyle=":")
        axes.set(title=title, xlabel="Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    return _to_data_url(figure)


def plot_calibration(evaluation: EvaluationResult) -> str:
    """Plot each calibration bin's purchase rate against its mean score, with a 95% Jeffreys interval."""
    figure = Figure(figsize=(5, 3.6), layout="constrained")
    axes = figure.subplots()
    bins = pd.DataFrame([calibration_bin.model_dump() for calibration_bin in evaluation.calibration])
    for (task_name, task_bins), color in zip(bins.groupby("question", sort=False), cycle((_BLUE, _ORANGE))):
        item_counts = task_bins["items"]
        purchase_counts = task_bins["bought"]
        mean_scores = task_bins["expected"] / item_counts
        purchase_rates = purchase_counts / item_counts
        lower, upper = beta.ppf([[0.025], [0.975]], purchase_counts + 0.5, item_counts - purchase_counts + 0.5)
        axes.vlines(mean_scores, lower, upper, color, linewidth=1)
        is_positive = purchase_rates > 0  # a logarithmic axis can't show 0
        label = evaluation.titles[task_name]
        axes.plot(mean_scores[is_positive], purchase_rates[is_positive], "o", color=color, label=label)
    limits = np.array([1e-3, 1])
    axes.fill_between(limits, limits / 1.5, limits * 1.5, color=_LIGHT_GREY, zorder=0, label="Within a factor of 1.5")
    axes.set(xscale="log", xlim=limits, xlabel="Mean score")
    axes.set(yscale="log", ylim=limits, ylabel="Share in the next order")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    return _to_data_url(figure)


def _to_data_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
