"""The commands reach the cluster that kubectl would, in the way that it would."""

import asyncio
import json
import os

import pytest

from extender.kube import api as calls
from extender.kube import listing
from extender.kube.errors import ApiError
from extender.sandbox import objects
from policy.model import kinds
from tests.support import isolation
from tests.support import proxy as faults
from tests.support.cluster import LABEL


async def test_the_first_file_of_a_list_wins_and_an_empty_one_is_passed_over(cluster, tmp_path):
    real = json.loads(cluster.sandbox.write_kubeconfig(namespace="first").read_text())
    later = json.loads(cluster.sandbox.write_kubeconfig(namespace="later").read_text())
    later["contexts"].append(later["contexts"][0] | {"name": "production"})
    files = {
        "empty": "",
        "unset": {"current-context": ""},
        "real": real,
        "later": later | {"current-context": "production"},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content and json.dumps(content))
    async with calls.connect(os.pathsep.join(str(tmp_path / name) for name in ("absent", *files))) as api:
        assert (api.namespace, "minor" in await api.get("/version")) == ("first", True)


async def test_a_throttled_call_is_made_again_and_a_list_goes_on_from_its_page(cluster):
    await cluster.create_all(objects.node(f"n{n}", labels=LABEL) for n in range(listing.FIRST_PAGE_SIZE + 1))
    proxy, throttled = await cluster.proxy(), faults.status(429, **{"Retry-After": "1"})
    proxy.on("GET", "/version", throttled)
    kubeconfig = cluster.sandbox.write_kubeconfig(server=proxy.tls_url)
    assert (await cluster.cli("nodes", kubeconfig=kubeconfig))[0] == 0
    rule = proxy.on("GET", "/nodes.*continue", throttled)
    async with calls.connect(str(kubeconfig)) as api:
        api.waits_when_throttled = False
        sizes = [len(page["items"]) async for page in listing.pages(api, calls.path(kinds.NODE))]
    assert (sizes, rule.hits) == ([listing.FIRST_PAGE_SIZE, 1], 1)


@pytest.mark.parametrize(
    ("exempt", "direct"), [("10.0.0.0/8, 127.0.0.0/8", True), ("127.0.0.1", True), ("10.0.0.0/8", False)]
)
async def test_no_proxy_may_hold_cidrs(cluster, monkeypatch, exempt, direct):
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{cluster.sandbox.port()}")
    monkeypatch.setenv("no_proxy", exempt)
    async with calls.connect(str(cluster.sandbox.kubeconfig)) as api:
        (answer,) = await asyncio.gather(api.get("/version"), return_exceptions=True)
    assert isinstance(answer, dict if direct else ApiError)


async def test_a_proxy_url_may_be_socks5(cluster, tmp_path):
    ports = []

    async def socks(reader, writer):
        await reader.readexactly((await reader.readexactly(2))[1])
        writer.write(b"\x05\x00")
        ports.append(int.from_bytes((await reader.readexactly(10))[8:]))
        writer.write(b"\x05\x00\x00\x01" + bytes(6))
        await isolation.relay(lambda: asyncio.open_connection("127.0.0.1", ports[-1]))(reader, writer)

    server, config = await asyncio.start_server(socks, "127.0.0.1"), json.loads(cluster.sandbox.kubeconfig.read_text())
    config["clusters"][0]["cluster"]["proxy-url"] = f"socks5://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    (path := tmp_path / "kubeconfig").write_text(json.dumps(config))
    assert ((await cluster.cli("nodes", kubeconfig=path))[0], bool(ports)) == (0, True)
    server.close()
    code, _, error = await cluster.cli("nodes", kubeconfig=path)
    assert (code, "cannot reach the API server" in error) == (2, True)
