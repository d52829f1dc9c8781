"""Whoever reaches bind can place any pod, and anyone in the cluster can reach the metrics."""

import re
import ssl
from itertools import product

import aiohttp
import pytest
import trustme
import yaml
from click.testing import CliRunner

from extender.cli.main import main
from extender.sandbox import objects
from extender.sandbox.client import until
from tests.support.cluster import GPU


class Pki:
    def __init__(self, directory):
        self.authority, self.directory = trustme.CA(), directory
        self.authority.cert_pem.write_to_path(directory / "ca.pem")
        self.client = self.authority.issue_cert("scheduler")
        for name, issued in (("server", self.authority.issue_cert("127.0.0.1")), ("client", self.client)):
            issued.cert_chain_pems[0].write_to_path(directory / f"{name}.pem")
            issued.private_key_pem.write_to_path(directory / f"{name}.key")

    def context(self, client):
        context = ssl.create_default_context()
        self.authority.configure_trust(context)
        if client:
            client.configure_cert(context)
        return context


async def admits(url, context):
    try:
        async with aiohttp.ClientSession() as session, session.get(f"{url}/healthz", ssl=context) as response:
            return response.status == 200
    except aiohttp.ClientError:
        return False


async def test_mutual_tls_with_the_real_scheduler_and_rotation(cluster, tmp_path):
    old = Pki(tmp_path)
    flags = {"--tls-cert": "server.pem", "--tls-key": "server.key", "--tls-client-ca": "ca.pem"}
    extender = await cluster.start_extender(*(f"{flag}={tmp_path / name}" for flag, name in flags.items()))
    url = extender.url.replace("http:", "https:")
    flags = {"--tls-cert": "client.pem", "--tls-key": "client.key", "--tls-ca": "ca.pem"}
    command = ["scheduler-config", f"--url={url}", "--scheduler-name=dra-extender", "--no-leader-elect"]
    printed = CliRunner().invoke(main, [*command, *(f"{flag}={tmp_path / name}" for flag, name in flags.items())])
    cluster.start_scheduler(config=yaml.safe_load(printed.output))
    await cluster.cpu_nodes("n1")
    await cluster.place("p", claimed=2)
    assert await cluster.metric("binds_total", result="bound") == 1

    stranger = trustme.CA().issue_cert("scheduler")
    assert [await admits(url, old.context(client)) for client in (old.client, None, stranger)] == [True, False, False]
    assert not await admits(extender.url, True)

    new = Pki(tmp_path)
    await until(lambda: admits(url, new.context(new.client)), "the new certificates")
    assert not await admits(url, new.context(old.client))
    (tmp_path / "server.key").write_text("half a file")
    await cluster.logged("the TLS files are bad")
    assert await admits(url, new.context(new.client))


@pytest.mark.parametrize("address", [":8888", "0.0.0.0:8888", "[::]:8888"])
async def test_beyond_loopback_it_refuses_to_start_without_tls_or_the_insecure_flag(cluster, address):
    code, _, error = await cluster.cli("serve", f"--listen={address}")
    assert (code, "--insecure-listen" in error) == (2, True)


@pytest.mark.gates("health")
async def test_the_metrics_port_shows_no_name_of_a_tenants_but_its_namespace(cluster):
    await cluster.cpu_nodes("n1", cpus=4)
    await cluster.gpu_node("n2")
    await cluster.start()
    await cluster.start_webhook("--scheduler-name=dra-extender", namespace="")
    await cluster.create(objects.claim("private-claim", objects.request(GPU), namespace="team"))
    private = {"namespace": "team", "labels": {"private": "private"}}
    await cluster.report(await cluster.place("private-pod", claims=["private-claim"], **private), "Unhealthy")
    await cluster.add("private-waiting", 99, claimed=1, **private)
    await cluster.rejected("private-waiting", "", "team")
    await cluster.add("private-missing", templates=["private-template"], **private)
    await cluster.add("private-other", 1, scheduler="private-scheduler", nodeName="n1", **private)
    extender = cluster.extenders[0]
    await cluster.reaches("node_requested", 1, extender, node="n1", resource="cpu")
    await cluster.reaches("broken_device", 1, extender)
    for process, page in product(cluster.extenders, ("metrics", "readyz", "healthz")):
        async with cluster.http.get(f"{process.metrics_url}/{page}") as response:
            named = re.findall(".*(?:private|team).*", await response.text())
            assert [line for line in named if "private" in line or "_namespace_devices{" not in line] == []


async def test_the_metrics_port_serves_no_verb(cluster):
    extender = await cluster.start_extender()
    for verb in ("filter", "prioritize", "bind", "preempt"):
        async with cluster.http.post(f"{extender.metrics_url}/{verb}", json={}) as response:
            assert response.status == 404
