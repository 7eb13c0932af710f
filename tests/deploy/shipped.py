"""Reading the files under deploy/ and grafana/, and running the tools that check them."""

import json
import re
import subprocess

import yaml
from harness.daemon import ROOT

DEPLOY = ROOT / "deploy"
GRAFANA = ROOT / "grafana"
DRAIN_SECONDS = 30


def run(*command, check=True, timeout=170, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0 or not check, f"{command} exited {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done


def load_yaml(path):
    return yaml.safe_load(path.read_text())


def unit_values(path, key):
    """Every value that a systemd unit gives this key."""
    return re.findall(rf"^{key}=(.*)$", path.read_text(), re.MULTILINE)


def alert_rules():
    (group,) = load_yaml(DEPLOY / "prometheus/alerts.yml")["groups"]
    return group["rules"]


def dashboard():
    return json.loads((GRAFANA / "mailqueued.json").read_text())


def kubernetes_objects():
    """Keyed by (kind, name)."""
    objects = yaml.safe_load_all((DEPLOY / "kubernetes/mailqueued.yaml").read_text())
    return {(found["kind"], found["metadata"]["name"]): found for found in objects}


def dockerfile():
    """The last stage's instructions, as {instruction: its last argument text}."""
    text = (DEPLOY / "docker/Dockerfile").read_text().replace("\\\n", "")
    return dict(re.findall(r"^([A-Z]+) (.*)$", text[text.rindex("\nFROM ") :], re.MULTILINE))
