import subprocess
import sys

from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from facetrec.store.registry.model_config import ServedModel, write_model_config


def parse_config(file):
    return text_format.Parse(file.read_text(), ModelServerConfig())


def test_policies_labels_and_special_characters_round_trip(tmp_path):
    file = tmp_path / "models.config"
    base_path = '/a "quoted" \\ 商品/maint'
    models = [
        ServedModel("latest", base_path),
        ServedModel("labelled", "/models/labelled", 4, {"stable": 1, "canary": 2}),
    ]
    write_model_config(file, models)
    latest, labelled = parse_config(file).model_config_list.config
    assert (latest.base_path, latest.model_platform) == (base_path, "tensorflow")
    assert latest.model_version_policy.latest.num_versions == 1
    assert labelled.model_version_policy.latest.num_versions == 4
    assert labelled.version_labels == {"stable": 1, "canary": 2}


def test_unchanged_config_is_not_rewritten(tmp_path):
    file = tmp_path / "models.config"
    write_model_config(file, [])
    inode = file.stat().st_ino
    write_model_config(file, [])
    assert file.stat().st_ino == inode
    assert parse_config(file).HasField("model_config_list")


def test_import_does_not_load_tensorflow():
    program = "import sys, facetrec.store.registry.model_config; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
