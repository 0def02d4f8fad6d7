"""A stand-in for LeaderWorkerSet's CRD and controller. A test says when each of decode's groups starts."""

import contextlib

from rig.tenant import running

GROUP = "leaderworkerset.x-k8s.io"
DECODE = "leaderworkerset/qwen-decode"


@contextlib.contextmanager
def leader_worker_sets(namespace):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    version = {"name": "v1", "served": True, "storage": True, "schema": schema, "subresources": {"status": {}}}
    names = {"kind": "LeaderWorkerSet", "plural": "leaderworkersets"}
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    definition = {"group": GROUP, "scope": "Namespaced", "names": names, "versions": [version]}
    namespace.create(head | {"metadata": {"name": f"leaderworkersets.{GROUP}"}, "spec": definition})
    try:
        yield Groups(namespace)
    finally:
        namespace.kubectl("delete", f"crd/leaderworkersets.{GROUP}")


class Groups:
    def __init__(self, namespace):
        self._namespace, self._templates = namespace, {}

    @property
    def partition(self):
        return self._namespace.get(DECODE)["spec"]["rolloutStrategy"]["rollingUpdateConfiguration"].get("partition", 0)

    def start(self, index, **since):
        """Makes the group's leader anew, from the latest template, and reports it ready."""
        namespace, name = self._namespace, f"qwen-decode-{index}"
        template = self._templates[index] = namespace.get(DECODE)["spec"]["leaderWorkerTemplate"]["leaderTemplate"]
        labels = template["metadata"]["labels"] | {"leaderworkerset.sigs.k8s.io/group-index": str(index)}
        metadata = template["metadata"] | {"name": name, "labels": labels}
        namespace.kubectl("delete", "pod", name, "--ignore-not-found")
        namespace.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})
        self.stay_ready(index, **since)
        self.report()

    def stay_ready(self, index, **since):
        self._namespace.patch(f"pod/qwen-decode-{index}", {"status": running(**since)}, "--subresource=status")

    def report(self):
        live, templates = self._namespace.get(DECODE), list(self._templates.values())
        status = {
            "observedGeneration": live["metadata"]["generation"],
            "replicas": len(templates),
            "readyReplicas": len(templates),
            "updatedReplicas": templates.count(live["spec"]["leaderWorkerTemplate"]["leaderTemplate"]),
        }
        self._namespace.patch(DECODE, {"status": status}, "--subresource=status")
