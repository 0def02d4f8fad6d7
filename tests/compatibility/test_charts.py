"""The charts' values, and the names that they install."""

import json
import re

import yaml

from compatibility.pins import assert_pinned, described, fields_in, leaves
from rig.paths import CHECKOUT


def test_the_charts_have_their_values():
    facts = []
    for chart in (CHECKOUT / "charts").glob("*/Chart.yaml"):
        name = yaml.safe_load(chart.read_text())["name"]
        for field in fields_in(json.loads(chart.with_name("values.schema.json").read_text())):
            facts += [f"{name} {fact}" for fact in described(*field)]
        for path, default in leaves(yaml.safe_load(chart.with_name("values.yaml").read_text())):
            facts += [f"{name} {path} default={json.dumps(default)}"]
    assert_pinned("values", facts)


def test_the_operators_objects_and_alerts_have_their_names():
    """The Kustomize base is the chart's output for its defaults."""
    facts = []
    for each in yaml.safe_load_all((CHECKOUT / "deploy/kustomize/operator.yaml").read_text()):
        facts += [called := f"{each['kind']} {each['metadata']['name']}"]
        if each["kind"] == "Deployment":
            facts += [f"{called} selects {json.dumps(each['spec']['selector'], sort_keys=True)}"]
            facts += [f"{called} container {one['name']}" for one in each["spec"]["template"]["spec"]["containers"]]
    for group in yaml.safe_load((CHECKOUT / "charts/epd-operator/monitoring/alerts.yaml").read_text())["groups"]:
        facts += [f"alert {rule['alert']} {rule['labels']['severity']}" for rule in group["rules"] if "alert" in rule]
    monitor = (CHECKOUT / "charts/epd-operator/templates/monitoring.yaml").read_text()
    facts += [f"scrape label {label}" for label in yaml.safe_load(re.search(r"podTargetLabels: (.*)", monitor)[1])]
    assert_pinned("installed", facts)
