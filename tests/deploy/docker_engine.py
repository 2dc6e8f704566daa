"""A private Docker engine, with its own data directory, socket and network. It needs root and a Debian host."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.deploy.systems import TOOLS_DIRECTORY, install_conda_packages, run_daemon

INSTALL_DIRECTORY = TOOLS_DIRECTORY / "docker"
BASE_IMAGE = "debian:13-slim"  # as the Dockerfile names it
SLIRP_DNS_ADDRESS = "10.0.2.3"


@dataclass
class DockerEngine:
    pid: int
    temp_directory: Path
    environment: dict[str, str]

    def run_command(self, *command, check=True, **variables):
        """Run `command` in the engine's network namespace, where published ports listen, with extra `variables`."""
        process = subprocess.run(
            ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, command)],
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if check:
            assert process.returncode == 0, (process.stdout + process.stderr)[-5000:]
        return process

    def run_docker(self, *arguments, **options):
        return self.run_command("docker", *arguments, **options)

    def enable_network(self):
        """Return a context in which containers can reach every host that this machine can, except its loopback."""

        def has_default_route():
            return bool(self.run_command("ip", "route", "show", "default").stdout)

        command = ["slirp4netns", "--configure", "--mtu=65520", "--disable-host-loopback", self.pid, "tap0"]
        return run_daemon(command, self.temp_directory / "slirp.log", has_default_route)

    def build_base_image(self):
        """Build BASE_IMAGE with debootstrap unless it exists. It trusts this machine's certificate authorities."""
        if self.run_docker("images", "--quiet", BASE_IMAGE).stdout:
            return
        root_directory = self.temp_directory / "debian"
        subprocess.run(["debootstrap", "--variant=minbase", "trixie", root_directory], check=True)
        certificates_file = os.environ.get("SSL_CERT_FILE", "/etc/ssl/certs/ca-certificates.crt")
        shutil.copy(certificates_file, root_directory / "etc/host-ca.crt")
        archive_file = f"{root_directory}.tar"
        self.run_command("tar", "-C", root_directory, "--exclude=*.deb", "-cf", archive_file, ".")
        self.run_docker(
            "import",
            "--change=ENV PATH=/usr/sbin:/usr/bin",
            "--change=ENV SSL_CERT_FILE=/etc/host-ca.crt PIP_CERT=/etc/host-ca.crt",
            archive_file,
            BASE_IMAGE,
        )


def install_docker():
    """Extract Docker's packages into INSTALL_DIRECTORY. Installing them would start a system-wide engine."""
    marker_file = INSTALL_DIRECTORY / ".ready"
    if marker_file.exists():
        return
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    system_packages = ["curl", "debootstrap", "iproute2", "iptables", "slirp4netns"]
    subprocess.run(["apt-get", "install", "-qqy", "--no-install-recommends", *system_packages], check=True)
    INSTALL_DIRECTORY.mkdir(parents=True, exist_ok=True)
    docker_packages = ["docker.io", "containerd", "runc", "tini"]
    subprocess.run(["apt-get", "download", "-qq", *docker_packages], cwd=INSTALL_DIRECTORY, check=True)
    for package_file in INSTALL_DIRECTORY.glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package_file, INSTALL_DIRECTORY], check=True)
    marker_file.touch()


@contextmanager
def run_docker_engine():
    install_docker()
    with tempfile.TemporaryDirectory() as temp_path:  # pytest's directories can exceed the length of a socket path
        temp_directory = Path(temp_path)
        socket_url = f"unix://{temp_path}/docker.sock"
        client_config = {"cliPluginsExtraDirs": [str(install_conda_packages("docker-compose"))]}
        (temp_directory / "config.json").write_text(json.dumps(client_config))
        daemon_config = {
            "hosts": [socket_url],
            "data-root": str(INSTALL_DIRECTORY / "data"),
            "dns": [SLIRP_DNS_ADDRESS],
            "deprecated-key-path": f"{temp_path}/key.json",
        }
        (temp_directory / "daemon.json").write_text(json.dumps(daemon_config))
        environment = {
            "PATH": f"{INSTALL_DIRECTORY}/usr/bin:{INSTALL_DIRECTORY}/usr/sbin:/usr/sbin:/usr/bin",
            "DOCKER_HOST": socket_url,
            "DOCKER_CONFIG": temp_path,
            "DOCKER_BUILDKIT": "1",
        }
        # A private /run prevents the engine from finding the host's containerd.
        script = f"mount -t tmpfs tmpfs /run && ip link set lo up && exec dockerd --config-file={temp_path}/daemon.json"
        command = ["unshare", "--net", "--mount", "sh", "-c", script]
        log_file = temp_directory / "dockerd.log"
        with run_daemon(command, log_file, lambda: "API listen on" in log_file.read_text(), env=environment) as process:
            yield DockerEngine(process.pid, temp_directory, environment)
