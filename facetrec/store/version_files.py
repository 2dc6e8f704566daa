"""The paths of the files in a published version, relative to its directory."""

GRAPH_FILE = "saved_model.pb"
CHECKPOINT_PREFIX = "variables/variables"
MANIFEST_FILE = "assets.extra/manifest.json"  # a Manifest; written last, so it marks the version as complete
METADATA_FILE = "assets.extra/about.json"  # a ModelMetadata; absent in format 1
WEIGHTS_FILE = "assets.extra/weights.npz"  # the network's weights and the raw id of each embedding row
RANKER_WEIGHTS_FILE = "assets.extra/ranker.npz"
TRAINING_HISTORY_FILE = "assets.extra/training.json"  # a TrainingHistory
CATALOGUE_FILE = "assets.extra/catalogue.parquet"  # one row for each item index
RATERS_FILE = "assets.extra/raters.parquet"  # the users whose ratings the version stores
USER_VOCABULARY_FILE = "assets/users"  # one base64url-encoded id on each line
