"""The inputs of each model's signatures, from which both the export and the clients are built.

Every input and output has the batch as its first dimension. Lists are padded with "" and 0.
A released signature keeps its inputs and outputs, because TF Serving's REST API requires every input.
"""

from typing import Literal, NamedTuple

MAX_K = 1000
DEFAULT_K = 10


class InputSpec(NamedTuple):
    dtype: Literal["string", "int32", "int64", "float32"]
    is_list: bool = False


INPUT_SPECS = {
    "items": InputSpec("string", is_list=True),
    "behaviors": InputSpec("string", is_list=True),
    "timestamps": InputSpec("int64", is_list=True),
    "user": InputSpec("string"),
    "item": InputSpec("string"),
    "review": InputSpec("string"),
    "title": InputSpec("string"),
    "description": InputSpec("string"),
    "category": InputSpec("string"),
    "brand": InputSpec("string"),
    "k": InputSpec("int32"),
    "exclude": InputSpec("string"),  # one of EXCLUDE_MODES; "" selects the config's default
    "blocked": InputSpec("string", is_list=True),
    "allowed": InputSpec("string", is_list=True),  # a list of only padding sets no limit, here and in the next two
    "categories": InputSpec("string", is_list=True),
    "brands": InputSpec("string", is_list=True),
    "min_price": InputSpec("float32"),  # 0 sets no limit, here and in the next three
    "max_price": InputSpec("float32"),
    "max_per_category": InputSpec("int32"),
    "max_per_brand": InputSpec("int32"),
    "now": InputSpec("int64"),  # the Unix time at which the list is shown; 0 means right after the history
    "candidates": InputSpec("string", is_list=True),
    "given": InputSpec("string", is_list=True),  # one item, or the items of a cart
    "examples": InputSpec("string"),  # serialized tf.Examples
}
FILTER_INPUTS = ("exclude", "blocked", "allowed", "categories")
OPTION_INPUTS = ("now", *FILTER_INPUTS, "brands", "min_price", "max_price", "max_per_category", "max_per_brand")
NON_PERSONALIZED_OPTION_INPUTS = tuple(name for name in OPTION_INPUTS if name not in ("now", "exclude"))
ITEM_ATTRIBUTE_INPUTS = ("title", "description", "category", "brand")
EXCLUDE_MODES = ("auto", "none", "bought", "seen")

# The sources that retrieve a personalized list's candidates, and the outputs that give each item's reason.
CANDIDATE_SOURCES = ("network", "history", "neighbours", "trending")
REASON_OUTPUTS = ("sources", "source_items", "source_behaviors", "intervals")

# The inputs that describe the user: a history for MAINT, and an id for MAMF.
USER_INPUTS = {"maint": ("items", "behaviors", "timestamps"), "mamf": ("user",)}


def _build_shared_signatures(user_inputs: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    """Return the inputs of the signatures of every model. All but `embed` output `items` and `scores`, best first."""
    return {
        "recommend": (*user_inputs, "k"),
        "recommend_filtered": (*user_inputs, "k", *FILTER_INPUTS),
        "recommend_at": (*user_inputs, "k", *OPTION_INPUTS),  # also outputs REASON_OUTPUTS
        "retrieve": (*user_inputs, "k", *FILTER_INPUTS),  # the paper's network alone
        "rank": (*user_inputs, "candidates"),
        "rank_at": (*user_inputs, "candidates", "now"),
        "similar": ("item", "k"),
        # The next three also output REASON_OUTPUTS.
        "similar_filtered": ("item", "k", *NON_PERSONALIZED_OPTION_INPUTS),
        "together": ("given", "k", *NON_PERSONALIZED_OPTION_INPUTS),
        "trending": ("k", *NON_PERSONALIZED_OPTION_INPUTS),
        # For a refresh: outputs a new item's row of each array, under the names in `models.recommender.embed_keys`.
        "embed": ITEM_ATTRIBUTE_INPUTS,
    }


# The input names of each signature of each model. The comments give the outputs, without the batch dimension.
SIGNATURES = {
    "maint": {
        **_build_shared_signatures(USER_INPUTS["maint"]),
        # items and behaviors [event_count]; attention [aspect_count, event_count]; gates [aspect_count]; repeat_share
        "explain": USER_INPUTS["maint"],
        "serving_default": ("examples",),  # items, scores
    },
    "mamf": {
        **_build_shared_signatures(USER_INPUTS["mamf"]),
        "rate": ("user", "item", "review"),  # prediction
        "rate_new": ("user", "description", "category", "brand", "review"),  # prediction
        "explain": ("user", "item", "review"),  # attributes and weights [attribute_count]; prediction
        "serving_default": ("examples",),  # prediction
    },
}
