"""What some suites need of the machine. Each `missing_for_*` returns what is missing, or None."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

from rig.paths import CHECKOUT, RIG_HOME

HIDDEN_FROM_NODES = ("/run", "/var/lib", "/var/log")


def in_ci():
    """There, a suite that cannot run fails instead of being skipped."""
    return os.environ.get("CI", "").lower() in ("true", "1")


def missing_for_private_network():
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        return "unshare and nsenter, from util-linux"
    if subprocess.run(unshare("--net", "true"), capture_output=True).returncode:
        return "permission to make a network namespace, because Mooncake listens on every interface"
    return None


def missing_for_control_plane():
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    if (release.get("ID"), release.get("VERSION_ID"), platform.machine()) != ("debian", "12", "x86_64"):
        system = f"{release.get('PRETTY_NAME', platform.system())} on {platform.machine()}"
        return f"Debian 12 on x86-64, whose packages the test cluster is made of (this is {system})"
    if not shutil.which("openssl"):
        return "openssl, for the test cluster's certificates"
    probe = unshare("--net", "--mount", "--pid", "--fork", "--mount-proc", "true")
    if subprocess.run(probe, capture_output=True).returncode:
        return "permission to make namespaces for the test cluster (a container must be privileged)"
    return None


def missing_for_images():
    return missing_for_control_plane() or (None if os.geteuid() == 0 else "root, to build images and run a kubelet")


def missing_for_node():
    if missing := missing_for_images():
        return missing
    if not Path("/sys/fs/cgroup/memory").is_dir() or Path("/sys/fs/cgroup/cgroup.controllers").exists():
        return "cgroup v1 (boot with systemd.unified_cgroup_hierarchy=0): the test node does not run on cgroup v2"
    if any(folder.is_relative_to(hidden) for folder in (CHECKOUT, RIG_HOME) for hidden in HIDDEN_FROM_NODES):
        return f"a checkout and an EPD_RIG_HOME outside {', '.join(HIDDEN_FROM_NODES)}, which the test node covers"
    if RIG_HOME.is_relative_to("/tmp"):
        return "an EPD_RIG_HOME outside /tmp, where a pod's own volume would hide the engine"
    return None


def unshare(*options):
    return ["unshare", *([] if os.geteuid() == 0 else ["--map-root-user"]), *options]


def in_network_of(pid, argv):
    """The command line that runs `argv` in that process's network, as the same process."""
    as_its_owner = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
    return ["nsenter", f"--target={pid}", *as_its_owner, "--net", "--", *map(str, argv)]
