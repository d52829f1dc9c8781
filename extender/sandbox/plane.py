"""etcd, kube-apiserver, kube-controller-manager and any number of schedulers and extenders."""

import base64
import json
import secrets
import shutil
import ssl
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self

import trustme

from extender.sandbox import binaries, processes
from extender.sandbox.processes import Process
from policy.model.fields import Json
from policy.queue import backoff

_CONTROLLERS = ("resourceclaim", "garbage-collector", "disruption", "resourcequota", "namespace")
"""Not the node lifecycle controller or pod GC, which would act on nodes that have no kubelet."""
_QPS = 2000


class Extender(NamedTuple):
    """A running `dra-extender serve` or `webhook`, and its two addresses."""

    process: Process
    url: str
    metrics_url: str

    def wait_until_ready(self, seconds: float = 120) -> None:
        self.process.wait_for(f"{self.metrics_url}/readyz", seconds=seconds)


class Sandbox:
    """A control plane on loopback, as a context manager. Nodes are only API objects, so bound pods never run."""

    def __init__(
        self,
        version: str = binaries.DEFAULT_VERSION,
        gates: str = "",
        apiserver_flags: Sequence[str] = (),
        controllers: Sequence[str] = (),
    ) -> None:
        """`gates` is as for `--feature-gates`, and goes to every component. `controllers` are run besides the usual."""
        self.bin = binaries.control_plane(version)
        self._gates = [f"--feature-gates={gates}"] if gates else []
        self._apiserver_flags = apiserver_flags
        self._controllers = (*_CONTROLLERS, *controllers)
        self._cleanup = ExitStack()
        self._serial = count()

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def port(self) -> int:
        port, marker = processes.claim_port()
        self._cleanup.enter_context(marker)
        return port

    def spawn(self, name: str, argv: Sequence[str | Path], env: Mapping[str, str] | None = None) -> Process:
        process = Process([str(part) for part in argv], self.directory / f"{name}-{next(self._serial)}.log", env)
        self._cleanup.callback(process.kill)
        return process

    def write(self, name: str, content: str) -> Path:
        path = self.directory / f"{next(self._serial)}-{name}"
        path.write_text(content)
        return path

    def write_kubeconfig(self, user: Json | None = None, server: str = "", namespace: str = "default") -> Path:
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [
                {
                    "name": "s",
                    "cluster": {"server": server or self.url, "certificate-authority": str(self.ca)},
                }
            ],
            "users": [{"name": "s", "user": {"token": self.token} if user is None else user}],
            "contexts": [{"name": "s", "context": {"cluster": "s", "user": "s", "namespace": namespace}}],
            "current-context": "s",
        }
        return self.write("kubeconfig", json.dumps(config))

    def certified(self, user: str) -> Json:
        """A kubeconfig's user, with its certificate embedded as kubeadm does it."""
        issued = self.authority.issue_cert("localhost", common_name=user)
        parts = {"certificate": issued.cert_chain_pems[0], "key": issued.private_key_pem}
        return {f"client-{name}-data": base64.b64encode(pem.bytes()).decode() for name, pem in parts.items()}

    def start_scheduler(self, configuration: Json, kubeconfig: Path | None = None, gates: str = "") -> Process:
        """One that calls an extender gets the gate that the chart would give it, unless `gates` replaces that."""
        connection = {"kubeconfig": str(kubeconfig or self.kubeconfig), "qps": _QPS, "burst": _QPS}
        connection |= configuration.get("clientConnection", {})
        path = self.write("scheduler.json", json.dumps(configuration | {"clientConnection": connection}))
        resting = [f"--feature-gates={gates or backoff.FEATURE_GATES}"] if configuration.get("extenders") else []
        return self.spawn(
            "kube-scheduler",
            [self.bin / "kube-scheduler", f"--config={path}", "--secure-port=0", *self._gates, *resting],
        )

    def start_extender(self, *flags: str | Path, kubeconfig: Path | None = None) -> Extender:
        """Does not wait for it to be ready."""
        return self._start_command("serve", "http", flags, kubeconfig)

    def start_webhook(self, *flags: str | Path, kubeconfig: Path | None = None) -> Extender:
        """Unless it is to make its own, it gets a certificate from the sandbox's CA. Nothing calls it yet."""
        if "--tls-secret" not in flags:
            issued = self.authority.issue_cert("127.0.0.1")
            pem = self.write("webhook.pem", issued.private_key_and_cert_chain_pem.bytes().decode())
            flags = ("--tls-cert", pem, "--tls-key", pem, *flags)
        return self._start_command("webhook", "https", flags, kubeconfig)

    def _start_command(self, name: str, scheme: str, flags: Sequence[str | Path], kubeconfig: Path | None) -> Extender:
        listen, metrics = (f"127.0.0.1:{self.port()}" for _ in range(2))
        argv: list[str | Path] = [sys.executable, "-P", "-m", "extender", name, "--listen", listen]
        argv += ["--metrics-listen", metrics, "--kubeconfig", kubeconfig or self.kubeconfig, *flags]
        return Extender(self.spawn("dra-extender", argv), f"{scheme}://{listen}", f"http://{metrics}")

    def wait_for_apiserver(self, seconds: float = 120) -> None:
        self.apiserver.wait_for(f"{self.url}/readyz", ssl.create_default_context(cafile=self.ca), seconds)

    def _start(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="dra-extender-"))
        self._cleanup.callback(shutil.rmtree, self.directory, ignore_errors=True)
        self._start_etcd()
        self._start_apiserver()
        self._start_controller_manager()

    def _start_etcd(self) -> None:
        self.etcd_url, peer = (f"http://127.0.0.1:{self.port()}" for _ in range(2))
        self.etcd = self.spawn(
            "etcd",
            [
                self.bin / "etcd",
                f"--data-dir={self.directory / 'etcd'}",
                f"--listen-client-urls={self.etcd_url}",
                f"--advertise-client-urls={self.etcd_url}",
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                f"--initial-cluster=default={peer}",
                f"--quota-backend-bytes={8 * 2**30}",
                "--unsafe-no-fsync",
            ],
        )
        self.etcd.wait_for(f"{self.etcd_url}/health")

    def _start_controller_manager(self) -> None:
        self.controller_manager = self.spawn(
            "kube-controller-manager",
            [
                self.bin / "kube-controller-manager",
                f"--kubeconfig={self.kubeconfig}",
                f"--controllers={','.join(f'{name}-controller' for name in self._controllers)}",
                "--leader-elect=false",
                "--secure-port=0",
                f"--kube-api-qps={_QPS}",
                f"--kube-api-burst={_QPS}",
                *self._gates,
            ],
        )

    def _start_apiserver(self) -> None:
        self.authority = trustme.CA()
        serving = self.authority.issue_cert("127.0.0.1", "localhost")
        self.ca = self.write("ca.pem", self.authority.cert_pem.bytes().decode())
        certificate = self.write("server.pem", serving.cert_chain_pems[0].bytes().decode())
        key = self.write("server.key", serving.private_key_pem.bytes().decode())
        self.token = secrets.token_hex(16)
        port = self.port()
        self.url = f"https://127.0.0.1:{port}"
        self.kubeconfig = self.write_kubeconfig()
        self.apiserver = self.spawn(
            "kube-apiserver",
            [
                self.bin / "kube-apiserver",
                f"--etcd-servers={self.etcd_url}",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                f"--secure-port={port}",
                f"--tls-cert-file={certificate}",
                f"--tls-private-key-file={key}",
                f"--token-auth-file={self.write('tokens.csv', f'{self.token},admin,admin,system:masters')}",
                f"--client-ca-file={self.ca}",
                "--authorization-mode=RBAC",
                f"--service-account-key-file={key}",
                f"--service-account-signing-key-file={key}",
                "--service-account-issuer=https://kubernetes.default.svc",
                "--service-cluster-ip-range=10.0.0.0/24",
                "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
                "--endpoint-reconciler-type=none",
                *self._gates,
                *self._apiserver_flags,
            ],
        )
        self.wait_for_apiserver()
