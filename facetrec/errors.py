"""The error for invalid user input."""

from collections.abc import Iterable


class InputError(ValueError):
    """A file, config value or request that the user gave is invalid. The message names the cause.

    `config_keys` holds the config keys that the message tells the user to set, without their section, such as
    ("missing", "scale"). Code that raises a new error with more context passes them on.
    """

    def __init__(self, message: str, *, config_keys: Iterable[str] = ()) -> None:
        # Pickle and Beam both rebuild an exception from `args`, so `args` must be valid for this constructor.
        # Pickle then restores the attributes.
        super().__init__(message)
        self.config_keys = tuple(config_keys)
