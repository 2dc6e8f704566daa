"""The refresh that the shop API starts after a restock. It reads the config from standard input, as JSON."""

import sys

from facetrec import gpu
from facetrec.components.push.refresh import refresh_models
from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.store.io.lock import lock_root_in_background
from facetrec.store.layout import RootLayout


def main() -> None:
    config = Config.model_validate_json(sys.stdin.read())
    gpu.hide_devices()
    try:
        with lock_root_in_background(RootLayout(config.root)):
            refresh_models(config)
    except InputError as error:
        sys.exit(" ".join(str(error).split()))  # the API reports the last line


if __name__ == "__main__":
    main()
