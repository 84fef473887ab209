"""The shipped images and the Kubernetes manifest, as text: nothing here builds or applies them."""

import re
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("image", ["cpu", "cuda"])
def test_an_image_can_reach_s3(image):
    (extras,) = re.findall(r"'\.\[(.*)\]'", (ROOT / "docker" / f"Dockerfile.{image}").read_text())
    assert "s3" in extras.split(",")


def test_a_pod_has_room_for_a_save_and_is_not_evicted_first():
    _, job = yaml.safe_load_all((ROOT / "launch" / "kubernetes.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    environment = {variable["name"]: variable.get("value") for variable in container["env"]}
    mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    assert {"name": mounts[environment["TMPDIR"]], "emptyDir": {}} in pod["volumes"]  # on disk, not in memory
    requests, limits = container["resources"]["requests"], container["resources"]["limits"]
    assert "ephemeral-storage" in requests
    assert all(requests[name] == limits[name] for name in ("cpu", "memory"))  # the Guaranteed class
    assert "IPC_LOCK" in container["securityContext"]["capabilities"]["add"]
