"""The version numbers that the shop's variants request. TF Serving loads them although they have no label."""

from typing import Literal, Self

from pydantic import Field
from upath import UPath

from facetrec.config.config import Config
from facetrec.store.io.atomic import write_atomically
from facetrec.store.io.stored_model import StoredModel
from facetrec.store.layout import RootLayout


class PinnedVersions(StoredModel):
    """The content of `ROOT/serving/pinned.json`. It is stored because a mirror has no config."""

    format: Literal[1] = 1
    numbers: dict[str, list[int]] = Field(default_factory=dict)  # by model name

    @classmethod
    def from_config(cls, config: Config) -> Self:
        numbers = sorted({variant.version for variant in config.shop.variants.values() if variant.version})
        return cls(numbers={config.select_model(config.shop.model): numbers} if numbers else {})

    @classmethod
    def load(cls, layout: RootLayout) -> Self:
        """Read the root's pinned versions. Without the file, there are none."""
        file = _get_file(layout)
        return cls.read(file) if file.exists() else cls()

    def save(self, layout: RootLayout) -> None:
        """Write the root's file, unless it already has these numbers."""
        if self.numbers != self.load(layout).numbers:
            with write_atomically(_get_file(layout)) as staged_file:
                staged_file.write_text(self.model_dump_json())


def _get_file(layout: RootLayout) -> UPath:
    return layout.model_config_file.with_name("pinned.json")
