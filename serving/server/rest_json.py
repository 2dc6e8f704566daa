"""The JSON bodies of TF Serving's REST Predict API.

In the row format, a request has a list of `instances` and the response a list of `predictions`. In the columnar
format, a request has `inputs` and the response `outputs`, which each map a name to the values of all instances.
"""

import base64
from itertools import chain
from typing import Any

import numpy as np
import orjson

from facetrec.errors import InputError
from facetrec.schema.arrays import Arrays
from facetrec.schema.padding import decode_strings
from facetrec.schema.signatures import INPUT_SPECS
from facetrec.serving.server.limits import MAX_INSTANCES, MAX_REQUEST_VALUES
from facetrec.serving.server.service import PredictCall

# Each instance, and each list within it, is a JSON value too.
_MAX_JSON_VALUES = MAX_REQUEST_VALUES + 2 * MAX_INSTANCES * len(INPUT_SPECS)
_MAX_FLOAT32 = 3e38


def parse_request(body: bytes) -> dict[str, Any]:
    """Return the request object. It has either `instances` or `inputs`, and a string `signature_name`."""
    if _has_too_many_values(body):
        raise InputError(f"A request can have at most {MAX_REQUEST_VALUES} values")
    try:
        request = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise InputError(f"JSON Parse error: {error}") from error
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise InputError("The request must be an object with either an 'instances' or an 'inputs' key")
    if not isinstance(request.setdefault("signature_name", ""), str):
        raise InputError("'signature_name' key must be a string value.")
    return request


def decode_inputs(request: dict[str, Any], predict_call: PredictCall) -> Arrays:
    """Validate the request's inputs against the signature of `predict_call`, and convert them to arrays."""
    if "inputs" in request:
        columns = _parse_named_inputs(request["inputs"], predict_call)
    else:
        instances = request["instances"]
        if not isinstance(instances, list) or not 1 <= len(instances) <= MAX_INSTANCES:
            received = len(instances) if isinstance(instances, list) else type(instances).__name__
            raise InputError(f"'instances' must be a list of 1 to {MAX_INSTANCES} instances; received {received}")
        rows = [_parse_named_inputs(instance, predict_call) for instance in instances]
        columns = {name: [row[name] for row in rows] for name in predict_call.input_names}
    shapes = {name: _infer_shape(name, values) for name, values in columns.items()}
    predict_call.validate_input_shapes(shapes)
    return {name: _convert_to_flat_array(name, columns[name]).reshape(shape) for name, shape in shapes.items()}


def encode_outputs(outputs: Arrays, is_columnar: bool) -> dict[str, Any]:
    """Return the response object, for orjson with `OPT_SERIALIZE_NUMPY`."""
    # Numbers stay NumPy arrays, so that orjson writes a float32 with only the digits that it has.
    columns = {
        name: decode_strings(values).tolist() if values.dtype == object else values for name, values in outputs.items()
    }
    if len(columns) == 1:  # TF Serving omits the name of a signature's only output
        [values] = columns.values()
        return {"outputs" if is_columnar else "predictions": values}
    if is_columnar:
        return {"outputs": columns}
    return {"predictions": [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]}


def _has_too_many_values(body: bytes) -> bool:
    """Return whether the JSON text `body` has more values than any valid request.

    It counts without parsing, because parsed values can take 50 times the memory of their text.
    """
    if len(body) <= _MAX_JSON_VALUES:
        return False
    characters = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)  # no escaped quote remains
    is_in_string = np.logical_xor.accumulate(characters == ord('"'))
    structure = characters[~is_in_string].tobytes()
    container_count = structure.count(b"[") + structure.count(b"{")
    return max(structure.count(b","), container_count) > _MAX_JSON_VALUES


def _parse_named_inputs(value: Any, predict_call: PredictCall) -> dict[str, Any]:
    """Return `value` as a mapping from input names. A signature's only input may be given without its name."""
    is_unnamed = not isinstance(value, dict) or value.keys() == {"b64"}
    named_inputs = {min(predict_call.input_names): value} if is_unnamed else value
    predict_call.validate_input_names(named_inputs)
    return named_inputs


def _infer_shape(name: str, values: Any) -> tuple[int, ...]:
    """Return the first two dimensions of the nested lists `values`, or fewer if they have fewer."""
    if not isinstance(values, list):
        return ()
    lengths = {len(value) if isinstance(value, list) else None for value in values}
    if len(lengths) > 1:
        raise InputError(f'Every instance\'s {name} must have the same shape; pad lists with "" or 0')
    length = next(iter(lengths), None)
    return (len(values),) if length is None else (len(values), length)


def _convert_to_flat_array(name: str, values: list) -> np.ndarray:
    """Return the elements of the input `name` as a flat array of its dtype. Types are strict, as in TF Serving."""
    dtype = INPUT_SPECS[name].dtype
    elements = list(chain.from_iterable(values)) if INPUT_SPECS[name].is_list else values
    element_types = set(map(type, elements))
    if dtype == "string" and element_types <= {str, dict}:
        convert_to_bytes = _convert_to_bytes if dict in element_types else str.encode
        return np.array(list(map(convert_to_bytes, elements)), object)
    if dtype == "float32" and element_types <= {int, float}:
        return np.array(elements, np.float64).clip(-_MAX_FLOAT32, _MAX_FLOAT32).astype(dtype)
    if dtype != "string" and element_types <= {int}:
        bounds = np.iinfo(dtype)
        if bounds.min <= min(elements, default=0) and max(elements, default=0) <= bounds.max:
            return np.array(elements, dtype)
    raise InputError(f"A value of {name} is not of expected type: {dtype}")


def _convert_to_bytes(element: str | dict) -> bytes:
    if isinstance(element, str):
        return element.encode()
    if element.keys() != {"b64"} or not isinstance(element["b64"], str):
        raise InputError('An object in a string input must have the form {"b64": "..."}')
    return base64.b64decode(element["b64"], validate=True)
