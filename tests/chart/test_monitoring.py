"""The alerts and the dashboard. That the dashboard's queries return data is shown on a cluster, in e2e/."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from support.apiserver import ROOT, program
from support.exported import exported_metrics

ALERTS = ROOT / "charts/steadystep/files/alerts.yaml"
DASHBOARD = ROOT / "charts/steadystep/files/dashboard.json"
CASES = Path(__file__).with_name("alert_cases.yaml")


def promtool(*arguments):
    done = subprocess.run([program("promtool"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_alerts_fire_when_they_should_and_only_then():
    promtool("test", "rules", CASES)


@pytest.mark.unit
def test_each_alert_has_a_case_that_fires_and_one_that_does_not():
    alerts = [rule["alert"] for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
    checks = [check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]]
    covered = {(check["alertname"], bool(check["exp_alerts"])) for check in checks}
    assert covered == {(alert, fires) for alert in alerts for fires in (True, False)}
    assert set(re.findall(r"`(Steadystep\w+)`", (ROOT / "docs/monitoring.md").read_text())) == set(alerts)


@pytest.mark.unit
def test_both_use_only_metrics_that_the_operator_exports():
    used = set(re.findall(r"steadystep_\w+", ALERTS.read_text() + DASHBOARD.read_text()))
    assert {name.removesuffix("_bucket") for name in used} <= set(exported_metrics())


def test_the_dashboards_queries_are_promql(tmp_path):
    queries = [target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yaml")


def test_both_are_optional_and_arrive_as_they_are_written(render):
    assert not {"ConfigMap", "PrometheusRule"} & set(render())
    objects = render(
        grafanaDashboard={"enabled": True, "namespace": "monitoring"},
        prometheusRule={"enabled": True, "labels": {"release": "monitoring"}},
    )
    (dashboard,), (rule,) = objects["ConfigMap"], objects["PrometheusRule"]
    assert dashboard["data"] == {"steadystep.json": DASHBOARD.read_text()}
    assert dashboard["metadata"]["namespace"] == "monitoring"
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert rule["spec"] == yaml.safe_load(ALERTS.read_text())
    assert rule["metadata"]["labels"]["release"] == "monitoring"


def test_the_log_format_reaches_the_operator(render):
    (deployment,) = render(operator={"image": "operator:2", "logFormat": "json"})["Deployment"]
    assert "--log-format=json" in deployment["spec"]["template"]["spec"]["containers"][0]["args"]
