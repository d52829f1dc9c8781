"""A real Prometheus scrapes a busy extender, with the shipped rules and the dashboard's queries."""

import asyncio
import json
import re

import yaml

from extender.sandbox import objects
from extender.sandbox.client import until
from tests.support import chart
from tests.support.cluster import GPU

RULES = chart.MANIFESTS / "alerts.yaml"
ALERTS = [rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((chart.MANIFESTS / "grafana-dashboard.json").read_text())


class Prometheus:
    def __init__(self, cluster):
        self.cluster, self.url = cluster, f"http://127.0.0.1:{cluster.sandbox.port()}"

    async def start(self, directory):
        job = {
            "job_name": "dra-extender",
            "static_configs": [{"targets": [e.metrics_url[7:] for e in self.cluster.extenders]}],
        }
        timing = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config = directory / "prometheus.yaml"
        config.write_text(json.dumps({"global": timing, "rule_files": [str(RULES)], "scrape_configs": [job]}))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={directory}", f"--web.listen-address={self.url[7:]}"]
        self.cluster.processes.append(
            process := self.cluster.sandbox.spawn("prometheus", [chart.tool("prometheus"), *flags])
        )
        await asyncio.to_thread(process.wait_for, f"{self.url}/-/ready")
        await until(lambda: self.query("dra_extender_leader"), "the first scrape")
        return self

    async def get(self, path, **query):
        async with self.cluster.http.get(f"{self.url}/api/v1/{path}", params=query) as response:
            assert response.status == 200, await response.text()
            return (await response.json())["data"]

    async def query(self, expression):
        return [r for r in (await self.get("query", query=expression))["result"] if r["value"][1] != "NaN"]

    async def raises(self, *names):
        async def exactly():
            active = {alert["labels"]["alertname"] for alert in (await self.get("alerts"))["alerts"]}
            return active - {"DraExtenderSlow", "DraExtenderBindsFailing"} == {f"DraExtender{name}" for name in names}

        await until(exactly, f"the alerts to be {names}")


async def test_every_panel_has_data_and_every_rule_loads(cluster, tmp_path):
    await cluster.cpu_nodes("n1", "n2")
    await cluster.start()
    await cluster.start_webhook()
    prometheus = await Prometheus(cluster).start(tmp_path)
    await cluster.burst(10)
    await cluster.fills({"n1": 16, "n2": 16})
    await until(lambda: prometheus.query("sum(dra_extender_pods_bound_total) == 8"), "every bind to be scraped")
    for target in (target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])):
        expression = target["expr"].replace("$__rate_interval", "5m")
        await until(lambda expression=expression: prometheus.query(expression), expression, 20)

    (group,) = (await prometheus.get("rules"))["groups"]
    assert [(rule["name"], rule["health"]) for rule in group["rules"]] == [(rule["alert"], "ok") for rule in ALERTS]
    series = set(await prometheus.get("metadata")) | set(await prometheus.get("label/__name__/values"))
    assert set(re.findall(r"dra_extender_\w+", RULES.read_text())) <= series
    assert "pod" not in await prometheus.get("labels")
    await prometheus.raises()
    (starving,) = (rule["expr"] for rule in ALERTS if rule["alert"] == "DraExtenderWorkloadStarving")
    await until(lambda: prometheus.query(starving.replace("1800", "1")), "the two pods that are left over to starve")


async def test_alerts_rise_when_a_scheduler_bypasses_us_and_when_we_die(cluster, tmp_path):
    await cluster.cpu_nodes("n1", cpus=8)
    await cluster.gpu_node("n2")
    await cluster.start_extender(policy={"drivers": [{"name": GPU, "unhealthySelector": "true"}]})
    await cluster.start_webhook()
    prometheus = await Prometheus(cluster).start(tmp_path)
    cluster.start_scheduler(extenders=[])
    await cluster.place("claimer", claimed=8, labels={"dra-extender/mirror": "false"})
    await until(lambda: prometheus.query("dra_extender_pods_bound_total"), "the first bind to be scraped")
    await cluster.create(objects.pod("plain", 1, nodeSelector={"kubernetes.io/hostname": "n1"}))
    cluster.policy_file.write_text("nonsense")
    raised = ("Bypassed", "ForeignBinds", "NodesOvercommitted", "DevicesUnhealthy", "PolicyInvalid", "ClaimsHidden")
    await prometheus.raises(*raised)
    cluster.extender.process.kill()
    await prometheus.raises("NoLeader", "ForeignBinds")


def test_every_alert_has_a_runbook_entry():
    runbook = (chart.ROOT / "docs/operations.md").read_text()
    assert [rule["alert"] for rule in ALERTS if f"`{rule['alert']}`" not in runbook] == []
