"""Porter's stemmer as regular expressions, so that the served graph can stem words that it has never seen.

The rules are those of M. F. Porter, "An algorithm for suffix stripping", 1980, and the comments give his step numbers.
The rules insert temporary markers: `Y` is a y that acts as a consonant, `|` precedes the longest suffix of a step, and
`>` replaces `|` where the stem satisfies the condition of the step.
"""

import tensorflow as tf

Rule = tuple[str, str]  # an RE2 pattern and its replacement

VOWEL = "[aeiouy]"
CONSONANT = "[^aeiouy]"
MIN_MEASURE_1 = f"{VOWEL}{CONSONANT}.*"  # matches a stem with Porter's measure m >= 1
MIN_MEASURE_2 = MIN_MEASURE_1 + MIN_MEASURE_1
SHORT_STEM = f"^{CONSONANT}+{VOWEL}[^aeiouywxY]"  # a stem of measure 1 that ends with consonant, vowel, consonant


def _build_step_rules(stem_pattern: str, replacements: dict[str, str]) -> list[Rule]:
    """Return the rules that replace a suffix if the stem before it matches `stem_pattern`.

    `replacements` maps suffix patterns to their replacements. Only the longest suffix of a word is tried.
    """
    return [
        (f"({'|'.join(replacements)})$", r"|\1"),
        (rf"({stem_pattern})\|", r"\1>"),
        *((f">({suffixes})$", replacement) for suffixes, replacement in replacements.items()),
        (r"\|", ""),
    ]


RULES: list[Rule] = [
    ("^y", "Y"),
    (f"({VOWEL})y", r"\1Y"),
    # Step 1a: plurals
    ("(ss|i)es$|(^|[^s])s$", r"\1\2"),
    # Step 1b: -ed and -ing. `+` marks a stem that lost such a suffix, and `-` follows a letter to delete.
    ("(eed|ed|ing)$", r"|\1"),
    (rf"({MIN_MEASURE_1})\|eed$", r"\1ee"),
    (rf"({VOWEL}.*)\|(ed|ing)$", r"\1+"),
    (r"(bb|dd|ff|gg|mm|nn|pp|rr|tt)\+", r"\1-"),
    (rf"(at|bl|iz|{SHORT_STEM})\+", r"\1e"),
    (".-|[|+]", ""),
    # Step 1c: a final y
    (f"({VOWEL}.*)[yY]$", r"\1i"),
    # Step 2: double suffixes
    *_build_step_rules(
        MIN_MEASURE_1,
        {
            "tional": "tion",
            "enci": "ence",
            "anci": "ance",
            "abli": "able",
            "entli": "ent",
            "eli": "e",
            "izer|ization": "ize",
            "ational|ation|ator": "ate",
            "alli|alism|aliti": "al",
            "fulness": "ful",
            "ousli|ousness": "ous",
            "iveness|iviti": "ive",
            "biliti": "ble",
        },
    ),
    # Step 3
    *_build_step_rules(MIN_MEASURE_1, {"alize": "al", "icate|iciti|ical": "ic", "ative|ful|ness": ""}),
    # Step 4: remaining suffixes
    ("(al|ance|ence|er|ic|able|ible|ant|ement|ment|ent|ion|ou|ism|ate|iti|ous|ive|ize)$", r"|\1"),
    (r"([^st])\|ion$", r"\1ion"),
    (rf"({MIN_MEASURE_2})\|.*|\|", r"\1"),
    # Step 5: a final e, unless `!` marks it as following a short stem, and a double l
    (f"({SHORT_STEM}e)$", r"\1!"),
    (f"({MIN_MEASURE_1})e$|!", r"\1"),
    (f"({MIN_MEASURE_1}{VOWEL}(?:{CONSONANT}.*)?l)l$", r"\1"),
    ("Y", "y"),
]


def stem_words(words: tf.Tensor) -> tf.Tensor:
    """Return the stem of each lower-case word in `words` [word_count]."""
    for pattern, replacement in RULES:
        words = tf.strings.regex_replace(words, pattern, replacement)
    return words
