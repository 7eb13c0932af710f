"""The image, built and run by podman. The file's name keeps it out of the default run. As root, on Debian:

    apt install podman runc mmdebstrap
    .venv/bin/pytest tests/deploy/in_podman.py

No image is pulled: the base is made from this Debian release's packages and the Python that runs the test, which must
have a folder of its own. Images and volumes go to a temporary store, where the stand-in cannot shadow the real image.
"""

import json
import os
import platform
import re
import resource
import shutil
import smtplib
import sys
from pathlib import Path

import pytest
from harness.daemon import ROOT, parse_log_line
from harness.ports import HOST, free_port
from harness.process import TIMEOUT, wait_for
from harness.relay import STALL
from shipped import DEPLOY, dockerfile, load_yaml, run

pytestmark = pytest.mark.timeout(900)

DOCKERFILE = DEPLOY / "docker/Dockerfile"
SERVICE = load_yaml(DEPLOY / "docker/compose.yaml")["services"]["mailqueued"]
IMAGE = "localhost/mailqueued"
MAILBOX = "server@example.com"


def ulimits():
    """Podman's defaults can be above the machine's limits, and runc then refuses to start."""
    for name, kind in ("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC):
        hard = resource.getrlimit(kind)[1]
        limit = 4096 if hard == resource.RLIM_INFINITY else min(hard, 4096)
        yield f"--ulimit={name}={limit}:{limit}"


def make_base(archive, wheels):
    """What the official Python image has, with pip pointed at `wheels` so that the build needs no network."""
    home, python = Path(sys.base_prefix).resolve(), Path(sys.executable).resolve()
    assert home != Path("/usr"), "needs a Python with a folder of its own"
    run(
        "mmdebstrap",
        "--variant=essential",
        "--include=ca-certificates,passwd",
        '--customize-hook=mkdir -p "$1$PYTHON_FOLDER" && cp -aT "$PYTHON_FOLDER" "$1$PYTHON_FOLDER"',
        '--customize-hook=ln -s "$PYTHON" "$1/usr/local/bin/python"',
        '--customize-hook=mkdir "$1/wheels" && cp "$WHEELS"/*.whl "$1/wheels"',
        r'--customize-hook=printf "[global]\nno-index = true\nfind-links = /wheels\n" >"$1/etc/pip.conf"',
        platform.freedesktop_os_release()["VERSION_CODENAME"],
        archive,
        env=os.environ | {"WHEELS": str(wheels), "PYTHON_FOLDER": str(home), "PYTHON": str(python)},
        timeout=600,
    )


@pytest.fixture(scope="module")
def podman(request, tmp_path_factory):
    """Runs podman on a store of its own, which holds IMAGE."""
    assert os.geteuid() == 0, "needs root"
    assert all(map(shutil.which, ["podman", "runc", "mmdebstrap"])), "apt install podman runc mmdebstrap"
    folder = tmp_path_factory.mktemp("podman")
    store = [f"--root={folder}/store", f"--runroot={folder}/run", f"--tmpdir={folder}/tmp", "--storage-driver=vfs"]

    def podman(*arguments, **options):
        engine = ["--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none"]
        return run("podman", *store, *engine, *arguments, **options)

    request.addfinalizer(lambda: shutil.rmtree(folder, ignore_errors=True))
    (base,) = set(re.findall(r"^FROM (\S+)", DOCKERFILE.read_text(), re.MULTILINE))
    make_base(folder / "base.tar", request.getfixturevalue("wheels"))
    path = "--change=ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    podman("import", path, folder / "base.tar", f"docker.io/library/{base}")
    # Only Docker's image format has a health check.
    options = ["--pull=never", "--network=none", "--format=docker", "--layers=false", *ulimits()]
    podman("build", *options, "--file", DOCKERFILE, "--tag", IMAGE, ROOT, timeout=600)
    return podman


class Container:
    """Confined as in compose.yaml, but on the host's loopback, where the test's relay listens."""

    def __init__(self, podman, relay):
        self.podman = podman
        self.port = free_port()
        self.volumes = SERVICE["volumes"]
        self.settings = {f"RELAY_{key.upper()}": value for key, value in relay.settings().items()}
        self.settings |= {"INGRESS_LISTEN": f"{HOST}:{self.port}", "METRICS_LISTEN": f"{HOST}:{free_port()}"}

    def start(self):
        """A new container each time, on the same volumes."""
        self.podman(
            *("run", "--detach", "--replace", "--name=mailqueued", "--pull=never", "--network=host", *ulimits()),
            *("--read-only", "--read-only-tmpfs=false", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
            *("--log-driver=k8s-file", "--no-healthcheck"),
            f"--stop-timeout={SERVICE['stop_grace_period'].removesuffix('s')}",
            *(f"--volume={volume}" for volume in self.volumes),
            *(f"--env=MAILQUEUED_{key}={value}" for key, value in self.settings.items()),
            IMAGE,
        )
        self.wait_for_event("ready")

    def log(self):
        return self.podman("logs", "mailqueued").stderr

    def wait_for_event(self, event):
        wait_for(
            lambda: event in (parse_log_line(line).get("event") for line in self.log().splitlines()), explain=self.log
        )

    def send(self, recipient):
        with smtplib.SMTP(HOST, self.port, local_hostname="client.test", timeout=TIMEOUT) as client:
            client.sendmail("app@example.com", recipient, "Subject: Hello\n\nHello.\n")

    def execute(self, *command, **options):
        return self.podman("exec", "--interactive", "mailqueued", *command, **{"input": ""} | options)

    def stop(self):
        self.podman("stop", "mailqueued")
        return self.exit_status()

    def exit_status(self):
        return int(self.podman("wait", "mailqueued").stdout)


@pytest.fixture
def make_container(podman):
    yield lambda relay: Container(podman, relay)
    podman("rm", "--force", "--time=0", "--ignore", "mailqueued")
    podman("volume", "prune", "--force")


def test_a_read_only_container_relays_mail_and_stops_cleanly(make_container, relay):
    container = make_container(relay)
    container.start()
    assert container.execute("id", "-u").stdout == "10025\n"
    assert "Read-only file system" in container.execute("touch", "/tmp/file", check=False).stderr

    container.send("smtp@example.org")
    container.execute("mailqueued", "sendmail", "-f", MAILBOX, "sendmail@example.org", input="Subject: Hi\n\nHi.\n")
    wait_for(lambda: len(relay.mails) == 2, explain=container.log)
    assert sorted(relay.recipients) == ["sendmail@example.org", "smtp@example.org"]
    container.execute("mailqueued", "status", "--check")
    container.execute("mailqueued", "reload")

    metrics = container.settings["METRICS_LISTEN"]
    health_check = json.loads(dockerfile()["HEALTHCHECK"].partition("CMD")[2])
    container.execute(*(word.replace("127.0.0.1:9625", metrics) for word in health_check))

    assert container.stop() == 0
    container.wait_for_event("stopped")


def test_a_stop_waits_for_the_relays_answer_and_the_next_container_has_the_queue(make_container, podman, relay):
    container = make_container(relay)
    container.start()
    stall = relay.fault("dot", STALL)
    container.send("slow@example.org")
    wait_for(lambda: stall.hits, explain=container.log)
    container.execute("mailqueued", "pause")
    container.send("waiting@example.org")

    podman("kill", "--signal=TERM", "mailqueued")
    container.wait_for_event("stopping")
    stall.clear()
    assert container.exit_status() == 0
    container.wait_for_event("sent")

    container.start()
    container.execute("mailqueued", "resume")
    container.wait_for_event("sent")
    assert relay.recipients == ["slow@example.org", "waiting@example.org"]


def test_the_image_has_the_extras(podman):
    options = ["--rm", "--pull=never", "--network=none", "--no-healthcheck", "--entrypoint=python", *ulimits()]
    podman("run", *options, IMAGE, "-c", "import bottle, cryptography.hazmat.primitives.asymmetric.rsa")


def as_kubernetes_mounts_it(folder):
    """A volume under fsGroup stays root's, and is opened to the group."""
    folder.mkdir()
    os.chown(folder, 0, 10025)
    folder.chmod(0o2775)
    return folder


@pytest.mark.parametrize("volumes", ["compose", "kubernetes"])
def test_a_rotated_token_outlasts_the_container(volumes, make_container, make_relay, make_token_endpoint, tmp_path):
    endpoint = make_token_endpoint()
    endpoint.extra = {"refresh_token": "the-rotated-token"}
    container = make_container(make_relay(tokens=endpoint.valid))
    container.settings["RELAY_USERNAME"] = MAILBOX
    for key, value in endpoint.settings(refresh_token="the-first-token").items():
        container.settings[f"RELAY_OAUTH_{key.upper()}"] = value
    if volumes == "kubernetes":
        mounts = (volume.split(":") for volume in container.volumes)
        container.volumes = [f"{as_kubernetes_mounts_it(tmp_path / name)}:{target}" for name, target in mounts]

    for token in "the-first-token", "the-rotated-token":
        endpoint.requests.clear()
        container.start()
        container.send("user@example.org")
        container.wait_for_event("sent")
        assert endpoint.requests[0].form["refresh_token"] == token, container.log()
        assert container.execute("grep", "-r", "the-rotated-token", "/var/lib/mailqueued", check=False).returncode == 1
        assert container.stop() == 0
