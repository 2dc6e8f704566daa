"""MAINT's Transform: maps ids and words to embedding indices, and timestamps to interval buckets."""

import tensorflow as tf
import tensorflow_transform as tft

from facetrec.components.ingest.records import CATALOGUE_PREFIX
from facetrec.components.transform.text import extract_stems, mask_ragged_values
from facetrec.components.transform.vocabulary import apply_vocabulary, compute_vocabulary
from facetrec.models.maint.sequence_batch import INTERVAL_BOUNDARIES_SECONDS
from facetrec.schema import columns as c

# The names of the vocabularies. WORDS also names an output.
ITEMS = "items"
BEHAVIORS = "behaviors"
ATTRIBUTES = "attributes"
WORDS = "words"
INTERVAL = "interval"  # the name of an output

MAX_BEHAVIOR_COUNT = 16
MAX_WORD_COUNT = 20_000
MIN_WORD_FREQUENCY = 2


@tf.autograph.experimental.do_not_convert
def preprocessing_fn(inputs: dict[str, tf.SparseTensor]) -> dict[str, tf.Tensor]:
    """Return the vocabulary index of each input value, and the interval bucket of each timestamp.

    Items, categories and brands are numbered from 1, and 0 means unknown. Behaviours are numbered from 0. The index
    `MAX_BEHAVIOR_COUNT` is for a target behaviour that is too rare for the vocabulary; every other unknown behaviour
    has been filtered out. An item's words are a list of indices from 1, the title's first, without the rare words.
    """
    catalogue_items = inputs[CATALOGUE_PREFIX + c.ITEM].values
    behaviors = inputs[c.BEHAVIOR].values
    attributes = {name: _add_prefix(name, inputs[CATALOGUE_PREFIX + name].values) for name in (c.CATEGORY, c.BRAND)}
    attribute_vocabulary = compute_vocabulary(ATTRIBUTES, tf.concat(list(attributes.values()), 0))
    behavior_vocabulary = compute_vocabulary(BEHAVIORS, behaviors, max_size=MAX_BEHAVIOR_COUNT)

    outputs = {
        WORDS: _encode_words(inputs),
        c.ITEM: 1 + apply_vocabulary(inputs[c.ITEM].values, compute_vocabulary(ITEMS, catalogue_items)),
        c.BEHAVIOR: apply_vocabulary(behaviors, behavior_vocabulary, default_index=MAX_BEHAVIOR_COUNT),
        INTERVAL: tft.apply_buckets(
            _compute_interval_seconds(inputs[c.TIMESTAMP]), tf.constant([INTERVAL_BOUNDARIES_SECONDS])
        ),
    }
    for name, values in attributes.items():
        outputs[CATALOGUE_PREFIX + name] = 1 + apply_vocabulary(values, attribute_vocabulary)
    return outputs


def _encode_words(inputs: dict[str, tf.SparseTensor]) -> tf.RaggedTensor:
    """Return the vocabulary indices, from 1, of the word stems in each item's title and description."""
    texts = tf.strings.join([inputs[CATALOGUE_PREFIX + name].values for name in (c.TITLE, c.DESCRIPTION)], " ")
    stems = extract_stems(texts, "default")
    word_vocabulary = compute_vocabulary(WORDS, stems.values, MAX_WORD_COUNT, min_count=MIN_WORD_FREQUENCY)
    word_indices = 1 + apply_vocabulary(stems.values, word_vocabulary)
    return mask_ragged_values(stems.with_values(word_indices), word_indices > 0)


def _add_prefix(name: str, values: tf.Tensor) -> tf.Tensor:
    """Prefix non-empty `values` with "name:", because categories and brands share one vocabulary."""
    return tf.where(values == "", "", tf.strings.join([f"{name}:", values]))


def _compute_interval_seconds(timestamps: tf.SparseTensor) -> tf.Tensor:
    """Return the seconds since the user's previous event. A user's first event gets the longest interval."""
    previous_timestamps = tf.concat([timestamps.values[:1], timestamps.values[:-1]], 0)
    intervals = tf.cast(timestamps.values - previous_timestamps, tf.float32)
    is_first_event = timestamps.indices[:, 1] == 0
    return tf.where(is_first_event, INTERVAL_BOUNDARIES_SECONDS[-1], intervals)
