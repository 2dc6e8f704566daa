"""The format to which the shop API converts the user ids of requests and of its logs."""

from facetrec.config.config import Config
from facetrec.errors import InputError
from facetrec.reader.parsing.converter import detect_user_id_format
from facetrec.schema.user_id_format import UserIdFormat


def read_user_id_format(config: Config) -> UserIdFormat:
    """Return the format of the user ids in the served model's input files.

    If the files are unreadable, as on a host that only serves, ids are not converted.
    """
    try:
        return detect_user_id_format(*config.get_source(config.select_model(config.shop.model)))
    except (InputError, OSError):
        return UserIdFormat.TEXT
