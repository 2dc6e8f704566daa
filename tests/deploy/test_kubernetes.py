"""Validates the manifests against a real Kubernetes API server. It has no nodes, so no pod runs."""

import secrets
import subprocess

import pytest
import yaml

from tests.deploy.systems import REPOSITORY_DIRECTORY, install_conda_packages, run_daemon
from tests.support.servers import find_free_port

pytestmark = pytest.mark.deploy

DEPLOY_DIRECTORY = REPOSITORY_DIRECTORY / "deploy"
MANIFEST_FILES = sorted(DEPLOY_DIRECTORY.glob("kubernetes*.yaml"))


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """A function that runs kubectl in a namespace where violating the `restricted` pod security standard fails."""
    bin_directory = install_conda_packages("kubernetes-server", "kubernetes-client", "etcd")
    directory = tmp_path_factory.mktemp("k8s")
    api_port = find_free_port()
    etcd_client_url = f"http://127.0.0.1:{find_free_port()}"
    etcd_peer_url = f"http://127.0.0.1:{find_free_port()}"
    token = secrets.token_hex()
    (directory / "tokens.csv").write_text(f"{token},test,test,system:masters\n")
    (directory / "kubeconfig").touch()
    key_file = directory / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key_file], check=True)

    def run_kubectl(*arguments, input_text=None):
        command = [
            bin_directory / "kubectl",
            f"--kubeconfig={directory}/kubeconfig",
            f"--cache-dir={directory}/cache",
            f"--token={token}",
            f"--server=https://127.0.0.1:{api_port}",
            f"--certificate-authority={directory}/apiserver.crt",
            "--namespace=shop",
            "--warnings-as-errors",
            *arguments,
        ]
        return subprocess.run(command, input=input_text, capture_output=True, text=True, timeout=120)

    def is_server_ready():
        return run_kubectl("get", "--raw=/readyz").stdout == "ok"

    etcd_command = [
        bin_directory / "etcd",
        f"--data-dir={directory}/etcd",
        f"--listen-peer-urls={etcd_peer_url}",
        f"--listen-client-urls={etcd_client_url}",
        f"--advertise-client-urls={etcd_client_url}",
    ]
    server_command = [
        bin_directory / "kube-apiserver",
        f"--etcd-servers={etcd_client_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # the reconciler rejects a loopback address
        f"--secure-port={api_port}",
        f"--cert-dir={directory}",
        f"--token-auth-file={directory}/tokens.csv",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--service-account-issuer=test",
        f"--service-account-key-file={key_file}",
        f"--service-account-signing-key-file={key_file}",
    ]
    with (
        run_daemon(etcd_command, directory / "etcd.log"),
        run_daemon(server_command, directory / "server.log", is_server_ready),
    ):
        run_kubectl("create", "namespace", "shop").check_returncode()
        run_kubectl("label", "namespace", "shop", "pod-security.kubernetes.io/warn=restricted").check_returncode()
        yield run_kubectl


def apply_manifest(kubectl, manifest_text, *options):
    return kubectl("apply", "--validate=strict", "--filename=-", *options, input_text=manifest_text)


@pytest.mark.parametrize("manifest_file", MANIFEST_FILES, ids=lambda path: path.name)
def test_manifest_passes_strict_validation(kubectl, manifest_file):
    manifest_text = manifest_file.read_text()
    process = apply_manifest(kubectl, manifest_text)
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.count(" created\n") == len(list(yaml.safe_load_all(manifest_text)))
    # Another manifest may use the same resource names.
    kubectl("delete", f"--filename={manifest_file}", "--wait=false").check_returncode()


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "expected_error"),
    [
        ("readinessProbe", "readynessProbe", "unknown field"),
        ("{name: root, mountPath", "{name: rot, mountPath", 'Not found: "rot"'),
        ("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true", "would violate PodSecurity"),
    ],
)
def test_invalid_manifest_is_rejected(kubectl, valid_text, invalid_text, expected_error):
    manifest_text = (DEPLOY_DIRECTORY / "kubernetes.yaml").read_text().replace(valid_text, invalid_text)
    process = apply_manifest(kubectl, manifest_text, "--dry-run=server")
    assert process.returncode != 0
    assert expected_error in process.stderr
