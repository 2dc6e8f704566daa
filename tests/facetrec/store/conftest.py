import pytest

from facetrec.store.layout import RootLayout
from tests.support.memory_bucket import make_bucket_config


@pytest.fixture
def bucket_config(tmp_path, monkeypatch):
    """A config whose root is in an in-memory bucket. The local state goes under the working directory."""
    monkeypatch.chdir(tmp_path)
    return make_bucket_config(tmp_path.name)


@pytest.fixture
def bucket_layout(bucket_config):
    return RootLayout(bucket_config.root)
