"""What every runner does before it runs a pipeline's steps."""

import os

from upath import UPath

from facetrec.components.push.refresh import refresh_models
from facetrec.config.config import Config
from facetrec.store.layout import RootLayout
from facetrec.store.state.event_log import rotate_events


def resolve_config(config: Config | str | os.PathLike[str]) -> Config:
    """Return a config with absolute paths, from a YAML file or from a `Config` relative to the working directory."""
    return config.resolve_paths(UPath.cwd()) if isinstance(config, Config) else Config.load(config)


def sync_state(config: Config) -> None:
    """Make the shop API's events available to training, then refresh the live models. Needs the root's lock."""
    rotate_events(RootLayout(config.root))
    refresh_models(config)
