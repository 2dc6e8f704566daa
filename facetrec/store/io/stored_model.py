"""The base class of the JSON documents under a root, and the errors for a stored field that is missing."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ValidationError
from upath import UPath

from facetrec.errors import InputError


def make_missing_field_error(location: object, field_name: str) -> InputError:
    """Return the error for a stored file, or a line of one, that lacks `field_name`."""
    return InputError(f"{location} lacks the required field `{field_name}`.")


class StoredModel(BaseModel):
    """A JSON document whose field names are part of the stored format. A test lists every one of them.

    Defaults are for code that creates a document. In a stored file, every field is required unless it is in
    `OPTIONAL_FIELDS`, so that a renamed or lost field can't silently take its default.
    """

    OPTIONAL_FIELDS: ClassVar[tuple[str, ...]] = ()  # stored names that earlier releases did not write

    @classmethod
    def read(cls, file: Path | UPath) -> Self:
        """Read `file`. Raises InputError, with the file and the field, if a field is missing or invalid."""
        return cls.parse_stored_json(file.read_bytes(), file)

    @classmethod
    def parse_stored_json(cls, content: str | bytes, location: object) -> Self:
        """Parse and validate `content` as `read` does. Errors name `location` as its source."""
        try:
            document = cls.model_validate_json(content)
        except ValidationError as error:
            raise _convert_validation_error(error, location) from error
        for field_name in _find_missing_fields(document, ()):
            raise make_missing_field_error(location, field_name)
        return document

    def get_optional_fields(self) -> tuple[str, ...]:
        """Return the stored names that this document may omit."""
        return self.OPTIONAL_FIELDS


def _convert_validation_error(error: ValidationError, location: object) -> InputError:
    details = error.errors()[0]
    field_name = ".".join(map(str, details["loc"]))
    if details["type"] == "missing":
        return make_missing_field_error(location, field_name)
    if field_name:
        return InputError(f"{location} has an invalid field `{field_name}`: {details['msg']}.")
    return InputError(f"{location} is not a valid JSON object: {details['msg']}.")


def _find_missing_fields(value: object, path: tuple[object, ...]) -> Iterator[str]:
    """Yield the dotted name of each required field, in `value` or nested in it, that took its default."""
    if isinstance(value, StoredModel):
        for name, field_info in type(value).model_fields.items():
            stored_name = field_info.alias or name
            if name in value.model_fields_set:
                yield from _find_missing_fields(getattr(value, name), (*path, stored_name))
            elif stored_name not in value.get_optional_fields():
                yield ".".join(map(str, (*path, stored_name)))
    elif isinstance(value, list | dict):
        for key, element in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _find_missing_fields(element, (*path, key))
