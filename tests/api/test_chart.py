from rig.kube import Cluster
from rig.paths import CHECKOUT

CHART = CHECKOUT / "charts/epd-operator"
CRD = "crd/epdclusters.epd.dev"


def test_the_chart_installs_and_upgrades_the_crd_and_leaves_it_when_uninstalled(tmp_path):
    older = tmp_path / "chart"
    for source in filter(lambda path: path.is_file(), CHART.rglob("*")):
        target = older / source.relative_to(CHART)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(source.read_text().replace("name: Topology", "name: Shape"))

    with Cluster(nodes=0) as cluster:
        cluster.helm("install", "epd-operator", older)
        cluster.kubectl("wait", "--for=condition=Established", CRD)
        cluster.kubectl("apply", "-f", CHECKOUT / "examples/e-p-d.yaml")
        assert "SHAPE" in cluster.kubectl("get", "epd").stdout

        cluster.helm("upgrade", "epd-operator", CHART)
        assert "name: Topology" in cluster.kubectl("get", CRD, "-o", "yaml").stdout

        cluster.helm("uninstall", "epd-operator")
        assert cluster.kubectl("get", "epd", "-o", "name").stdout.split() == ["epdcluster.epd.dev/qwen"]
