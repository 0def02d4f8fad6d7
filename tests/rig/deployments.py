"""Small Deployments, for tests of `epd run` that need no engine."""

POD_IP = {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}


def container(code="", *args, name="main", **fields):
    return {"name": name, "command": ["python3", "-S", "-c", code], "args": list(args), **fields}


def deployment(main, role="decode", replicas=1, **pod):
    labels = {"epd.dev/cluster": "demo", "epd.dev/role": role}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [main], **pod}}
    return {"kind": "Deployment", "metadata": {"name": role}, "spec": {"replicas": replicas, "template": template}}
