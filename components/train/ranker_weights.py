"""The ranker's weights file in a version or candidate. A refit or a warm start reads it."""

import json

import numpy as np
from upath import UPath

from facetrec.config.ranker import RankerSettings
from facetrec.models.ranker.features import FeatureSpec
from facetrec.models.ranker.network import Ranker
from facetrec.store.version_files import RANKER_WEIGHTS_FILE

RANKER_FORMAT = 1


def save_ranker(ranker: Ranker, version_directory: UPath) -> None:
    """Write an .npz file with the arrays of `Ranker.get_stored_weights` by position, and JSON metadata in "about"."""
    metadata = {
        "format": RANKER_FORMAT,
        "basis": {"behaviors": ranker.feature_spec.behaviors, "horizon": ranker.feature_spec.horizon},
        "max_idle": ranker.max_idle_seconds,
        "width": ranker.feature_statistics.shape[1],
    }
    arrays = [weight.numpy() for weight in ranker.get_stored_weights()]
    with (version_directory / RANKER_WEIGHTS_FILE).open("wb") as stream:
        np.savez(stream, *arrays, about=np.array(json.dumps(metadata)))


def load_ranker(settings: RankerSettings, version_directory: UPath) -> Ranker | None:
    """Return the ranker that `save_ranker` wrote, or `None` if the directory has none."""
    weights_file = version_directory / RANKER_WEIGHTS_FILE
    if not weights_file.exists():
        return None
    with weights_file.open("rb") as stream, np.load(stream) as archive:
        metadata = json.loads(str(archive["about"]))
        arrays = [archive[f"arr_{index}"] for index in range(len(archive.files) - 1)]
    ranker = Ranker(settings, FeatureSpec(metadata["basis"]["behaviors"], metadata["basis"]["horizon"]))
    ranker.build(metadata["width"])
    for weight, values in zip(ranker.get_stored_weights(), arrays, strict=True):
        weight.assign(values)
    ranker.max_idle_seconds = metadata["max_idle"]
    return ranker
