import json
import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

DASHBOARD = Path(__file__).parents[2] / "deploy" / "grafana.json"


def test_grafana_asks_only_for_metrics_and_labels_that_exist(tiny_server):
    families = text_string_to_metric_families(tiny_server.http.get("/metrics").text)
    labels = {sample.name: set(sample.labels) for family in families for sample in family.samples}
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert queries
    for query in queries:
        names = re.findall(r"([\w:]+){", query)
        used = {*re.findall(r"by \((\w+)\)", query), *re.findall(r"(\w+)=~", query)}
        assert names and all(used <= labels[name] for name in names), query
