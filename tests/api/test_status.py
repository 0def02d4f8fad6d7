import re

from rig.wait import until


def test_ready_needs_every_pool_and_the_router(namespace):
    namespace.applied(encoder={}, prefill={}, decode={"replicas": 2})
    for role in "encoder", "prefill", "router":
        namespace.report_pods(role)
    namespace.condition("Ready", status="False", message="decode: 0 of 2 pods ready")

    namespace.report_pods("decode", count=2)
    namespace.kubectl("wait", "--for=condition=Ready", "epd/qwen", "--timeout=30s")
    status = namespace.get("epd/qwen")["status"]
    assert status["endpoint"] == f"http://qwen.{namespace.name}.svc:8000/v1"
    assert status["pools"]["decode"] == {"replicas": 2, "readyReplicas": 2, "updatedReplicas": 2}
    row = namespace.kubectl("get", "epd", "--no-headers").stdout.split()
    assert row[:-1] == ["qwen", "/models/qwen", "E/P/D", "E:1/1", "P:1/1", "D:2/2", "R:1/1", "True", "PodsReady"]

    namespace.report_pods("encoder", ready=False)
    namespace.condition("Ready", status="False", message="encoder: 0 of 1 pods ready")


def test_old_pods_do_not_make_a_new_spec_ready(namespace):
    namespace.applied()
    namespace.report_pods("decode")
    namespace.report_pods("router")
    namespace.condition("Ready", status="True")

    namespace.apply(router={"limits": {"maxInFlight": 5}})
    ready = namespace.condition("Ready")
    assert (ready["status"], ready["message"].partition(":")[0]) == ("False", "router")


def test_an_invalid_spec_names_its_fields_and_makes_no_children(namespace):
    namespace.apply(prefill={"args": ["-tp", "2"]}, kvCache={"leaseTimeout": "10s"})

    message = namespace.condition("Valid", status="False")["message"]
    assert {line.partition(":")[0] for line in message.splitlines()} == {
        "spec.prefill.args[0]",
        "spec.kvCache.leaseTimeout",
    }
    assert not namespace.children()


def test_an_invalid_edit_leaves_the_pods_alone_until_it_is_corrected(namespace):
    namespace.applied(encoder={})
    before = namespace.get("deploy/qwen-decode")["spec"]

    namespace.apply(decode={"replicas": 4, "args": ["--port=1"]})
    namespace.condition("Ready", status="False", reason="InvalidSpec")
    assert namespace.get("deploy/qwen-decode")["spec"] == before
    assert namespace.get("deploy/qwen-encoder")

    namespace.applied(decode={"replicas": 4})
    assert namespace.get("deploy/qwen-decode")["spec"]["replicas"] == 4


def test_a_pool_left_blank_is_not_silently_dropped(namespace):
    namespace.apply("qwen", "--server-side", encoder=None)  # client-side apply drops nulls itself
    namespace.condition("Valid", status="True")
    assert "Deployment/qwen-encoder" in namespace.children()


def test_a_child_that_the_api_server_refuses_shows_in_ready(namespace):
    namespace.apply(decode={"podTemplate": {"spec": {"dnsConfig": {"nameservers": ["no.such"]}}}})
    assert "no.such" in namespace.condition("Ready", status="False", reason="ChildRefused")["message"]


def test_at_rest_the_operator_writes_nothing(namespace, plane):
    def requests(verb, resources):
        metrics = plane.kubectl("get", "--raw", "/metrics").stdout
        series = rf'^apiserver_request_total{{.*resource="({resources})".*verb="{verb}".*}} (\d+)$'
        return sum(int(count) for _, count in re.findall(series, metrics, re.MULTILINE))

    def reconcile(mark):
        reads = requests("GET", "roles")
        namespace.kubectl("annotate", "--overwrite", "epd/qwen", f"mark={mark}")
        until(lambda: requests("GET", "roles") > reads, "a pass over the cluster")

    namespace.applied()
    namespace.report_pods("decode")
    namespace.report_pods("router")
    namespace.condition("Ready", status="True")
    reconcile(0)
    ours = "epdclusters|deployments|services|serviceaccounts|roles|rolebindings|secrets"
    writes = requests("APPLY", ours)

    reconcile(1)
    reconcile(2)
    assert requests("APPLY", ours) == writes > 0
