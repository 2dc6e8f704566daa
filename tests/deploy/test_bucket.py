"""The life cycle of a generated shop whose root and inputs are on a real S3 server. The tests depend on their order."""

import io
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pandas as pd
import pytest
import yaml
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from facetrec import Client, InputError, Recommender, cli, demo
from facetrec.config.sources import Source
from facetrec.reader.files import paths
from facetrec.schema.units import SECONDS_PER_DAY
from facetrec.serving.saved_model.validation import validate_saved_model
from facetrec.store.io import jsonl, lock
from facetrec.store.layout import RootLayout
from facetrec.store.version_files import MANIFEST_FILE
from tests.deploy.s3 import run_s3_server
from tests.deploy.systems import REPOSITORY_DIRECTORY, run_daemon
from tests.support.environment import get_clean_environment
from tests.support.forkserver import FORKSERVER_CONTEXT
from tests.support.servers import find_free_port, run_model_server, wait_until

pytestmark = pytest.mark.deploy

ROOT = "s3://shop/runs"
CONFIG_TEXT = f"""\
root: {ROOT}
events: {{path: s3://shop/in/events, target: buy}}
reviews: {{path: s3://shop/in/reviews.csv}}
items: {{path: s3://shop/in/items.csv}}
erase: s3://shop/in/erased.csv
maint: {{preset: paper, epochs: 2, width: 16}}
mamf: {{epochs: 1, ranker: {{epochs: 1, moments: 500}}}}
keep: 2
"""
HISTORY = [("0008", "view", demo.START_TIMESTAMP), ("0020", "cart", demo.START_TIMESTAMP + 60)]
S3_WRITE_METHODS = ("put_object", "copy_object", "delete_object", "delete_objects", "complete_multipart_upload")
OUTPUT_FILE = "output.txt"  # in a machine's directory; holds what its latest command printed


class Deployment:
    """A shop in the bucket, inspected only through botocore. Each simulated machine has its own working directory."""

    def __init__(self, bucket, directory):
        self.bucket = bucket
        self.directory = directory
        self.config_file = directory / "facetrec.yaml"
        self.config_file.write_text(CONFIG_TEXT)
        self.tables = demo.generate_tables(user_count=300, item_count=48, day_count=10, seed=0)
        events = self.tables["events"]
        is_last_day = events["timestamp"] >= demo.START_TIMESTAMP + 9 * SECONDS_PER_DAY
        self.last_day_events = events[is_last_day]
        self.upload_table("events/first", events[~is_last_day])
        bucket.write_object("in/events/", b"")  # the directory marker that a web console creates
        for name in ("reviews", "items"):
            self.upload_table(name, self.tables[name])
        self.upload_table("erased", pd.DataFrame({"user": []}))
        self.first_run_output = self.run_command("run", self.config_file)

    def upload_table(self, name, table):
        self.bucket.write_object(f"in/{name}.csv", table.to_csv(index=False).encode())

    def set_unavailable_item(self, item_id):
        """Upload a catalogue in which only `item_id` is unavailable."""
        items = self.tables["items"]
        self.upload_table("items", items.assign(available=items["item"] != item_id))

    def list_version_files(self, model_name="maint"):
        """Return the relative file paths of each version number, including incomplete versions."""
        prefix = f"runs/serving/{model_name}/"
        files_by_version = {}
        for key in self.bucket.list_keys(prefix):
            version, relative_path = key.removeprefix(prefix).split("/", 1)
            files_by_version.setdefault(int(version), set()).add(relative_path)
        return files_by_version

    def get_live_version(self, model_name="maint"):
        return max(version for version, files in self.list_version_files(model_name).items() if MANIFEST_FILE in files)

    def read_manifest(self, version=None):
        """Return the manifest of a MAINT version, by default the live one."""
        key = f"runs/serving/maint/{version or self.get_live_version()}/{MANIFEST_FILE}"
        return json.loads(self.bucket.read_object(key))

    def get_configured_versions(self):
        """Return the MAINT versions that the bucket's models.config labels."""
        model_config = parse_first_model_config(self.bucket.read_object("runs/serving/models.config"))
        return set(model_config.version_labels.values())

    def start_command(self, *arguments, machine="first", kill_before=None):
        """Start `run_facetrec` in a child of the fork server, and return the process."""
        machine_directory = self.directory / machine
        machine_directory.mkdir(exist_ok=True)
        process = FORKSERVER_CONTEXT.Process(
            target=run_facetrec, args=(arguments, machine_directory, self.bucket.environment, kill_before)
        )
        process.start()
        return process

    def run_command(self, *arguments, machine="first", kill_before=None, expected_exit_code=0):
        """Run `facetrec ARGUMENTS...`, check its exit code, and return its output."""
        process = self.start_command(*arguments, machine=machine, kill_before=kill_before)
        process.join()
        output = self.read_output(machine)
        assert process.exitcode == expected_exit_code, output
        return output

    def read_output(self, machine):
        return (self.directory / machine / OUTPUT_FILE).read_text()


