"""Someone with a venv and nothing else: not root, an ASCII locale, and spaces and other letters in every path."""

import os
import shlex
import shutil
import subprocess
from itertools import chain
from pathlib import Path

import yaml

from rig.run import Run

_ID = 65534
NOBODY = {"user": _ID, "group": _ID, "extra_groups": []} if os.geteuid() == 0 else {}
"""Options of `subprocess.run`. Whoever else runs the tests is a user other than root already."""

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
MODEL = "modèle"


class Stranger:
    def __init__(self, venv):
        self.venv = venv
        self.home = venv.with_name(venv.name.replace("venv", "me"))
        self.temporary = self.home / "t mp"
        self.temporary.mkdir(parents=True)
        self._install_vllm()
        if NOBODY:
            # Only folders, so that Python can keep its bytecode: the files are links into uv's cache.
            for folder, _, _ in chain(os.walk(venv), os.walk(self.home)):
                os.chown(folder, _ID, _ID)
        path = os.pathsep.join([str(venv / "bin"), os.defpath])
        self.environment = {"PATH": path, "HOME": str(self.home), "TMPDIR": str(self.temporary), **ASCII}

    def _install_vllm(self):
        """With -S it cannot see the venv, so the only connector that it finds is the one that it is given."""
        script = shutil.copyfile(Path(__file__).with_name("scripted_vllm.py"), self.home / "scripted_vllm.py")
        command = shlex.join([str(self.venv / "bin/python"), "-S", str(script)])
        (self.venv / "bin/vllm").write_text(f'#!/bin/sh\nexec {command} "$@"\n', encoding="utf-8")
        (self.venv / "bin/vllm").chmod(0o755)

    def resource(self, **fields):
        spec = {
            "model": {"name": "/models/un modèle", "servedNames": [MODEL]},
            "engine": {"accelerator": "cpu", "image": "vllm"},
            "encoder": {},
            "decode": {},
        }
        document = {"apiVersion": "epd.dev/v1alpha1", "kind": "EPDCluster", "metadata": {"name": "qwen"}}
        file = self.home / "mon modèle.yaml"
        file.write_bytes(yaml.safe_dump(document | {"spec": spec | fields}, allow_unicode=True, encoding="utf-8"))
        file.chmod(0o644)
        return file

    def call(self, *argv, **variables):
        options = {"capture_output": True, "encoding": "utf-8", "timeout": 60}
        return subprocess.run(argv, env=self.environment | variables, cwd=self.home, **options, **NOBODY)

    def start(self, *argv, **variables):
        as_nobody = [shutil.which("setpriv"), f"--reuid={_ID}", f"--regid={_ID}", "--clear-groups"] if NOBODY else []
        return Run([*as_nobody, "env", f"--chdir={self.home}", *argv], self.environment | variables)
