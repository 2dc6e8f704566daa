"""Items that are available again although a served version masks them.

No request can unmask an item, so the API starts a refresh, which publishes a version without the mask. Until that is
served, the API adds those items to the lists that have room for them.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import IO, NamedTuple

import pyarrow.compute as pc

from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.schema import columns as c
from facetrec.serving.shop.recommend.inventory import Inventory, ItemIndex
from facetrec.store.layout import RootLayout
from facetrec.store.registry.metadata import read_version_catalogue

REFRESH_RETRY_INTERVAL_SECONDS = 30  # after a refresh that failed, or that left an item masked
# A module of a higher layer, which runs in its own process because it loads TensorFlow.
_REFRESH_COMMAND = [sys.executable, "-m", "facetrec.components.push.background_refresh"]


class _VersionMask(NamedTuple):
    masked_items: set[str]
    item_index: ItemIndex
    restocked_items: set[str]  # the masked items that are available in `item_index`


class Restocks:
    """Tracks the restocked items of the served versions, and refreshes the root while there are any."""

    def __init__(self, config: Config, inventory: Inventory, config_file: Path | None = None) -> None:
        """`config_file` is the source of `config`. It is read again for a refresh, which must not undo an edit."""
        self._config = config
        self._config_file = config_file
        self._is_catalogue_outdated = False  # whether the file now describes another catalogue than the API's
        self._inventory = inventory
        self._serving_directory = RootLayout(config.root).get_serving_directory(config.select_model(config.shop.model))
        self._masks: dict[int, _VersionMask] = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._error_file: IO[bytes] | None = None  # the standard error of `_process`
        self._error_message = ""
        self._refreshed_state: set[tuple[int, str]] = set()  # (version, item), when the last refresh started
        self._retry_time = 0.0

    def list_items(self, version_number: int | None) -> list[str]:
        """Return the available items that the version masks, sorted by id."""
        return [] if self._is_catalogue_outdated else self._find_items(version_number)

    def update_masks(self, version_numbers: Collection[int]) -> None:
        """Track the versions `version_numbers`, and compare them with the current catalogue."""
        self._masks = {number: self._build_mask(number) for number in version_numbers}

    def refresh_root(self) -> None:
        """Start a refresh if a tracked version masks a restocked item. Raises InputError if the last one failed."""
        if self._process:
            if self._process.poll() is None:
                return
            self._collect_result(self._process)
        state = {(number, item) for number in self._masks for item in self._find_items(number)}
        config = self._reload_config() if state else self._config
        has_new_restock = not state <= self._refreshed_state
        # A refresh removes superseded versions, which may include one that a variant selects by its number.
        has_pinned_version = any(variant.version for variant in self._config.shop.variants.values())
        if not state or has_pinned_version:
            self._error_message = ""
            self._refreshed_state = set()
        elif time.time() >= self._retry_time or (has_new_restock and not self._error_message):
            self._refreshed_state = state
            self._start_refresh(config)
        if self._error_message:
            raise InputError(f"The refresh for restocked items failed: {self._error_message}")

    def _find_items(self, version_number: int | None) -> list[str]:
        mask = self._masks.get(version_number) if version_number else None
        if mask is None:
            return []
        candidates = mask.restocked_items | (self._inventory.overrides.keys() & mask.masked_items)
        return sorted(filter(self._inventory.is_available, candidates))

    def _reload_config(self) -> Config:
        """Return the current config. Raises InputError if its `root` or `items` differs from the API's."""
        config = Config.load(self._config_file) if self._config_file else self._config
        self._is_catalogue_outdated = (config.root, config.items) != (self._config.root, self._config.items)
        if self._is_catalogue_outdated:
            raise InputError(f"`root` or `items` has changed in {self._config_file}; restart the shop API.")
        return config

    def _build_mask(self, version_number: int) -> _VersionMask:
        item_index = self._inventory.item_index
        mask = self._masks.get(version_number)
        if mask and mask.item_index is item_index:
            return mask
        masked_items = mask.masked_items if mask else self._read_masked_items(version_number)
        restocked_items = (item_index.row_indices.keys() & masked_items) - item_index.unavailable_items
        return _VersionMask(masked_items, item_index, restocked_items)

    def _read_masked_items(self, version_number: int) -> set[str]:
        try:
            catalogue = read_version_catalogue(self._serving_directory / str(version_number))
        except FileNotFoundError:  # a version in format 1, or one that is not under this root
            return set()
        return set(catalogue[c.ITEM].filter(pc.invert(catalogue[c.AVAILABLE])).to_pylist())

    def _start_refresh(self, config: Config) -> None:
        self._error_file = tempfile.TemporaryFile()  # noqa: SIM115
        with tempfile.TemporaryFile() as input_file:
            input_file.write(config.model_dump_json().encode())
            input_file.seek(0)
            self._process = subprocess.Popen(_REFRESH_COMMAND, stdin=input_file, stderr=self._error_file)

    def _collect_result(self, process: subprocess.Popen[bytes]) -> None:
        assert self._error_file is not None
        with self._error_file as error_file:
            error_file.seek(0)
            error_lines = error_file.read().decode(errors="replace").splitlines()
        self._process = None
        self._error_message = ""
        self._retry_time = time.time() + REFRESH_RETRY_INTERVAL_SECONDS
        if process.returncode:
            self._error_message = error_lines[-1] if error_lines else f"exit code {process.returncode}."