def run_facetrec(arguments, working_directory, environment, kill_before):
    """Run `facetrec ARGUMENTS...` in this process, and kill it before the write that `kill_before` selects.

    `kill_before` is a zero-based index or a file name, among the writes to MAINT's versions and to models.config.
    """
    import s3fs

    call_s3 = s3fs.S3FileSystem._call_s3
    write_indices = itertools.count()

    async def call_s3_or_kill(self, method, *args, **kwargs):
        key = kwargs.get("Key") or str(kwargs.get("Delete"))
        is_publishing = method in S3_WRITE_METHODS and ("serving/maint/" in key or key.endswith("models.config"))
        if is_publishing and kill_before in (next(write_indices), key.rpartition("/")[2]):
            os.kill(os.getpid(), signal.SIGKILL)
        return await call_s3(self, method, *args, **kwargs)

    s3fs.S3FileSystem._call_s3 = call_s3_or_kill
    os.environ.update(environment)
    os.chdir(working_directory)
    with open(OUTPUT_FILE, "w") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    sys.argv = ["facetrec", *map(str, arguments)]
    cli.main()


def parse_first_model_config(text):
    return text_format.Parse(text, ModelServerConfig()).model_config_list.config[0]


def get_recommended_items(client):
    return [item for item, _ in client.recommend(HISTORY, k=5)]


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with run_s3_server(tmp_path_factory.mktemp("s3")) as bucket:
        yield bucket


@pytest.fixture(scope="module")
def deployment(bucket, tmp_path_factory):
    """The shop after its first run."""
    return Deployment(bucket, tmp_path_factory.mktemp("deployment"))


@pytest.fixture(scope="module")
def server(deployment):
    """`facetrec serve`. Also starts the mirror command that kubernetes-s3.yaml runs as TF Serving's sidecar."""
    manifest = next(yaml.safe_load_all((REPOSITORY_DIRECTORY / "deploy/kubernetes-s3.yaml").read_text()))
    sidecar_arguments = manifest["spec"]["template"]["spec"]["containers"][1]["args"]
    substitutions = {"$(ROOT)": ROOT, "/mirror": deployment.directory / "mirror"}
    mirror_arguments = [substitutions.get(argument, argument) for argument in sidecar_arguments]
    with (
        run_daemon([sys.executable, "-m", "facetrec", *mirror_arguments], deployment.directory / "mirror.log"),
        run_model_server(deployment.config_file, model_names=("maint", "mamf")) as server,
    ):
        yield server


def test_first_run_pushes_both_models_and_second_run_is_unchanged(deployment, bucket):
    for model_name in ("maint", "mamf"):
        assert f"{model_name}: pushed" in deployment.first_run_output
        assert deployment.get_live_version(model_name) == 1
    assert any("tfevents" in key for key in bucket.list_keys("runs/artifacts/maint_Trainer/model_run/"))
    assert deployment.run_command("run", deployment.config_file, machine="second").count(": unchanged") == 2


