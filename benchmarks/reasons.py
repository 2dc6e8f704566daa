"""Check the reasons of each live model's recommendations against the users' histories in the input files.

It recommends for randomly chosen users, at the end of the log, and exits with status 1 if any reason is false.

python benchmarks/reasons.py CONFIG ... [--count 1000]
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import facetrec

# isort: split
import numpy as np
import pandas as pd

from facetrec.models.mamf.scale import RatingScale
from facetrec.reader.files import paths
from facetrec.reader.parsing import converter
from facetrec.reader.tables import deduplication
from facetrec.schema import columns as c
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.serving.client.reasons import Reason
from facetrec.store.state.event_log import list_api_event_files

# These are stated apart from the model's constants, so that a change there can't weaken the check.
MIN_GAP_SECONDS = SECONDS_PER_DAY / 2
MAX_GAP_FACTOR = 2  # between a stated interval and each real gap
MAX_ELAPSED_INTERVALS = 3
NEGATIVE_BEHAVIORS = ("rated low", "dislike")


class ReasonContext(NamedTuple):
    target: str  # the behaviour that is a purchase
    not_for_sale: set[str]
    active_items: set[str]  # those with an event in the log
    now: int


def read_log(config: facetrec.Config, model_name: str) -> pd.DataFrame:
    """Return the model's events. A rating becomes the behaviour "rated high" or "rated low"."""
    source, table_spec = config.get_source(model_name)
    files = paths.list_files_with_sources(source, list_api_event_files(config, table_spec))
    raw_table_spec = converter.get_raw_table(table_spec)
    tables = [rows for file, file_source in files for rows, _ in converter.read_file(file, file_source, raw_table_spec)]
    log = deduplication.deduplicate(deduplication.concat_rows(tables), table_spec).to_pandas()
    if c.RATING in log:
        assert config.reviews
        ratings = log[c.RATING].to_numpy()
        is_high = RatingScale.from_ratings(ratings, config.reviews.scale).is_high(ratings)
        log[c.BEHAVIOR] = np.where(is_high, "rated high", "rated low")
    return log[[c.USER, c.ITEM, c.BEHAVIOR, c.TIMESTAMP]]


def find_error(item: str, reason: Reason, history: pd.DataFrame, context: ReasonContext) -> str:
    """Return why `reason` is false for the recommended `item`, or "" if it is true."""
    if not reason.item:
        is_false_trend = reason.source == "trending" and item not in context.active_items
        return "the item has no events" if is_false_trend else ""
    events = history[history[c.ITEM] == reason.item]
    if reason.behavior not in events[c.BEHAVIOR].to_numpy():
        return "the history has no such event"
    if reason.item in context.not_for_sale:
        return "it names an item that is not for sale"
    if events[c.BEHAVIOR].isin(NEGATIVE_BEHAVIORS).any():
        return "it names an item that the user rejected"
    if (reason.source == "history") != (reason.item == item):
        return "it confuses the recommended item with another"
    if not reason.interval:
        return ""
    purchase_times = np.sort(events.loc[events[c.BEHAVIOR] == context.target, c.TIMESTAMP].to_numpy())
    return find_interval_error(reason.interval, purchase_times, context.now)


def find_interval_error(interval_seconds: float, purchase_times: np.ndarray, now: int) -> str:
    """Return why purchases at the sorted `purchase_times` don't recur every `interval_seconds`, or ""."""
    gaps = np.diff(purchase_times)
    ratios = gaps[gaps >= MIN_GAP_SECONDS] / interval_seconds
    if len(ratios) < 2:
        return "there are fewer than three separate purchases"
    if ratios.max() > MAX_GAP_FACTOR or ratios.min() < 1 / MAX_GAP_FACTOR:
        return "the gaps differ from the interval"
    if now - purchase_times[-1] > MAX_ELAPSED_INTERVALS * interval_seconds:
        return "the purchases have stopped"
    return ""


def iterate_checked_reasons(config: facetrec.Config, model_name: str) -> Iterator[dict[str, str]]:
    """Yield a row for each recommendation of each user, in a seeded random order of users."""
    log = read_log(config, model_name)
    context = ReasonContext(
        target=config.events.target if config.events else "",
        not_for_sale=set(config.items.not_for_sale if config.items else ()),
        active_items=set(log[c.ITEM]),
        now=int(log[c.TIMESTAMP].max()),
    )
    histories = log.groupby(c.USER)[[c.ITEM, c.BEHAVIOR, c.TIMESTAMP]]
    with facetrec.Recommender(config, model_name) as recommender:
        for user in np.random.default_rng(0).permutation(log[c.USER].unique()):
            history = histories.get_group(user)
            user_or_history = list(history.itertuples(index=False)) if model_name == "maint" else user
            for result in recommender.recommend(user_or_history, now=context.now):
                reason = result.reason
                yield {
                    c.USER: user,
                    c.ITEM: result.item,
                    "reason": str(reason),
                    "form": str(reason._replace(item=reason.item and "X")).partition(" every ")[0],
                    "error": find_error(result.item, reason, history, context),
                }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="+", metavar="CONFIG")
    parser.add_argument("--count", type=int, default=1000, help="the number of reasons to check for each model")
    arguments = parser.parse_args()
    false_count = 0
    for config_path in arguments.configs:
        config = facetrec.Config.load(config_path)
        for model_name in config.models:
            rows = pd.DataFrame(islice(iterate_checked_reasons(config, model_name), arguments.count))
            false_rows = rows[rows["error"] != ""]
            false_count += len(false_rows)
            print(f"{config_path}, {model_name}: {len(false_rows):,} of {len(rows):,} reasons are false")
            print(rows["form"].value_counts().to_string(header=False))
            if len(false_rows):
                print(false_rows.drop(columns="form").head(20).to_string(index=False))
    sys.exit(1 if false_count else 0)


if __name__ == "__main__":
    main()
