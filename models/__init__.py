"""The papers' networks as Keras models. docs/library.md shows how to train them."""

import importlib
from typing import TYPE_CHECKING, Any

from facetrec.legacy_keras import ensure_legacy_keras

if TYPE_CHECKING:
    from facetrec.models.maint.network import Maint
    from facetrec.models.mamf.features import CategoricalFeature, TextFeature
    from facetrec.models.mamf.network import Mamf

ensure_legacy_keras()

__all__ = ["CategoricalFeature", "Maint", "Mamf", "TextFeature"]

# Each name is imported on first use, so that importing one subpackage does not load both networks.
_DEFINING_MODULES = {
    "CategoricalFeature": "facetrec.models.mamf.features",
    "Maint": "facetrec.models.maint.network",
    "Mamf": "facetrec.models.mamf.network",
    "TextFeature": "facetrec.models.mamf.features",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFINING_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
