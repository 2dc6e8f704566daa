"""How far erasures have been applied to a root."""

from typing import Literal, Self

from pydantic import Field

from facetrec.store.io.atomic import write_atomically
from facetrec.store.io.stored_model import StoredModel
from facetrec.store.layout import RootLayout


class ErasureState(StoredModel):
    """The content of `ROOT/erasure.json`."""

    format: Literal[1] = 1
    users: str = ""  # the `ErasureRecord.revision` that the root was last purged for
    # Model -> its highest version number when versions were last deleted. No number is used twice.
    highest: dict[str, int] = Field(default_factory=dict)

    @classmethod
    def load(cls, layout: RootLayout) -> Self:
        """Read the root's state, or return the initial state if it has none."""
        return cls.read(layout.erasure_state_file) if layout.erasure_state_file.exists() else cls()

    def save(self, layout: RootLayout) -> None:
        with write_atomically(layout.erasure_state_file) as staged_file:
            staged_file.write_text(self.model_dump_json())
