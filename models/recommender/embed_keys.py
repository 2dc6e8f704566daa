"""The output names of the `embed` signature, which are part of the stored format.

Each output holds new items' rows of one array of the model. Its name is that array's checkpoint key with "." in place
of "/", which is how a refresh finds the array to extend.
"""

ITEM_EMBEDDINGS = "outputs"
UNIT_EMBEDDINGS = "directions"
CONTENT_SVD_EMBEDDINGS = "scorers.content.vectors"  # only with a ranker

# MAINT
ATTRIBUTE_IDS = "slots"
IS_REPURCHASABLE = "comes_back"

# MAMF
PREDICTOR_ITEM_VECTORS = "predictor.item_vectors"
PREDICTOR_ATTENTION_WEIGHTS = "predictor.item_weights"
ALS_ITEM_FACTORS = "predictor.factors.items"  # only with the linear models
