"""YAML that means the same to every reader."""

from collections.abc import Iterable
from typing import Any

import yaml


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Kubernetes reads 1e9, 0o7 and y as numbers and booleans, where PyYAML sees text that needs no quotes.
        ambiguous = data.lower() in {"y", "n"} or (data[:1] in "+-.0123456789" and not data.startswith("--"))
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="'" if ambiguous else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump_documents(objects: Iterable[dict[str, Any]]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=120)
