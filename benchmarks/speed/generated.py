"""Generates synthetic shops of any size, with long-tailed distributions of users, items and words."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

START_TIMESTAMP = 1_700_000_000
DURATION_SECONDS = 140 * 86_400
ITEMS_PER_CATEGORY = 250
VOCABULARY_SIZE = 200_000
# Each behaviour, the fraction of views that lead to it, and its delay after the view in seconds.
FUNNEL = (("view", 1, 0), ("cart", 0.035, 5), ("buy", 0.015, 400))
EVENTS_PER_VIEW = 1.05  # the sum of those fractions

Sources = dict[str, dict[str, str]]  # a config's `events`, `reviews` and `items` sections


def sample_zipf(
    rng: np.random.Generator, value_count: int, sample_count: int, offset: float, exponent: float = 1.0
) -> np.ndarray:
    """Draw integers in [0, value_count), where n has a probability proportional to (n + offset) ** -exponent."""
    cumulative_weights = np.cumsum((np.arange(value_count) + offset) ** -float(exponent))
    return np.searchsorted(cumulative_weights, rng.random(sample_count) * cumulative_weights[-1])


def generate_event_shop(directory: Path, row_count: int, user_count: int, item_count: int) -> Sources:
    """Write items.csv and about `row_count` events. Each session has views in one category, which follow FUNNEL."""
    rng = np.random.default_rng(0)
    view_count = int(row_count / EVENTS_PER_VIEW)
    repeat_users = sample_zipf(rng, user_count, view_count - user_count, offset=user_count / 500)
    users = np.sort(np.concatenate([np.arange(user_count), repeat_users]))
    is_session_start = (np.diff(users, prepend=-1) > 0) | (rng.random(view_count) < 0.2)
    session_indices = np.cumsum(is_session_start) - 1
    session_count = int(is_session_start.sum())

    # Half of the sessions are in the user's favourite category.
    category_count = math.ceil(item_count / ITEMS_PER_CATEGORY)
    favourite_categories = sample_zipf(rng, category_count, user_count, offset=category_count / 20)
    random_categories = sample_zipf(rng, category_count, session_count, offset=category_count / 20)
    is_favourite = rng.random(session_count) < 0.5
    session_categories = np.where(is_favourite, favourite_categories[users[is_session_start]], random_categories)
    ranks_in_category = sample_zipf(rng, ITEMS_PER_CATEGORY, view_count, offset=5)
    items = (session_categories[session_indices] * ITEMS_PER_CATEGORY + ranks_in_category) % item_count

    cumulative_seconds = np.cumsum(rng.integers(10, 200, view_count))
    seconds_in_session = cumulative_seconds - cumulative_seconds[is_session_start][session_indices]
    session_start_times = START_TIMESTAMP + rng.integers(DURATION_SECONDS, size=session_count)
    timestamps = session_start_times[session_indices] + seconds_in_session

    views = pd.DataFrame({"user": users, "item": items, "timestamp": timestamps})
    funnel_draws = rng.random(view_count)
    events = pd.concat(
        views.assign(timestamp=timestamps + delay_seconds, behavior=behavior)[funnel_draws < fraction]
        for behavior, fraction, delay_seconds in FUNNEL
    )
    item_ids = np.arange(item_count)
    catalogue = pd.DataFrame({"item": item_ids, "category": item_ids // ITEMS_PER_CATEGORY, "price": 1})
    sources = _write_tables(directory, events=events.sort_values("timestamp"), items=catalogue)
    sources["events"]["target"] = "buy"
    return sources


def generate_review_shop(directory: Path, row_count: int, user_count: int, item_count: int) -> Sources:
    """Write items.csv and `row_count` reviews of about 60 words. A rating is the sum of two biases and noise."""
    rng = np.random.default_rng(0)
    users = sample_zipf(rng, user_count, 2 * row_count, offset=user_count / 25)
    items = sample_zipf(rng, item_count, 2 * row_count, offset=item_count / 800)
    reviews = pd.DataFrame({"user": users, "item": items}).drop_duplicates()[:row_count]
    user_biases = rng.normal(0, 0.5, user_count)
    item_biases = rng.normal(0, 0.5, item_count)
    pair_biases = user_biases[reviews["user"]] + item_biases[reviews["item"]]
    reviews["rating"] = np.clip(np.round(4 + pair_biases + rng.normal(0, 0.9, row_count)), 1, 5).astype(int)
    reviews["timestamp"] = START_TIMESTAMP + rng.integers(DURATION_SECONDS, size=row_count)
    reviews["review"] = _generate_texts(rng, reviews["rating"].to_numpy())

    descriptions = _generate_texts(rng, np.zeros(item_count, int))
    catalogue = pd.DataFrame({"item": np.arange(item_count), "description": descriptions})
    categories = sample_zipf(rng, 400, item_count, offset=10)
    catalogue["category"] = [f"aisle {category % 20}|shelf {category}" for category in categories]
    catalogue["brand"] = sample_zipf(rng, item_count // 6, item_count, offset=5)
    return _write_tables(directory, reviews=reviews, items=catalogue)


def _generate_texts(rng: np.random.Generator, sentiments: np.ndarray) -> np.ndarray:
    """Return a text for each integer in `sentiments`. 5% of its words come from a range that depends on that value."""
    letters = np.frombuffer(b"bcdfghjklmnpqrtvwxz", "S1")[rng.integers(19, size=(VOCABULARY_SIZE, 5))]
    letters[:, 1::2] = np.frombuffer(b"aiou", "S1")[rng.integers(4, size=(VOCABULARY_SIZE, 2))]
    vocabulary = pa.array(letters.view("S5").ravel()).cast(pa.string())
    lengths = np.clip(rng.lognormal(np.log(40), 0.9, len(sentiments)).astype(int), 1, 1000)
    # 100,000 such words have 9,000 distinct ones; as many stems of real Amazon reviews have about 6,000.
    word_ids = sample_zipf(rng, VOCABULARY_SIZE, lengths.sum(), offset=30, exponent=1.5)
    sentiment_positions = np.flatnonzero(rng.random(len(word_ids)) < 0.05)
    range_starts = 100 + 20 * np.repeat(sentiments, lengths)[sentiment_positions]
    word_ids[sentiment_positions] = range_starts + rng.integers(40, size=len(sentiment_positions))
    word_lists = pa.ListArray.from_arrays(np.r_[0, np.cumsum(lengths)], vocabulary.take(word_ids))
    return pc.binary_join(word_lists, " ").to_numpy(zero_copy_only=False)


def _write_tables(directory: Path, **tables: pd.DataFrame) -> Sources:
    directory.mkdir(parents=True, exist_ok=True)
    sources = {}
    for name, table in tables.items():
        csv_file = directory / f"{name}.csv"
        table.to_csv(csv_file, index=False)
        sources[name] = {"path": str(csv_file)}
    return sources
