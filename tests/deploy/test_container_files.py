"""The Dockerfile and the compose file, as far as they can be checked without a container engine. See in_podman.py."""

import ipaddress
import json
import re
import shutil
import sys
import tomllib
from pathlib import PurePath

import pytest
from harness.daemon import ROOT
from harness.programs import need
from shipped import DEPLOY, DRAIN_SECONDS, GRAFANA, dockerfile, load_yaml, run

DOCKER = DEPLOY / "docker"
COMPOSE = load_yaml(DOCKER / "compose.yaml")
SERVICES = COMPOSE["services"]
IMAGE_CONFIG = tomllib.loads((DOCKER / "mailqueued.toml").read_text())


def mounted_files(service):
    """{path in the container: path here}"""
    mounts = (volume.split(":") for volume in SERVICES[service]["volumes"])
    return {PurePath(target): (DOCKER / source).resolve() for source, target, *_ in mounts if source.startswith(".")}


def test_the_compose_file_fits_the_schema():
    pytest.importorskip("check_jsonschema")
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec"]
    assert "ok" in run(*command, DOCKER / "compose.yaml").stdout


def test_the_build_context_holds_exactly_what_the_image_copies():
    copies = re.findall(r"^COPY (?!--from)(.*) \S+$", (DOCKER / "Dockerfile").read_text(), re.MULTILINE)
    copied = set(" ".join(copies).split())
    patterns = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert patterns == ["*", *sorted(f"!{name}" for name in copied)]
    assert all((ROOT / name).is_file() for name in copied)
    build = SERVICES["mailqueued"]["build"]
    assert (DOCKER / build["context"] / build["dockerfile"]).resolve() == DOCKER / "Dockerfile"


def test_the_container_is_unprivileged_and_writes_only_to_its_volumes():
    image, service = dockerfile(), SERVICES["mailqueued"]
    assert re.fullmatch(r"[1-9]\d*:[1-9]\d*", image["USER"])
    folder = PurePath(IMAGE_CONFIG["queue"]["path"]).parent
    assert image["VOLUME"].split() == [str(folder), f"{folder}-private"]
    assert service["volumes"] == [f"queue:{folder}", f"private:{folder}-private"]
    assert {"queue", "private"} <= set(COMPOSE["volumes"])
    assert service["read_only"] is True


def test_the_health_check_follows_the_daemon_and_not_the_relay(make_daemon, relay):
    _python, *arguments = json.loads(dockerfile()["HEALTHCHECK"].partition("CMD")[2])
    shipped_port = IMAGE_CONFIG["metrics"]["listen"].rpartition(":")[2]
    assert f"127.0.0.1:{shipped_port}/healthz" in arguments[-1]
    relay.stop()
    daemon = make_daemon(relay, fixed_ports=True)
    check = [sys.executable, *(word.replace(shipped_port, str(daemon.metrics_port)) for word in arguments)]

    assert run(*check, check=False).returncode == 0
    daemon.stop()
    assert run(*check, check=False).returncode == 1


def test_only_the_pinned_subnet_and_loopback_may_send():
    (network,) = COMPOSE["networks"].values()
    (pool,) = network["ipam"]["config"]
    allowed = SERVICES["mailqueued"]["environment"]["MAILQUEUED_INGRESS_ALLOW_NETWORKS"].split(",")
    assert [entry for entry in allowed if not ipaddress.ip_network(entry).is_loopback] == [pool["subnet"]]
    assert IMAGE_CONFIG["ingress"] == {"listen": ["0.0.0.0:2525"]}


def test_the_daemon_knows_every_variable_that_compose_gives_it(make_daemon, make_relay):
    relay = make_relay(users={"server@example.com": "secret"})
    example = dict(re.findall(r"^(\w+)=(.*)$", (DOCKER / ".env.example").read_text(), re.MULTILINE))
    filled_in = {f"MAILQUEUED_RELAY_{key.upper()}": str(value) for key, value in relay.settings().items()}
    daemon = make_daemon(env=example | filled_in | SERVICES["mailqueued"]["environment"])
    daemon.send()
    assert daemon.wait_for_event("sent")


@pytest.mark.parametrize("name", SERVICES)
def test_a_service_is_published_on_loopback_has_its_files_and_may_drain(name):
    service = SERVICES[name]
    assert all(port.startswith("127.0.0.1:") for port in service["ports"])
    assert all(path.exists() for path in mounted_files(name).values())
    assert int(service["stop_grace_period"].removesuffix("s")) > DRAIN_SECONDS


def test_prometheus_finds_its_rules_and_the_daemon(tmp_path):
    need("promtool")
    for target, source in mounted_files("prometheus").items():
        shutil.copy(source, tmp_path / target.relative_to("/etc/prometheus"))
    assert "1 rule files found" in run("promtool", "check", "config", tmp_path / "prometheus.yml").stdout
    (job,) = load_yaml(tmp_path / "prometheus.yml")["scrape_configs"]
    assert job["job_name"] == "mailqueued"
    assert job["static_configs"] == [{"targets": [IMAGE_CONFIG["metrics"]["listen"].replace("0.0.0.0", "mailqueued")]}]


def test_grafana_finds_prometheus_and_the_dashboard():
    mounts = mounted_files("grafana")
    provisioning = mounts[PurePath("/etc/grafana/provisioning")]
    (source,) = load_yaml(provisioning / "datasources/prometheus.yml")["datasources"]
    assert source["url"] == "http://prometheus:" + SERVICES["prometheus"]["ports"][0].rpartition(":")[2]
    (provider,) = load_yaml(provisioning / "dashboards/mailqueued.yml")["providers"]
    assert mounts[PurePath(provider["options"]["path"], "mailqueued.json")] == GRAFANA / "mailqueued.json"
