import pickle

import pytest

from facetrec.errors import InputError


@pytest.mark.parametrize("config_keys", [(), ("missing", "scale")])
def test_message_and_config_keys_survive_pickling(config_keys):
    error = pickle.loads(pickle.dumps(InputError("Set `scale`.", config_keys=config_keys)))
    assert type(error) is InputError
    assert str(error) == "Set `scale`."
    assert error.config_keys == config_keys