def test_run_killed_during_push_resumes_and_server_switches_version_under_load(deployment, bucket, server):
    config_file = deployment.config_file
    deployment.upload_table("events/second", deployment.last_day_events)
    # The second machine's ML Metadata numbers artifacts from 1 again, and must not treat this file as its own.
    bucket.write_object("runs/artifacts/maint_ExampleGen/examples/1/Split-train/users-00007.parquet", b"another's")
    deployment.run_command(
        "run", config_file, machine="second", kill_before="saved_model.pb", expected_exit_code=-signal.SIGKILL
    )
    assert deployment.get_live_version() == 1
    assert sorted(deployment.list_version_files()) == [1, 2]
    assert deployment.get_configured_versions() == {1}
    assert list(server.get_version_statuses()) == [1]
    assert "Another run, on" in deployment.run_command("refresh", config_file, expected_exit_code=2)

    trainer_keys = bucket.list_keys("runs/artifacts/maint_Trainer/model/")
    responses = []
    retry = deployment.start_command("run", config_file, machine="second")
    with Client(server.rest) as client:
        while retry.is_alive() or (retry.exitcode == 0 and not server.is_serving(3)):
            responses.append(client.recommend(HISTORY, k=5))
            time.sleep(0.1)
        assert retry.exitcode == 0, deployment.read_output("second")
        with Recommender(f"{ROOT}/serving/maint/3") as recommender:
            assert client.recommend(HISTORY, k=5) == recommender.recommend(HISTORY, k=5) != responses[0]
    files_by_version = deployment.list_version_files()
    assert sorted(files_by_version) == [1, 3]
    assert files_by_version[3] == files_by_version[1]
    assert bucket.list_keys("runs/artifacts/maint_Trainer/model/") == trainer_keys
    assert deployment.read_manifest()["data"]["rows"] > deployment.read_manifest(1)["data"]["rows"]


def test_server_loads_refreshed_and_rolled_back_versions(deployment, server):
    with Client(server.rest) as client:
        top_item = get_recommended_items(client)[0]
        deployment.set_unavailable_item(top_item)
        assert "maint: published" in deployment.run_command("refresh", deployment.config_file)
        wait_until(lambda: server.is_serving(deployment.get_live_version()))
        assert top_item not in get_recommended_items(client)
        assert deployment.read_manifest()["training"] == 3
        assert deployment.run_command("refresh", deployment.config_file).count("nothing has changed") == 2

        assert "Version 1 is live again" in deployment.run_command("rollback", deployment.config_file, "--model=maint")
        wait_until(lambda: server.is_serving(deployment.get_live_version()))
        assert top_item not in get_recommended_items(client)
        assert deployment.read_manifest()["training"] == 1


@pytest.mark.parametrize("output_name", ["lists.csv", "parts"])
def test_score_writes_to_bucket_and_applies_unpublished_catalogue(deployment, bucket, output_name):
    with Recommender(deployment.config_file, "mamf") as recommender:
        top_item, *other_items = [item for item, _ in recommender.recommend("u0001", k=4)]
    original_catalogue = bucket.read_object("in/items.csv")
    items = pd.read_csv(io.BytesIO(original_catalogue), dtype={"item": str})
    deployment.upload_table("items", items.assign(available=items["available"] & (items["item"] != top_item)))
    prefix = f"{output_name}-out/"
    options = ["--model=mamf", "--k=3", f"--output=s3://shop/{prefix}{output_name}"]
    deployment.run_command("score", deployment.config_file, *options)
    bucket.write_object("in/items.csv", original_catalogue)

    files = {key.removeprefix(prefix): io.BytesIO(bucket.read_object(key)) for key in bucket.list_keys(prefix)}
    if output_name == "parts":
        del files["parts/_SUCCESS"]
        recommendations = pd.concat(map(pd.read_parquet, files.values()))
    else:
        assert list(files) == [output_name]
        recommendations = pd.read_csv(files[output_name], dtype=str)
    assert set(recommendations["user"]) == set(deployment.tables["reviews"]["user"])
    assert len(recommendations) == 3 * recommendations["user"].nunique()
    assert top_item not in set(recommendations["item"])
    assert set(recommendations[recommendations["user"] == "u0001"]["item"]) == set(other_items)


