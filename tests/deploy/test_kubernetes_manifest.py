"""The Kubernetes objects, as far as they can be checked without a cluster."""

import tomllib
from pathlib import PurePath

import pytest
from shipped import DRAIN_SECONDS, dockerfile, kubernetes_objects

OBJECTS = kubernetes_objects()
STATEFUL_SET = OBJECTS["StatefulSet", "mailqueued"]["spec"]
POD = STATEFUL_SET["template"]["spec"]
(CONTAINER,) = POD["containers"]
CONFIG = tomllib.loads(OBJECTS["ConfigMap", "mailqueued"]["data"]["mailqueued.toml"])


@pytest.mark.parametrize("key", OBJECTS, ids="/".join)
def test_an_object_fits_the_schema_which_refuses_unknown_fields(key):
    schema = pytest.importorskip("kubernetes_validate.utils")
    schema.validate(OBJECTS[key], schema.latest_version(), strict=True)
    with pytest.raises(schema.ValidationError):
        schema.validate(OBJECTS[key] | {"unheardOf": 1}, schema.latest_version(), strict=True)


def test_each_replica_keeps_its_queue_and_tokens_on_volumes_of_its_own():
    claims = STATEFUL_SET["volumeClaimTemplates"]
    mounts = {mount["name"]: PurePath(mount["mountPath"]) for mount in CONTAINER["volumeMounts"]}
    folder = PurePath(CONFIG["queue"]["path"]).parent
    assert [str(mounts[claim["metadata"]["name"]]) for claim in claims] == [str(folder), f"{folder}-private"]
    assert mounts["secrets"] == PurePath(CONFIG["relay"][0]["password_file"]).parent
    assert all(claim["spec"]["accessModes"] == ["ReadWriteOnce"] for claim in claims)


@pytest.mark.parametrize(
    ("name", "listener"),
    [("mailqueued", CONFIG["ingress"]["listen"][0]), (STATEFUL_SET["serviceName"], CONFIG["metrics"]["listen"])],
)
def test_a_service_reaches_the_daemons_listener(name, listener):
    service = OBJECTS["Service", name]["spec"]
    assert service["selector"] == STATEFUL_SET["template"]["metadata"]["labels"]
    ports = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
    assert [f"0.0.0.0:{ports[port['targetPort']]}" for port in service["ports"]] == [listener]


def test_a_pod_is_given_time_to_drain():
    _sleep, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    assert POD["terminationGracePeriodSeconds"] > int(pause) + DRAIN_SECONDS


def test_a_pod_runs_as_the_images_user_and_gets_no_stray_settings():
    assert "{runAsUser}:{runAsGroup}".format(**POD["securityContext"]) == dockerfile()["USER"]
    assert CONTAINER["securityContext"]["readOnlyRootFilesystem"] is True
    assert POD["enableServiceLinks"] is False
