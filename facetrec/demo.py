"""A synthetic shop for the demo and the tests. No person, product or review in it is real.

Each user prefers one department and one brand. In a session they view items of one category, and may add one of them
to the cart, buy it and review it.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from facetrec.schema import columns as c
from facetrec.schema.units import SECONDS_PER_DAY, SECONDS_PER_HOUR

START_TIMESTAMP = 1_700_000_000
CONFIG_TEXT = """\
version: 1
name: demo
root: runs
events: {path: events.csv, target: buy}
reviews: {path: reviews.csv}
items: {path: items.csv}
"""

_PRODUCT_TYPES_BY_DEPARTMENT = {
    "Kitchen": ["kettle", "pan", "knife", "grinder"],
    "Outdoors": ["tent", "lantern", "backpack", "stove"],
    "Music": ["guitar", "microphone", "keyboard", "amplifier"],
}
_STYLES = ["compact", "classic", "light", "sturdy", "modern", "large"]
_BRANDS = ["Alder", "Birch", "Cedar", "Elm", "Fir", "Larch"]  # in order of quality and price
_REVIEW_PHRASES_BY_RATING = {
    1: ["broke within days", "is not worth the money", "was a terrible buy"],
    2: ["feels flimsy", "is not what I hoped for", "was disappointing"],
    3: ["is fine", "does the job", "is about average"],
    4: ["works well", "is good value", "was a nice surprise"],
    5: ["is excellent", "works perfectly", "is the best I have owned"],
}
_CART_PROBABILITY = 0.55  # per session
_PURCHASE_PROBABILITY = 0.65  # per session, independently of the cart


class _ItemFeatures(NamedTuple):
    """The variables that drive the simulation, each of shape [item_count]."""

    department_ids: np.ndarray
    category_ids: np.ndarray
    brand_ids: np.ndarray
    product_types: list[str]
    quality: np.ndarray
    popularity: np.ndarray


def write_shop(
    directory: Path, user_count: int = 800, item_count: int = 240, day_count: int = 60, seed: int = 0
) -> Path:
    """Write events.csv, reviews.csv, items.csv and a config to `directory`, and return the config's path."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, table in generate_tables(user_count, item_count, day_count, seed).items():
        table.to_csv(directory / f"{name}.csv", index=False)
    config_file = directory / "facetrec.yaml"
    config_file.write_text(CONFIG_TEXT)
    return config_file


def generate_tables(user_count: int, item_count: int, day_count: int, seed: int) -> dict[str, pd.DataFrame]:
    """Return the tables "events", "reviews" and "items". Sessions start in the `day_count` days from the start time."""
    rng = np.random.default_rng(seed)
    catalogue = _generate_catalogue(item_count, rng)
    items = _generate_item_features(catalogue, rng)
    event_rows = []
    review_rows = []
    for user_index in range(user_count):
        user_events, user_reviews = _simulate_user(f"u{user_index:04}", items, day_count, rng)
        event_rows += user_events
        review_rows += user_reviews
    events = pd.DataFrame(event_rows, columns=[c.USER, c.ITEM, c.BEHAVIOR, c.TIMESTAMP])
    reviews = pd.DataFrame(review_rows, columns=c.REVIEWS.schema.names)
    item_ids = catalogue[c.ITEM].to_numpy()
    return {
        "events": events.assign(item=item_ids[events[c.ITEM]]),
        "reviews": reviews.assign(item=item_ids[reviews[c.ITEM]]),
        "items": catalogue,
    }


def _generate_catalogue(item_count: int, rng: np.random.Generator) -> pd.DataFrame:
    categories = [
        (department, product_type)
        for department, product_types in _PRODUCT_TYPES_BY_DEPARTMENT.items()
        for product_type in product_types
    ]
    rows = []
    for item_index in range(item_count):
        category_index = item_index % len(categories)
        department, product_type = categories[category_index]
        style = rng.choice(_STYLES)
        brand = rng.choice(_BRANDS)
        title = f"{brand} {style} {product_type}"
        row = {
            c.ITEM: f"{item_index:04}",
            c.TITLE: title,
            c.DESCRIPTION: f"A {style} {product_type} by {brand}, from our {department.lower()} range.",
            c.CATEGORY: f"{department}|{product_type.title()}",
            c.BRAND: brand,
            c.AVAILABLE: item_index % 40 != 39,
            c.GROUP: title,  # items with the same title are variants of one product
            c.PRICE: 10 * (1 + category_index) + 4 * _BRANDS.index(brand) - 0.01,
            c.BOOST: 1,
        }
        rows.append(row)
    return pd.DataFrame(rows, columns=c.ITEMS.schema.names)


