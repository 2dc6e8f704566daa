"""Text cleaning, tokenization and stemming, in standard TensorFlow ops only."""

import tensorflow as tf

from facetrec.components.transform.stemmer import stem_words

# The default list is short, because words such as "not", "but" and "too" predict the rating.
DEFAULT_STOP_WORDS = (
    "a am an and are as at be been by for from he her his i in is it its me my of on or our she that the their them "
    "these they this those to we with you your"
)
ADDITIONAL_PAPER_STOP_WORDS = (
    "about above after again against all any because before being below between both but can did do does doing down "
    "during each few further had has have having here hers herself him himself how if im into itself ive just more "
    "most myself no nor not now off once only other ours ourselves out over own same should so some such than theirs "
    "themselves then there through too under until up very was were what when where which while who whom why will "
    "yours yourself yourselves"
)

# Each rule is an RE2 pattern and its replacement. These remove HTML, expand "n't" and delete apostrophes.
MARKUP_RULES = [
    (r"(?s)<script\b.*?</script>|<style\b.*?</style>|<[a-z/!][^<>]*>", " "),
    ("&(?:#0?39|#x27|#8217|apos|rsquo);|’", "'"),
    (r"&#?\w+;", " "),
    (r"\b(?:ca|wo)n't\b|\bcannot\b|n't\b", " not"),
    ("'", ""),
]
# These keep the letters of every script. The patterns do not match spaces, because each match costs time.
LETTER_RULES = [
    (r"[^\pL\pM ]+|[\x{fe00}-\x{fe0f}\x{20e3}]", " "),  # the listed combining marks belong to emoji
    # These scripts have no spaces between words, so each character is a token.
    (r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]", r" \0 "),
]
# The rules and the stop words for each value of the `cleaning` setting.
CLEANING_PRESETS = {
    "default": (MARKUP_RULES + LETTER_RULES, DEFAULT_STOP_WORDS),
    "paper": ([*MARKUP_RULES, ("[^a-z ]+", " ")], f"{DEFAULT_STOP_WORDS} {ADDITIONAL_PAPER_STOP_WORDS}"),
}


@tf.function(autograph=False)  # Transform traces its preprocessing_fn nine times; as a tf.function this is traced once
def extract_stems(texts: tf.Tensor, cleaning: str) -> tf.RaggedTensor:
    """Return the stems [text_count, (word_count)] of `texts`, without markup, digits, punctuation and stop words."""
    rules, stop_words = CLEANING_PRESETS[cleaning]
    texts = tf.strings.lower(texts, encoding="utf-8")
    for pattern, replacement in rules:
        texts = tf.strings.regex_replace(texts, pattern, replacement)
    words = split_strings(texts)

    # Each distinct word is stemmed once. A stop word becomes an empty stem.
    unique_words, unique_indices = tf.unique(words.values)
    stop_word_pattern = f"^({'|'.join(stop_words.split())})$"
    unique_stems = stem_words(tf.strings.regex_replace(unique_words, stop_word_pattern, ""))
    stems = words.with_values(tf.gather(unique_stems, unique_indices))
    return mask_ragged_values(stems, tf.gather(unique_stems != "", unique_indices))


def split_strings(strings: tf.Tensor, separator: str = "") -> tf.RaggedTensor:
    """Like `tf.strings.split`, but without its assertion ops, which slow down every load of the graph."""
    coordinates, tokens, _ = tf.raw_ops.StringSplitV2(input=strings, sep=separator)
    row_splits = tf.searchsorted(coordinates[:, 0], tf.range(tf.size(strings, tf.int64) + 1), out_type=tf.int64)
    return tf.RaggedTensor.from_row_splits(tokens, row_splits, validate=False)


def mask_ragged_values(ragged: tf.RaggedTensor, mask: tf.Tensor) -> tf.RaggedTensor:
    """Keep the values of `ragged` where the flat `mask` is true, in far fewer ops than `tf.ragged.boolean_mask`."""
    cumulative_counts = tf.pad(tf.cumsum(tf.cast(mask, tf.int64)), [[1, 0]])
    row_splits = tf.gather(cumulative_counts, ragged.row_splits)
    values = tf.gather(ragged.values, tf.where(mask)[:, 0])
    return tf.RaggedTensor.from_row_splits(values, row_splits, validate=False)
