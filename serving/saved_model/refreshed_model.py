"""A version with the current input files applied, for scoring without publishing anything."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from upath import UPath

from facetrec.config.config import Config
from facetrec.schema import columns as c
from facetrec.schema.arrays import Arrays
from facetrec.schema.label_validation import validate_label_names
from facetrec.serving.saved_model.checkpoint_editor import write_refreshed_copy
from facetrec.serving.saved_model.format_v1 import RequestOverrides
from facetrec.store.layout import RootLayout
from facetrec.store.registry.manifest import Manifest
from facetrec.store.registry.metadata import ModelMetadata
from facetrec.store.state.snapshot import CurrentData
from facetrec.store.version_files import RANKER_WEIGHTS_FILE, WEIGHTS_FILE

_LABEL_FILTER_COLUMNS = {"categories": c.CATEGORY, "brands": c.BRAND}


@dataclass
class RefreshedModel:
    """To use it, load the SavedModel in `directory` and pass each request through `adjust_inputs`."""

    directory: str
    behaviors: list[str]  # the names that the model accepts
    catalogue: pa.Table | None  # None if the model's categories and brands are not known
    request_overrides: RequestOverrides | None = None  # for a version in format 1

    @classmethod
    def from_version(cls, version: UPath, current_data: CurrentData, temp_directory: UPath) -> Self:
        """Apply `current_data` to `version`. If its tables are stale, a refreshed copy goes to `temp_directory`."""
        metadata = ModelMetadata.load(version)
        if not metadata.is_refreshable:
            overrides = RequestOverrides.from_version(version, current_data)
            items = current_data.items
            # If the catalogue has no categories, the event log may have supplied them.
            has_categories = items is not None and any(items[c.CATEGORY].to_numpy())
            return cls(str(version), metadata.behaviors, items if has_categories else None, overrides)

        snapshot = current_data.build_snapshot(version)
        is_stale = snapshot.erased_users or snapshot.content_hash != Manifest.load(version).facts
        if not is_stale:
            return cls(str(version), metadata.behaviors, snapshot.catalogue)
        write_refreshed_copy(version, snapshot, temp_directory, excluded_files=(WEIGHTS_FILE, RANKER_WEIGHTS_FILE))
        return cls(str(temp_directory), metadata.behaviors, snapshot.catalogue)

    @classmethod
    def from_live_version(cls, config: Config, model_name: str, shared_inputs: Arrays, temp_directory: UPath) -> Self:
        """Apply the config's files to its live version.

        Raises `InputError` if the filters in `shared_inputs` name a category or brand that no item has.
        """
        version = RootLayout(config.root).require_live_version(model_name)
        current_data = CurrentData.load(config).with_ratings(config, model_name)
        model = cls.from_version(version, current_data, temp_directory)
        for input_name, column in _LABEL_FILTER_COLUMNS.items():
            if input_name in shared_inputs and model.catalogue is not None:
                validate_label_names(shared_inputs[input_name][0], model.catalogue, column)
        return model

    def adjust_inputs(self, inputs: Arrays) -> Arrays:
        """Return a signature's `inputs` with the events of unknown behaviours turned into padding."""
        inputs = dict(inputs)
        if "behaviors" in inputs:
            unknown_behaviors = list(set(inputs["behaviors"].ravel()) - {"", *self.behaviors})
            inputs["items"] = np.where(np.isin(inputs["behaviors"], unknown_behaviors), "", inputs["items"])
        return self.request_overrides.apply(inputs) if self.request_overrides else inputs
