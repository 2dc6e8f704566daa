"""The REST transport of `Client`. It imports neither TensorFlow nor pandas."""

import base64
from http import HTTPStatus
from urllib.parse import quote

import numpy as np
import orjson
import urllib3

from facetrec.schema.arrays import Arrays
from facetrec.serving.client.errors import VersionNotFoundError, parse_server_error
from facetrec.serving.client.request import PREDICTION

_MAX_POOLED_CONNECTIONS = 32
_INPUT_ERROR_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)


class RestTransport:
    """Calls TF Serving's REST Predict API in the columnar format, over persistent connections."""

    def __init__(
        self, url: str, model_name: str, version: int | None, label: str | None, timeout_seconds: float
    ) -> None:
        if label:
            version_path = f"/labels/{quote(label, safe='')}"
        elif version is not None:
            version_path = f"/versions/{version:d}"
        else:
            version_path = ""
        base_path = (urllib3.util.parse_url(url).path or "").rstrip("/")
        self._url = url
        self._timeout_seconds = timeout_seconds
        self._predict_path = f"{base_path}/v1/models/{model_name}{version_path}:predict"
        self._connection_pool = urllib3.connection_from_url(
            url,
            maxsize=_MAX_POOLED_CONNECTIONS,
            timeout=urllib3.Timeout(total=timeout_seconds),
            retries=False,
            headers={"Content-Type": "application/json"},
        )

    def call(self, signature: str, inputs: Arrays) -> Arrays:
        request = {"signature_name": signature, "inputs": {name: values.tolist() for name, values in inputs.items()}}
        body = orjson.dumps(request, default=_encode_bytes)
        try:
            response = self._connection_pool.urlopen("POST", self._predict_path, body, release_conn=False)
        except urllib3.exceptions.ReadTimeoutError as error:
            raise TimeoutError(f"{self._url} did not respond within {self._timeout_seconds} seconds.") from error
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(f"Can't reach {self._url}: {error}") from error
        is_not_found = response.status == HTTPStatus.NOT_FOUND
        if is_not_found and response.connection:
            # Behind a load balancer, a new connection may reach a replica that has loaded the version.
            response.connection.close()
        response.release_conn()
        if is_not_found:
            raise VersionNotFoundError(self._read_error_message(response))
        if response.status in _INPUT_ERROR_STATUSES:
            raise parse_server_error(self._read_error_message(response))
        if response.status != HTTPStatus.OK:
            raise ConnectionError(self._read_error_message(response))

        outputs = orjson.loads(response.data)["outputs"]
        if not isinstance(outputs, dict):  # TF Serving omits the name of a signature's only output
            outputs = {PREDICTION: outputs}
        return {name: _parse_output(values) for name, values in outputs.items()}

    def close(self) -> None:
        self._connection_pool.close()

    def _read_error_message(self, response: urllib3.BaseHTTPResponse) -> str:
        try:
            return str(orjson.loads(response.data)["error"])
        except (ValueError, LookupError, TypeError):  # a proxy's error page is not TF Serving's JSON
            return f"{self._url} responded with {response.status} {response.reason}."


def _encode_bytes(value: bytes) -> dict[str, str]:
    """Return TF Serving's JSON form of a binary string."""
    return {"b64": base64.b64encode(value).decode()}


def _parse_output(values: list) -> np.ndarray:
    """Convert nested JSON lists to an object array of strings, or to a float32 array."""
    array = np.array(values, object)
    has_strings = array.size > 0 and isinstance(array.flat[0], str)
    return array if has_strings else array.astype(np.float32)
