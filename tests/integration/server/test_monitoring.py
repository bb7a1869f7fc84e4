"""A real Prometheus, with the chart's rules and dashboard, on both services."""

import json
import re
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from tests.cluster import Daemon, find_free_port, wait_until
from tests.integration.server.harness import TENANT_PERMISSIONS, is_responding

CHART_DIRECTORY = Path(__file__).parents[3] / "charts" / "rackline"


@pytest.fixture(scope="module")
def rendered_objects(control_plane):
    """The chart's monitoring objects by kind, for a release in the namespace `ml`."""
    flags = [
        f"--set=monitoring.{part}.enabled=true" for part in ("serviceMonitor", "rules", "grafanaDashboard")
    ]
    text = control_plane.helm(
        "template", "r", CHART_DIRECTORY, "-n", "ml", "--set=image.repository=x", *flags
    ).stdout
    objects = {}
    for item in filter(None, yaml.safe_load_all(text)):
        objects.setdefault(item["kind"], []).append(item)
    return objects


@pytest.fixture
def rules(rendered_objects, tmp_path):
    path = tmp_path / "rules.yaml"
    path.write_text(yaml.safe_dump(rendered_objects["PrometheusRule"][0]["spec"]))
    return path


def assert_command_succeeds(*command, input=None):
    result = subprocess.run(command, input=input, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_service_monitor_selects_both_services(rendered_objects):
    monitor = rendered_objects["ServiceMonitor"][0]["spec"]
    selected = [
        item
        for item in rendered_objects["Service"]
        if monitor["selector"]["matchLabels"].items() <= item["metadata"]["labels"].items()
    ]
    jobs = {
        item["spec"]["ports"][0][
            "name"
        ]: f"rackline-{item['metadata']['labels']['app.kubernetes.io/component']}"
        for item in selected
    }
    assert {item["port"]: item["relabelings"][0]["replacement"] for item in monitor["endpoints"]} == jobs
    assert len(jobs) == 2


def test_each_alert_fires_only_on_its_condition(promtool, rules, tmp_path):
    def build_histogram(name, low, high):
        return {
            f'{name}_bucket{{le="{low}",': "0x99",
            f'{name}_bucket{{le="{high}",': "0+9x99",
            f'{name}_bucket{{le="+Inf",': "0+9x99",
        }

    healthy = {"rackline_operator_leader{": "1x99", 'up{job="rackline-api",': "1x99"}
    series_by_alert = {
        None: {},
        "RacklineNoLeader": {"rackline_operator_leader{": "0x99"},
        "RacklineApiDown": {'up{job="rackline-api",': "0x99"},
        "RacklineApiErrors": {'rackline_api_requests_total{code="503",': "0+9x99"},
        "RacklineReconcileErrors": {"rackline_reconcile_errors_total{": "0+9x99"},
        "RacklineReconcileSlow": build_histogram("rackline_reconcile_duration_seconds", 2.5, 10),
        "RacklineFrequentRestarts": {'rackline_job_restarts_total{cause="OOMKilled",': "0+1x99"},
        "RacklineQueueStuck": {
            'rackline_jobs{phase="Queued",': "3x99",
            'rackline_jobs{phase="Running",': "0x99",
        },
        "RacklineNetworkBound": build_histogram("rackline_network_wait_ratio", 0.5, 0.9),
    }
    assert set(re.findall(r"alert: (\w+)", rules.read_text())) == series_by_alert.keys() - {None}
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": f'{start}namespace="ml"}}', "values": values}
                for start, values in (healthy | series).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "90m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
                }
            ],
        }
        for alert, series in series_by_alert.items()
    ]
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(rules)], "tests": tests}))
    assert_command_succeeds(promtool, "check", "rules", rules)
    assert_command_succeeds(promtool, "test", "rules", tmp_path / "test.yaml")


def test_prometheus_scrapes_both_services(
    api, operator, prometheus, promtool, rendered_objects, rules, create_user, training, tmp_path
):
    for step in (10, 20):
        training.advance_to_step(step)
    training.nodes.terminate_pod(training.list_pods()[1], 1)
    wait_until(lambda: training.get_status()["restarts"], "a restart")
    create_user(TENANT_PERMISSIONS).create_http_client(api).get(
        f"/namespaces/{training.namespace}/trainingjobs/train"
    )
    scrapes = []
    for job, url in {"rackline-api": api, "rackline-operator": operator}.items():
        exposed = httpx.get(f"{url}/metrics").text
        assert_command_succeeds(promtool, "check", "metrics", input=exposed)
        assert training.namespace not in exposed, "anyone can read these"
        target = {"targets": [url.removeprefix("http://")], "labels": {"namespace": "ml"}}
        scrapes.append({"job_name": job, "scrape_interval": "250ms", "static_configs": [target]})
    config, address = tmp_path / "prometheus.yaml", f"127.0.0.1:{find_free_port()}"
    config.write_text(yaml.safe_dump({"rule_files": [str(rules)], "scrape_configs": scrapes}))
    flags = [
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
        "--scrape.discovery-reload-interval=100ms",
    ]

    def query_prometheus(expression):
        expanded = expression.replace("$namespace", "ml").replace("$__rate_interval", "1m")
        return httpx.get(f"http://{address}/api/v1/query", params={"query": expanded}).json()["data"][
            "result"
        ]

    [dashboard] = [
        item["data"]["rackline.json"]
        for item in rendered_objects["ConfigMap"]
        if "rackline.json" in item["data"]
    ]
    expressions = [target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    with Daemon([prometheus, *flags], tmp_path / "prometheus.log") as daemon:
        daemon.wait_until(lambda: is_responding(f"http://{address}/-/ready"))
        wait_until(lambda: len(query_prometheus("up == 1")) == 2, "both targets", interval=0.3)
        wait_until(lambda: query_prometheus("sum(rackline_jobs) == 1"), "the job to be counted", interval=0.3)
        for expression in [*expressions, *set(re.findall(r"rackline_\w+", rules.read_text()))]:
            wait_until(
                lambda expression=expression: query_prometheus(expression), f"data for {expression}", 60, 0.3
            )
