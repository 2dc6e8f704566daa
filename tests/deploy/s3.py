"""A real S3 server: SeaweedFS on loopback, with dummy credentials and an empty bucket."""

import os
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import botocore.session
import fsspec
from botocore.exceptions import BotoCoreError, ClientError

from tests.deploy.systems import install_conda_packages, run_daemon
from tests.support.servers import find_free_port

BUCKET_NAME = "shop"


class Bucket(NamedTuple):
    """The bucket s3://shop."""

    environment: dict[str, str]  # the variables that give a process access to it
    client: Any  # botocore's, which shares no cache with facetrec

    def list_keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET_NAME, Prefix=prefix)
        return [entry["Key"] for page in pages for entry in page.get("Contents", [])]

    def find_keys_containing(self, content, prefix):
        """Return the keys under `prefix` whose objects contain the bytes `content`."""
        return [key for key in self.list_keys(prefix) if content in self.read_object(key)]

    def read_object(self, key):
        return self.client.get_object(Bucket=BUCKET_NAME, Key=key)["Body"].read()

    def write_object(self, key, content):
        self.client.put_object(Bucket=BUCKET_NAME, Key=key, Body=content)

    def delete_object(self, key):
        self.client.delete_object(Bucket=BUCKET_NAME, Key=key)


@contextmanager
def run_s3_server(data_directory):
    """Start the server and yield its `Bucket`. Until exit, this process and its children have its variables."""
    data_directory.mkdir(parents=True, exist_ok=True)
    services = ("master", "volume", "filer", "s3")
    ports = {flag: find_free_port() for service in services for flag in (f"{service}.port", f"{service}.port.grpc")}
    aws_variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    command = [
        install_conda_packages("seaweedfs") / "weed",
        "server",
        "-s3",
        f"-dir={data_directory}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
        "-volume.preStopSeconds=0",
        "-volume.max=100",
        "-master.volumeSizeLimitMB=500",
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    other_variables = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    with mock.patch.dict(os.environ, other_variables | aws_variables, clear=True):
        fsspec.get_filesystem_class("s3").clear_instance_cache()  # a cached instance keeps its first endpoint
        bucket = Bucket(aws_variables, botocore.session.Session().create_client("s3"))
        with run_daemon(command, data_directory / "weed.log", lambda: _try_create_bucket(bucket), cwd=data_directory):
            yield bucket


def _try_create_bucket(bucket):
    """Create the bucket if it is missing, and return whether the server accepts writes to it yet."""
    try:
        if not bucket.client.list_buckets()["Buckets"]:
            bucket.client.create_bucket(Bucket=BUCKET_NAME)
        bucket.write_object("ready", b"ready")
        bucket.delete_object("ready")
    except (BotoCoreError, ClientError):
        return False
    return True
