"""The environment of a user's fresh shell, for tests that run a documented command in a subprocess."""

import os

# Importing facetrec sets these, and a child process that inherited them would hide a missing default.
_VARIABLES_SET_ON_IMPORT = (
    "TF_USE_LEGACY_KERAS",
    "TF_CPP_MIN_LOG_LEVEL",
    "TF_CPU_ALLOCATOR_USE_BFC",
    "TF_FORCE_GPU_ALLOW_GROWTH",
)


def get_clean_environment(**overrides):
    """Return this process's environment without the variables that facetrec sets, and with `overrides`."""
    inherited = {name: value for name, value in os.environ.items() if name not in _VARIABLES_SET_ON_IMPORT}
    return inherited | overrides
