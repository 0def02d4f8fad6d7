"""Stands in for `kubectl exec` into pods that are processes of this machine."""

import json
import sys

from epd_operator.plan.pod_layout import TRACES_FOLDER

_PROGRAM = f"""
import json, os, sys
pods, end = json.loads(sys.argv[1]), sys.argv.index("--")
folder, variables = pods[sys.argv[end - 1]]
args = [folder if arg == {TRACES_FOLDER!r} else arg for arg in sys.argv[end + 2 :]]
os.execve(sys.executable, [sys.executable, *args], os.environ | variables)
"""


def kubectl_for(pods, key):
    """`pods` has each pod's folder of traces and its address."""
    known = {pod: (str(folder), {"VLLM_HOST_IP": host, "EPD_CACHE_KEY": key}) for pod, (folder, host) in pods.items()}
    return [sys.executable, "-c", _PROGRAM, json.dumps(known)]
