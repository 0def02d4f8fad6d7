"""A cluster's state folder: the certificates and settings that hack/kube's scripts read, and its removal."""

import contextlib
import fcntl
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from string import Template

from rig.kube_programs import DEBIAN_12, DEBIAN_13, PAUSE_IMAGE
from rig.paths import CHECKOUT, ENGINE, RIG_HOME
from rig.wait import until

CLUSTERS = RIG_HOME / "clusters"
TEMPLATES = CHECKOUT / "hack" / "kube" / "config"
NEW_CERTIFICATE = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30"
CONTROL_PLANE = "10.200.0.1"
"""Its address, which is also where the tests are, as pods see it."""
API_SERVER_NAMES = (
    f"IP:{CONTROL_PLANE},IP:10.96.0.1,DNS:kubernetes.default.svc,DNS:kubernetes.default.svc.cluster.local"
)
CLIENTS = {
    "admin": "/O=system:masters/CN=admin",
    "controllers": "/CN=system:kube-controller-manager",
    "scheduler": "/CN=system:kube-scheduler",
    "proxy": "/CN=system:kube-proxy",
}


@contextlib.contextmanager
def state_folder(nodes, images):
    CLUSTERS.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as cleanup:
        with _locked(CLUSTERS):
            _remove_abandoned()
            state = Path(tempfile.mkdtemp(prefix="cluster-", dir=CLUSTERS))
            cleanup.enter_context(_locked(state))
        cleanup.callback(_remove, state)
        _prepare_control_plane(state)
        if nodes:
            _prepare_containers(state, images)
        for number in range(1, nodes + 1):
            _prepare_node(state, number)
        yield state


@contextlib.contextmanager
def _locked(folder, options=0):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | options)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned():
    """A killed owner's cluster ends by itself, but leaves its folder and its cgroups."""
    for state in CLUSTERS.iterdir():
        with contextlib.suppress(BlockingIOError, FileNotFoundError), _locked(state, fcntl.LOCK_NB):
            _remove(state)


def _remove(state):
    listing = state / "cgroups"
    cgroups = listing.read_text().splitlines() if listing.exists() else []
    until(lambda: all(map(_remove_cgroup, cgroups)), f"the cgroups in {listing} to empty", 60)
    subprocess.run(["rm", "-rf", "--one-file-system", state], check=True)


def _remove_cgroup(cgroup):
    for folder, _, _ in os.walk(cgroup, topdown=False):
        with contextlib.suppress(OSError):  # busy until its last process has gone
            Path(folder).rmdir()
    return not Path(cgroup).exists()


def _fill(template, target, **values):
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(Template((TEMPLATES / template).read_text()).substitute(values))


def _openssl(state, command):
    subprocess.run(["openssl", *command.split()], cwd=state / "pki", check=True, capture_output=True)


def _certify(state, name, subject, addresses=None):
    command = f"{NEW_CERTIFICATE} -CA ca.crt -CAkey ca.key -keyout {name}.key -out {name}.crt -subj {subject}"
    command += " -addext basicConstraints=critical,CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth"
    _openssl(state, command + (f" -addext subjectAltName={addresses}" if addresses else ""))
    _fill("kubeconfig.yaml", state / f"{name}.kubeconfig", state=state, name=name)


def _prepare_control_plane(state):
    (state / "log").mkdir()
    (state / "pki").mkdir()
    usage = "keyUsage=critical,keyCertSign,digitalSignature"
    _openssl(state, f"{NEW_CERTIFICATE} -subj /CN=rig -addext {usage} -keyout ca.key -out ca.crt")
    _openssl(state, "ecparam -name prime256v1 -genkey -noout -out tokens.key")
    _certify(state, "apiserver", "/CN=apiserver", API_SERVER_NAMES)
    for name, subject in CLIENTS.items():
        _certify(state, name, subject)
    _fill("Corefile", state / "Corefile")


def _prepare_containers(state, images):
    (state / "images").mkdir()
    for index, image in enumerate([PAUSE_IMAGE, *images]):
        (state / "images" / f"{index}.tar").symlink_to(Path(image.archive).resolve(strict=True))

    # Every container sees the engine and its interpreter, read-only, with no change to any pod's spec.
    # Debian's own interpreter is in the image already.
    shared = [str(folder) for folder in (ENGINE, Path(sys.base_prefix)) if folder.exists() and folder != Path("/usr")]
    spec = json.loads(subprocess.check_output([DEBIAN_13 / "usr/bin/ctr", "oci", "spec"]))
    spec["process"].pop("rlimits", None)
    spec["mounts"] = [mount for mount in spec["mounts"] if mount["destination"] != "/run"]
    spec["mounts"] += [{"destination": at, "source": at, "type": "bind", "options": ["rbind", "ro"]} for at in shared]
    (state / "container-spec.json").write_text(json.dumps(spec))


def _prepare_node(state, number):
    node = f"node{number}"
    _certify(state, node, f"/O=system:nodes/CN=system:node:{node}", f"IP:10.200.0.1{number}")
    values = {
        "state": state,
        "number": number,
        "pause_image": PAUSE_IMAGE.name,
        "cni_programs": DEBIAN_12 / "usr/lib/cni",
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
    }
    for file in ("containerd.toml", "kubelet.yaml", "kube-proxy.yaml", "cni/bridge.conflist"):
        _fill(Path(file).name, state / node / file, **values)
