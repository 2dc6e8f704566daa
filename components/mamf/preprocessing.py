"""MAMF's Transform step, which maps users, words, categories and brands to indices into its tables."""

from typing import Any

import tensorflow as tf

from facetrec.components.ingest.records import CATALOGUE_PREFIX
from facetrec.components.transform.text import extract_stems, mask_ragged_values, split_strings
from facetrec.components.transform.vocabulary import apply_vocabulary, compute_vocabulary
from facetrec.schema import columns as c

# The vocabularies' file names, which are stored in the SavedModel's assets.
USER_VOCABULARY = "users"
WORD_VOCABULARY = "words"
LABEL_VOCABULARY = "labels"

VOCABULARY_NAMES = {
    c.USER: USER_VOCABULARY,
    c.REVIEW: WORD_VOCABULARY,
    c.DESCRIPTION: WORD_VOCABULARY,
    c.CATEGORY: LABEL_VOCABULARY,
    c.BRAND: LABEL_VOCABULARY,
}
# The column of ExampleGen's records that each feature is read from.
INPUT_KEYS = {name: name if name in c.REVIEWS.schema.names else CATALOGUE_PREFIX + name for name in VOCABULARY_NAMES}
TRANSFORM_SETTINGS = frozenset({"cleaning", "min_word_count", "vocabulary_size"})


@tf.autograph.experimental.do_not_convert
def preprocessing_fn(inputs: dict[str, tf.SparseTensor], custom_config: dict[str, Any]) -> dict[str, Any]:
    """Return the user indices, and a ragged tensor of word or label indices for each other feature.

    Indices start at 1. An unknown user has index 0, and unknown words and labels are dropped.
    """
    cleaning = custom_config["cleaning"]
    strings = {name: inputs[key].values for name, key in INPUT_KEYS.items()}
    ragged_tokens = {
        c.REVIEW: extract_stems(strings[c.REVIEW], cleaning),
        c.DESCRIPTION: extract_stems(strings[c.DESCRIPTION], cleaning),
        c.CATEGORY: split_strings(strings[c.CATEGORY], c.CATEGORY_SEPARATOR),
        c.BRAND: _wrap_in_rows(strings[c.BRAND]),
    }
    tokens = {name: ragged.values for name, ragged in ragged_tokens.items()} | {c.USER: strings[c.USER]}
    # Titles are not a feature of the network, but the ranker's scorers need their words in the vocabulary.
    title_words = extract_stems(inputs[CATALOGUE_PREFIX + c.TITLE].values, cleaning).values

    words = tf.concat([tokens[c.REVIEW], tokens[c.DESCRIPTION], title_words], 0)
    labels = tf.concat([tokens[c.CATEGORY], tokens[c.BRAND]], 0)
    vocabularies = {
        USER_VOCABULARY: compute_vocabulary(USER_VOCABULARY, tokens[c.USER]),
        WORD_VOCABULARY: compute_vocabulary(
            WORD_VOCABULARY, words, max_size=custom_config["vocabulary_size"], min_count=custom_config["min_word_count"]
        ),
        LABEL_VOCABULARY: compute_vocabulary(LABEL_VOCABULARY, labels),
    }

    outputs = {
        name: 1 + apply_vocabulary(values, vocabularies[VOCABULARY_NAMES[name]]) for name, values in tokens.items()
    }
    for name, ragged in ragged_tokens.items():
        indices = outputs[name]
        outputs[name] = mask_ragged_values(ragged.with_values(indices), indices > 0)
    return outputs


def _wrap_in_rows(values: tf.Tensor) -> tf.RaggedTensor:
    """Return a ragged tensor with one of `values` in each row."""
    return tf.RaggedTensor.from_row_splits(values, tf.range(tf.size(values, tf.int64) + 1), validate=False)
