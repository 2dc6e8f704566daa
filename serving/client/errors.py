"""The errors of a rejected request."""

import re
from typing import Self

from facetrec.errors import InputError
from facetrec.schema.assertions import extract_assertion_message

# TF Serving's protocol has no error code for an unknown signature: over REST it is status 400, like any other invalid
# request. This wording, which TF Serving uses over both REST and gRPC, is the only way to recognise it.
_SIGNATURE_NOT_FOUND_PATTERN = re.compile("Serving signature .* not found")
# TF Serving appends the names of the graph's nodes to the error of an op, on further lines.
_NODE_NAMES_PATTERN = re.compile(r"\n\s*\[\[.*", re.DOTALL)


class SignatureNotFoundError(InputError):
    """The model has no signature with the requested name."""

    @classmethod
    def from_signature(cls, signature: str) -> Self:
        """Create the error in TF Serving's wording."""
        return cls(f'Serving signature name: "{signature}" not found in signature def')


class VersionNotFoundError(InputError):
    """The server has not loaded the requested model or version: HTTP status 404."""


def parse_server_error(message: str) -> InputError:
    """Return the exception for a request that a model server rejected with `message`, without the graph's details."""
    assertion_message = extract_assertion_message(message)
    if assertion_message:
        return InputError(assertion_message)
    if _SIGNATURE_NOT_FOUND_PATTERN.search(message):
        return SignatureNotFoundError(message)
    return InputError(_NODE_NAMES_PATTERN.sub("", message))