def test_erasure_from_another_machine_removes_user_from_versions_and_event_log(deployment, bucket, server):
    event = {"item": "0008", "behavior": "view", "timestamp": demo.START_TIMESTAMP, "session": ""}
    lines = [json.dumps(event | {"user": user}) + "\n" for user in ("u0001", "u0002")]
    bucket.write_object("runs/shop/events/1-a.jsonl", "".join(lines).encode())
    old_version = deployment.get_live_version("mamf")
    deployment.upload_table("erased", pd.DataFrame({"user": ["u0001"]}))
    deployment.run_command("refresh", deployment.config_file, machine="third")

    assert min(deployment.list_version_files("mamf")) > old_version
    assert not bucket.list_keys("runs/artifacts/")
    remaining_events = jsonl.read_records(RootLayout(ROOT).root / "shop/events/1-a.jsonl")
    assert [event["user"] for event in remaining_events] == ["u0002"]
    assert not bucket.find_keys_containing(b"u0001", "runs/")
    new_version = deployment.get_live_version("mamf")
    wait_until(lambda: server.is_serving(new_version, "mamf") and not server.is_serving(old_version, "mamf"))


def test_mirror_contains_versions_and_model_config(deployment, server):
    serving_directory = deployment.directory / "mirror/serving"

    def is_mirrored(model_name):
        mirrored_versions = {int(path.name) for path in (serving_directory / model_name).glob("[0-9]*")}
        return mirrored_versions == set(deployment.list_version_files(model_name))

    wait_until(lambda: is_mirrored("maint") and is_mirrored("mamf"))
    live_version = deployment.get_live_version()
    model_config = parse_first_model_config((serving_directory / "models.config").read_text())
    assert model_config.base_path == "/models/maint"
    assert model_config.version_labels["canary"] == live_version
    assert validate_saved_model(str(serving_directory / "maint" / str(live_version))) == []


def test_kill_before_any_write_of_publish_leaves_complete_version_live(deployment):
    config_file = deployment.directory / "maint.yaml"
    maint_lines = [line for line in CONFIG_TEXT.splitlines(keepends=True) if not line.startswith(("reviews", "mamf"))]
    config_file.write_text("".join(maint_lines))
    required_files = deployment.list_version_files()[deployment.get_live_version()]
    kills_before_manifest = 0
    for write_index in itertools.count():
        previous_version = deployment.get_live_version()
        deployment.set_unavailable_item(f"{write_index:04}")
        process = deployment.start_command("refresh", config_file, kill_before=write_index)
        process.join()
        if process.exitcode == 0:  # it needed no more than `write_index` writes
            break
        assert process.exitcode == -signal.SIGKILL, deployment.read_output("first")

        files_by_version = deployment.list_version_files()
        for files in files_by_version.values():
            if MANIFEST_FILE in files or "saved_model.pb" in files:
                assert files | {MANIFEST_FILE} >= required_files
        for version in deployment.get_configured_versions() & files_by_version.keys():
            if MANIFEST_FILE in files_by_version[version]:
                assert files_by_version[version] >= required_files
        live_version = deployment.get_live_version()
        assert live_version in (previous_version, max(files_by_version))
        assert int(RootLayout(ROOT).require_live_version("maint").name) == live_version
        if live_version == previous_version:
            kills_before_manifest += 1

        deployment.run_command("refresh", config_file)
        assert deployment.get_live_version() > previous_version
        assert deployment.get_live_version() in deployment.get_configured_versions()
        assert all(files >= required_files for files in deployment.list_version_files().values())
    assert len(required_files) < kills_before_manifest < write_index
    assert validate_saved_model(f"{ROOT}/serving/maint/{deployment.get_live_version()}") == []
    print(f"{write_index} kills, of which {kills_before_manifest} came before the manifest")