def _generate_item_features(catalogue: pd.DataFrame, rng: np.random.Generator) -> _ItemFeatures:
    item_count = len(catalogue)
    brand_ids = pd.factorize(catalogue[c.BRAND], sort=True)[0]
    quality = rng.normal(0, 0.6, item_count) + np.linspace(-0.4, 0.4, len(_BRANDS))[brand_ids]
    popularity_ranks = rng.permutation(np.arange(1, item_count + 1))
    return _ItemFeatures(
        department_ids=pd.factorize(catalogue[c.CATEGORY].str.split("|").str[0])[0],
        category_ids=pd.factorize(catalogue[c.CATEGORY], sort=True)[0],
        brand_ids=brand_ids,
        product_types=[title.split()[-1] for title in catalogue[c.TITLE]],
        quality=quality,
        popularity=np.exp(quality) / popularity_ranks**0.5,
    )


def _simulate_user(
    user: str, items: _ItemFeatures, day_count: int, rng: np.random.Generator
) -> tuple[list[tuple], list[tuple]]:
    """Return one user's event rows and review rows, with item indices in place of item ids."""
    favorite_item = rng.integers(len(items.quality))
    base_rating = rng.normal(3.6, 0.5)
    is_favorite_brand = items.brand_ids == items.brand_ids[favorite_item]
    is_favorite_department = items.department_ids == items.department_ids[favorite_item]
    preferences = items.popularity * np.where(is_favorite_brand, 4, 1) * np.where(is_favorite_department, 8, 1)
    session_count = rng.integers(2, 10)
    session_starts = START_TIMESTAMP + np.sort(rng.integers(day_count * SECONDS_PER_DAY, size=session_count))

    event_rows = []
    review_rows = []
    for session_start in session_starts:
        session = _simulate_session(items, preferences, rng)
        timestamps = session_start + np.cumsum(rng.integers(10, 200, len(session)))
        for (item, behavior), timestamp in zip(session, timestamps, strict=True):
            event_rows.append((user, item, behavior, timestamp))
            if behavior == "buy":
                mean_rating = base_rating + items.quality[item] + 0.4 * is_favorite_brand[item]
                rating, text = _generate_review(items.product_types[item], mean_rating, rng)
                review_rows.append((user, item, rating, timestamp + SECONDS_PER_HOUR, text))
    return event_rows, review_rows


def _simulate_session(items: _ItemFeatures, preferences: np.ndarray, rng: np.random.Generator) -> list[tuple[int, str]]:
    """Return a session's (item index, behaviour) pairs. `preferences` [item_count] are unnormalised probabilities."""
    item_count = len(preferences)
    category_id = items.category_ids[rng.choice(item_count, p=preferences / preferences.sum())]
    view_weights = preferences * (items.category_ids == category_id)
    view_count = rng.integers(1, 6)
    viewed_items = rng.choice(item_count, view_count, p=view_weights / view_weights.sum())
    # The Gumbel-max trick samples from the softmax of the viewed items' quality.
    selected_item = viewed_items[np.argmax(items.quality[viewed_items] + rng.gumbel(size=view_count))]
    session = [(item, "view") for item in viewed_items]
    if rng.random() < _CART_PROBABILITY:
        session.append((selected_item, "cart"))
    if rng.random() < _PURCHASE_PROBABILITY:
        session.append((selected_item, "buy"))
    return session


def _generate_review(product_type: str, mean_rating: float, rng: np.random.Generator) -> tuple[int, str]:
    """Return a rating from 1 to 5, and a text that matches it."""
    rating = int(np.clip(round(mean_rating + rng.normal(0, 0.6)), 1, 5))
    phrases = rng.choice(_REVIEW_PHRASES_BY_RATING[rating], 2, replace=False)
    return rating, f"This {product_type} {' and '.join(phrases)}."
