"""A small model with MAINT's signatures, whose outputs a test can compute by hand."""

import json

import numpy as np
import pyarrow as pa
import tensorflow as tf

from facetrec.models.base.sparse_ops import MASKED_SCORE, UserItemPairs
from facetrec.models.recommender.outputs import build_ranked_outputs, get_max_k, resolve_exclude_modes
from facetrec.models.retrieval.filters import ItemFilters, mask_filtered_items
from facetrec.models.retrieval.item_table import ItemTable
from facetrec.models.retrieval.top_k import select_top_groups
from facetrec.schema import columns as c
from facetrec.serving.saved_model.export import write_saved_model
from facetrec.store.registry.manifest import Fingerprint, Manifest
from facetrec.store.version_files import MANIFEST_FILE, WEIGHTS_FILE

TOY_ITEM_IDS = ["007", "7", "NA", 'é,"x', "e", "f"]
WARMUP_INPUTS = {
    "items": ["7"],
    "behaviors": ["buy"],
    "timestamps": [1],
    "item": "7",
    "k": 2,
    "examples": b"",
    "blocked": ["e"],
    "candidates": ["e", "f"],
}


def compute_idle_minutes(timestamps, now):
    last_timestamps = tf.reduce_max(timestamps, 1)
    return tf.cast(tf.where(last_timestamps > 0, tf.nn.relu(now - last_timestamps) // 60, 0), tf.float32)


class ToyRecommender(tf.Module):
    """The item at index i scores `base_score` - i + the number of events in the history.

    `recommend_at` and `rank_at` add 1 for each minute between the last event and `now`, so that a test can see `now`.
    """

    def __init__(self, base_score=100.0):
        super().__init__()
        rows = [
            {c.ITEM: item_id, c.CATEGORY: "ab"[index % 2], c.AVAILABLE: True}
            for index, item_id in enumerate(TOY_ITEM_IDS)
        ]
        self.item_table = ItemTable(pa.Table.from_pylist(rows, c.ITEMS.schema))
        self.base_scores = tf.Variable(base_score - np.arange(len(TOY_ITEM_IDS)), dtype=tf.float32)

    def compute_scores(self, items):
        """Return [item_count, batch_size] scores for the histories `items` [batch_size, length]."""
        return self.base_scores[:, None] + tf.math.count_nonzero(items, 1, dtype=tf.float32)

    def build_top_k_outputs(self, scores, k):
        item_indices, top_scores = select_top_groups(self.item_table, scores, get_max_k(k))
        return build_ranked_outputs(self.item_table.lookup_ids(item_indices), top_scores, k)

    def recommend(self, items, behaviors, timestamps, k):
        return self.build_top_k_outputs(self.compute_scores(items), k)

    def recommend_filtered(self, items, behaviors, timestamps, k, exclude, idle_minutes=0.0, **filter_inputs):
        excludes_seen = resolve_exclude_modes(exclude, "none")[:, None] == "seen"
        exclusions = UserItemPairs.from_padded(tf.where(excludes_seen, self.item_table.lookup_indices(items), -1))
        no_price_limit = tf.zeros(tf.shape(k))
        default_filters = {"brands": items[:, :0], "min_price": no_price_limit, "max_price": no_price_limit}
        filters = ItemFilters.from_inputs(default_filters | filter_inputs)
        scores = mask_filtered_items(self.item_table, self.compute_scores(items) + idle_minutes, exclusions, filters)
        return self.build_top_k_outputs(scores, k)

    retrieve = recommend_filtered

    def recommend_at(self, now, max_per_category, max_per_brand, **inputs):
        return self.recommend_filtered(idle_minutes=compute_idle_minutes(inputs["timestamps"], now), **inputs)

    def rank(self, items, behaviors, timestamps, candidates):
        return build_ranked_outputs(candidates, tf.cast(tf.strings.length(candidates), tf.float32))

    def rank_at(self, items, behaviors, timestamps, candidates, now):
        lengths = tf.cast(tf.strings.length(candidates), tf.float32)
        return build_ranked_outputs(candidates, lengths + compute_idle_minutes(timestamps, now)[:, None])

    def similar(self, item, k):
        input_indices = self.item_table.lookup_indices(item)
        is_masked = (input_indices < 0) | (tf.range(len(TOY_ITEM_IDS))[:, None] == input_indices)
        return self.build_top_k_outputs(tf.where(is_masked, MASKED_SCORE, 1.0), k)

    def similar_filtered(self, item, k, **options):
        return self.similar(item, k)

    def trending(self, k, **options):
        return self.together(tf.fill([tf.size(k), 1], ""), k)

    def together(self, given, k, **options):
        item_ids = tf.tile([TOY_ITEM_IDS], [tf.size(k), 1])
        return build_ranked_outputs(item_ids, tf.transpose(self.compute_scores(given)), k)

    def embed(self, title, **other_attributes):
        return {"size": tf.strings.length(title)}

    def explain(self, items, behaviors, timestamps):
        return {"repeat_share": tf.cast(tf.reduce_max(timestamps, 1), tf.float32)}

    def serving_default(self, examples):
        return {"size": tf.strings.length(examples)}


def save_toy_model(directory, recommender):
    """Save `recommender` as a version in format 1, which can't be refreshed, and return `directory`."""
    write_saved_model(recommender, recommender, "maint", str(directory), WARMUP_INPUTS)
    weights_metadata = {"ids": [["", *TOY_ITEM_IDS]], "tables": {"items/own": 0}}
    np.savez(directory / WEIGHTS_FILE, about=np.frombuffer(json.dumps(weights_metadata).encode(), np.uint8))
    manifest = Manifest(
        model="maint",
        created=0,
        fingerprint=Fingerprint(data="", settings="", code=""),
        trained_until=0,
        data={"kinds": {"view": 1, "buy": 1}},
        metrics={},
    )
    (directory / MANIFEST_FILE).write_text(manifest.model_dump_json())
    return directory
