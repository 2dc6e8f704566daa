import pytest

from facetrec import InputError
from facetrec.serving.client.errors import parse_server_error

NODE_NAMES = "\n\t [[{{function_node __inference__recommend_1}}{{node Assert/Assert}}]]"


@pytest.mark.parametrize(
    ("server_message", "expected_message"),
    [
        (f"assertion failed: [No item has the category: Tnet]{NODE_NAMES}", "No item has the category: Tnet"),
        (f"assertion failed: [No item has the brand: \\303\\251]{NODE_NAMES}", "No item has the brand: é"),
        (
            f"2 root error(s) found.\n  (0) INVALID_ARGUMENT: assertion failed: [k must be 1 to 1000]{NODE_NAMES}\n",
            "k must be 1 to 1000",
        ),
        (f"assertion failed: [Serving signature x not found]{NODE_NAMES}", "Serving signature x not found"),
        (f"Could not parse example input{NODE_NAMES}", "Could not parse example input"),
        ("No item has the brand: assertion failed: [\\]", "No item has the brand: assertion failed: [\\]"),
    ],
)
def test_server_error_has_only_the_cause(server_message, expected_message):
    error = parse_server_error(server_message)
    assert type(error) is InputError
    assert str(error) == expected_message
