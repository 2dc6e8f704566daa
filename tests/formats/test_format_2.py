"""A root that release 816ac7a wrote.

format-2.tar.xz holds a generated shop of 600 users with two trainings of each model, MAINT's with an IVF index. It
also holds ML Metadata without the artifacts, the shop API's logs and SQLite store, and that release's
`facetrec score --k 3 --at 2024-03-01` for each model. The root's absolute path was replaced with /srv/webshop.

The shop API received an event of the user `api-user` and of the session `anonymous`, a login of `session-of-erased` as
u0002 and a purchase by u0002, and a PATCH that made item 0007 unavailable. A refresh followed.
"""

import json
import re
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from pandas.testing import assert_frame_equal

import facetrec
from facetrec.components.train.job import TrainingJob, compute_settings_hash
from facetrec.components.train.network_weights import transfer_weights
from facetrec.components.train.ranker_weights import load_ranker, save_ranker
from facetrec.models.mamf.network import Mamf
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.serving.saved_model.checkpoint import Checkpoint
from facetrec.store.layout import RootLayout
from facetrec.store.registry.manifest import Manifest
from facetrec.store.registry.metadata import read_weights_metadata
from facetrec.store.registry.weights import read_settings_hash, read_weights, write_weights
from facetrec.store.version_files import RANKER_WEIGHTS_FILE
from tests.support.commands import invoke_command, read_csv
from tests.support.erasure import find_files_containing, find_files_containing_bytes, read_user_vectors
from tests.support.servers import find_free_port
from tests.support.shop_site import run_shop_command

MODEL_NAMES = ["maint", "mamf"]


@pytest.fixture
def config_file(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-2.tar.xz")) as archive:
        archive.extractall(tmp_path)
    return tmp_path / "facetrec.yaml"


@pytest.fixture
def layout(config_file):
    return RootLayout(str(config_file.with_name("runs")))


def add_erasure_list(config_file, *users):
    config_file.with_name("erase.csv").write_text("\n".join(["user", *users, ""]))
    config_file.write_text(config_file.read_text() + "erase: erase.csv\n")


def rename_checkpoint_key(version, old_key, new_key):
    prefix = f"{version}/variables/variables"
    reader = tf.train.load_checkpoint(prefix)
    dtypes = reader.get_variable_to_dtype_map()
    tensors = [tf.constant(reader.get_tensor(name), dtype) for name, dtype in dtypes.items()]
    names = [name.replace(old_key, new_key) for name in dtypes]
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), tensors=tensors)


def list_stored_names(version):
    """Return the names of a version's files, checkpoint keys, weights, and JSON and Parquet fields."""
    version = Path(version)
    # The length of a list of variables depends on the settings, and only large catalogues have `clusters/`.
    checkpoint_keys = {re.sub(r"/\d+$", "/N", key) for key in Checkpoint.load(str(version)).keys}
    with np.load(version / RANKER_WEIGHTS_FILE) as ranker_weights:
        ranker_metadata = json.loads(str(ranker_weights["about"]))
    names = {
        "files": {str(file.relative_to(version)) for file in version.rglob("*") if file.is_file()},
        "checkpoint": {key for key in checkpoint_keys if not key.startswith("clusters/")},
        "weights": set(read_weights(version)),
        "weights metadata": set(read_weights_metadata(version)),
        "ranker metadata": {*ranker_metadata, *ranker_metadata["basis"]},
    }
    for file in version.glob("assets.extra/*.json"):
        names[file.name] = set(json.loads(file.read_bytes()))
    for file in version.glob("assets.extra/*.parquet"):
        names[file.name] = set(pq.read_schema(file).names)
    return names


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_new_versions_store_the_same_names(shop, layout, model_name):
    new_version = shop.layout.get_live_version(model_name)
    assert list_stored_names(new_version) == list_stored_names(layout.get_live_version(model_name))


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_scores_are_unchanged(config_file, model_name):
    output_file = config_file.with_name("output.csv")
    invoke_command("score", config_file, "--model", model_name, "--k", 3, "--at", "2024-03-01", "--output", output_file)
    assert_frame_equal(read_csv(output_file), read_csv(config_file.with_name(f"{model_name}-lists.csv")), rtol=1e-4)


def test_refresh_adds_new_items_and_removes_sold_out_items(config_file):
    assert invoke_command("refresh", config_file).count("nothing has changed") == 2
    items = read_csv(config_file.with_name("items.csv")).set_index("item")
    items.loc["new"] = items.loc["0008"]
    items.loc["new", "group"] = ""
    items.loc["0008", "available"] = False
    items.to_csv(config_file.with_name("items.csv"))

    assert invoke_command("refresh", config_file).count("published") == 2
    for model_name, user_or_history in {"maint": [], "mamf": "u0001"}.items():
        with facetrec.Recommender(config_file, model_name) as model:
            recommendations = model.recommend(user_or_history, allowed=["0007", "0008", "new"])
        assert [item for item, _ in recommendations] == ["new"]


def test_erasure_reaches_every_version_and_the_shop_files(config_file, layout):
    erased_ids = ["u0002", "session-of-erased"]
    vectors = [vector for version in layout.list_versions("mamf") for vector in read_user_vectors(version, "u0002")]
    assert len(vectors) == 4 * 4
    original_files = find_files_containing(layout.root, erased_ids)
    assert {"users", "weights.npz", "raters.parquet", "histories-1.sqlite", "open.jsonl"} <= original_files

    add_erasure_list(config_file, "u0002", "v0002")  # v0002 is a later copy of u0002, with some equal vectors
    invoke_command("refresh", config_file)
    assert find_files_containing(layout.root, erased_ids) == set()
    assert find_files_containing_bytes(layout.get_serving_directory("mamf"), vectors) == set()
    assert "open.jsonl" in find_files_containing(layout.root, ["api-user"])
    assert len(layout.list_versions("mamf")) == 2

    config_file.with_name("erase.csv").write_text("")
    assert invoke_command("refresh", config_file).count("nothing has changed") == 2
    assert find_files_containing(layout.root, erased_ids) == set()
    with facetrec.Recommender(config_file, "mamf") as model:
        assert model.rate("u0002", "0001") == model.rate("nobody", "0001") != model.rate("u0001", "0001")


