"""The TFX pipeline and its runners. `create_pipeline` is the public entry point."""

from typing import TYPE_CHECKING, Any

from facetrec.legacy_keras import ensure_legacy_keras

if TYPE_CHECKING:
    from facetrec.pipeline.api import RecommenderPipeline, create_pipeline

__all__ = ["RecommenderPipeline", "create_pipeline"]

ensure_legacy_keras()


def __getattr__(name: str) -> Any:
    """Import the public names on first use, so that a run with nothing to do never loads TensorFlow."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from facetrec.pipeline import api

    return getattr(api, name)