LOCK_HOLDER_SCRIPT = f"""
import time

from facetrec.store.io import lock
from facetrec.store.layout import RootLayout

lock.LEASE_SECONDS = 6
with lock.lock_root(RootLayout("{ROOT}")):
    print("lock acquired", flush=True)
    while True:
        time.sleep(0.1)
"""


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGSTOP])
def test_second_machine_is_locked_out_until_first_is_killed_or_suspended(deployment, tmp_path, stop_signal):
    log_file = tmp_path / "log"
    layout = RootLayout(ROOT)
    layout.local_directory = tmp_path / "other"
    command = [sys.executable, "-c", LOCK_HOLDER_SCRIPT]
    with run_daemon(command, log_file, lambda: "lock acquired" in log_file.read_text(), cwd=tmp_path) as holder:
        time.sleep(7)  # longer than the lease, so the holder must have renewed it
        for arguments in (["run"], ["refresh"], ["rollback", "--model=maint"]):
            output = deployment.run_command(*arguments, deployment.config_file, machine="second", expected_exit_code=2)
            assert f"is using {ROOT}" in output
        holder.send_signal(stop_signal)
        with lock.lock_root(layout, timeout_seconds=60):
            holder.send_signal(signal.SIGCONT)
            holder.wait(60)
            lock.confirm_lease(layout)
    if stop_signal == signal.SIGSTOP:
        assert f"another has taken {ROOT} over" in log_file.read_text()


def test_exactly_one_concurrent_machine_acquires_lease(bucket, tmp_path):
    machine_count = 8

    def try_acquire_lease(stack, machine_index):
        layout = RootLayout("s3://shop/race")
        layout.local_directory = tmp_path / str(machine_index)
        try:
            stack.enter_context(lock.Lease(layout).hold(deadline=0))
        except InputError as error:
            assert "Another run" in str(error)
            return False
        return True

    for _ in range(5):
        with ExitStack() as stack, ThreadPoolExecutor(machine_count) as executor:
            assert sum(executor.map(try_acquire_lease, itertools.repeat(stack), range(machine_count))) == 1


def test_listing_reflects_objects_that_another_client_adds_changes_and_deletes(bucket):
    def read_source_files():
        return {file.name: file.read_bytes() for file in paths.list_files(Source(path="s3://shop/days/*.csv"))}

    bucket.write_object("days/a.csv", b"1")
    bucket.write_object("days/b.csv", b"2")
    assert read_source_files() == {"a.csv": b"1", "b.csv": b"2"}
    bucket.write_object("days/a.csv", b"longer")
    bucket.write_object("days/c.csv", b"3")
    bucket.delete_object("days/b.csv")
    assert read_source_files() == {"a.csv": b"longer", "c.csv": b"3"}


@pytest.mark.parametrize("invalid_variable", ["AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"])
@pytest.mark.parametrize("command_name", ["check", "models", "refresh"])
def test_invalid_secret_key_or_endpoint_gives_one_line_error(bucket, tmp_path, command_name, invalid_variable):
    (tmp_path / "facetrec.yaml").write_text(CONFIG_TEXT)
    invalid_value = f"http://127.0.0.1:{find_free_port()}"  # a closed port, and also an incorrect key
    environment = get_clean_environment(**{invalid_variable: invalid_value}, AWS_MAX_ATTEMPTS="1")
    command = [sys.executable, "-m", "facetrec", command_name, "facetrec.yaml"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 2, process.stderr
    assert process.stderr.startswith("Can't reach s3://shop/")
    assert len(process.stderr.splitlines()) == 1