@pytest.mark.parametrize(
    ("old_key", "new_key"),
    [
        ("user_vectors", "user_embeddings"),
        ("predictor/ngrams/users", "predictor/ngrams/user_biases"),
        ("predictor/factors", "predictor/als"),
        ("catalogue/lift", "catalogue/log_boosts"),
    ],
)
def test_erasure_fails_if_a_checkpoint_key_is_renamed(config_file, layout, old_key, new_key):
    live_version = layout.get_live_version("mamf")
    rename_checkpoint_key(live_version, old_key, new_key)
    add_erasure_list(config_file, "u0002")
    with pytest.raises(facetrec.InputError, match=f"does not match the stored format.*unknown keys .*{new_key}"):
        invoke_command("refresh", config_file)
    assert layout.get_live_version("mamf") == live_version


def test_shop_api_serves_stored_histories_and_stock_after_rollback(config_file, layout):
    invoke_command("rollback", config_file, "--model", "maint")
    assert Manifest.load(layout.get_live_version("maint")).restores == 1
    config_file.write_text(re.sub(r"^reviews:.*\n", "", config_file.read_text(), flags=re.MULTILINE))
    with run_shop_command(config_file, f"--rest-port={find_free_port()}", "--grpc-port=0") as (api, _):
        assert [event["item"] for event in api.get("/users/api-user/history")] == ["0019"]
        assert [event["item"] for event in api.get("/sessions/anonymous/history")] == ["0021"]
        assert api.get_session_history("session-of-erased") == api.get_history("u0002") != []
        response = api.get("/users/api-user/recommendations?allowed=0019&allowed=0007")
    assert response["version"] == 5
    assert not response["fallback"]
    assert [(entry["item"], entry["reason"]) for entry in response["items"]] == [("0019", "you put this in the cart")]
    assert "recommendations" in invoke_command("impact", config_file)


def test_mamf_rolls_back(config_file, layout):
    first_training = layout.get_serving_directory("mamf") / "4"
    invoke_command("rollback", config_file, "--model", "mamf")
    with facetrec.Recommender(first_training) as expected, facetrec.Recommender(config_file, "mamf") as actual:
        assert actual.rate("u0001", "0001") == expected.rate("u0001", "0001")


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_settings_hash_and_ranker_weights_are_unchanged(config_file, layout, tmp_path, model_name):
    config = facetrec.Config.load(config_file)
    version = layout.get_live_version(model_name)
    job = TrainingJob(config=config, model=model_name, examples="", transform="")
    assert compute_settings_hash(job) == read_settings_hash(version)

    copy_directory = tmp_path / "copy"
    (copy_directory / RANKER_WEIGHTS_FILE).parent.mkdir(parents=True)
    save_ranker(load_ranker(getattr(config, model_name).ranker, version), copy_directory)
    with np.load(version / RANKER_WEIGHTS_FILE) as expected, np.load(copy_directory / RANKER_WEIGHTS_FILE) as actual:
        np.testing.assert_equal(dict(actual), dict(expected))


def test_every_mamf_weight_is_transferred_and_a_missing_weight_is_an_error(config_file, layout):
    version = layout.get_live_version("mamf")
    metadata = read_weights_metadata(version)
    stored_arrays = read_weights(version)
    table_ids = {name: np.array(metadata["ids"][index]) for name, index in metadata["tables"].items()}
    table_sizes = {name.split("/")[0]: len(ids) for name, ids in table_ids.items()}
    network = Mamf.from_settings(facetrec.Config.load(config_file).mamf, table_sizes)
    learner = SimpleNamespace(network=network, table_ids=table_ids)

    transfer_weights(version, learner)
    np.testing.assert_equal({weight.name: weight.numpy() for weight in network.weights}, stored_arrays)

    stored_arrays["head/renamed:0"] = stored_arrays.pop("head/dense0/kernel:0")
    write_weights(version, stored_arrays, metadata)
    with pytest.raises(facetrec.InputError, match=r"lacks the weights \['head/dense0/kernel:0'\]"):
        transfer_weights(version, learner)


def test_maint_starts_warm(config_file, layout):
    live_version = layout.get_live_version("maint")
    expected_keys = Checkpoint.load(str(live_version)).keys

    # A third set of users after the log's end, so that the held-out rows are later than the live model.
    events_file = config_file.with_name("events.csv")
    events = read_csv(events_file)
    # The last days are omitted, because the ranker starts cold if the log's span grows by half.
    end_time = events["timestamp"].max() - 4 * SECONDS_PER_DAY
    later_events = events[events["user"].str.startswith("v") & (events["timestamp"] < end_time)].copy()
    later_events["user"] = "new " + later_events["user"]
    later_events["timestamp"] += 21 * SECONDS_PER_DAY
    pd.concat([events, later_events]).to_csv(events_file, index=False)
    config = facetrec.Config.load(config_file).model_copy(update={"reviews": None})

    result = facetrec.run(config, progress=False)["maint"]
    assert result.status == "pushed"
    assert result.training.warm
    assert result.training.ranker.warm
    assert result.evaluation.live_version == int(live_version.name)
    assert Checkpoint.load(str(layout.get_live_version("maint"))).keys == expected_keys
