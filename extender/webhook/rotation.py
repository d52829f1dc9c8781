"""Keeps the certificate in its Secret, the `caBundle` in step with it, and the listener on the right one."""

import asyncio
from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

import structlog

from extender.kube import api as calls
from extender.kube.api import Api
from extender.kube.errors import ApiError
from extender.tls import RotatingContext, TlsFiles
from extender.webhook import certificates
from policy.model import fields, kinds
from policy.model.fields import Json

SECRET = kinds.NODE._replace(name="Secret", plural="secrets")
CONFIGURATION = kinds.NODE._replace(
    name="MutatingWebhookConfiguration", group="admissionregistration.k8s.io", plural="mutatingwebhookconfigurations"
)
POLL_SECONDS = 5
_FIRST_POLL_SECONDS = 0.5

log = structlog.get_logger()


@dataclass
class CertificateKeeper:
    """Every replica runs one. Writes name the version that they read, so when two race, one simply tries again.

    The chart makes the Secret and the configuration empty, and we fill them. So we need no right to create either.
    While the Secret is missing, each replica keeps its certificate in memory and adds it to the `caBundle`.
    """

    api: Api
    namespace: str
    secret: str
    configuration: str
    directory: Path
    """Where the key is written, as OpenSSL loads only files."""
    now: Callable[[], datetime] = lambda: datetime.now(UTC)
    _context: RotatingContext | None = None
    _serving: certificates.KeyPair | None = None
    _data: dict[str, bytes] = field(default_factory=dict)
    """The Secret's, as we last knew it."""
    _kept: bool = True
    _trusted: bool = True

    def is_kept(self) -> bool:
        """False if the last attempt failed, or found no Secret."""
        return self._kept

    def unreadiness(self) -> str:
        return "" if self._trusted else "the API server does not trust the webhook's certificate: see its log"

    async def first(self) -> RotatingContext:
        """Waits for both objects: Helm makes the configuration after the Deployment."""
        while True:
            await self._attempt()
            if self._context:
                return self._context
            await asyncio.sleep(_FIRST_POLL_SECONDS)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self._attempt()

    async def _attempt(self) -> None:
        try:
            await self.reconcile()
        except Exception as error:
            if getattr(error, "status", 0) != 409:
                self._kept, bug = False, not isinstance(error, ApiError | OSError)
                log.warning("could not keep the certificate current", cause=str(error), exc_info=bug)

    async def reconcile(self) -> None:
        where, now = calls.path(CONFIGURATION, "", self.configuration), self.now()
        configuration = await self.api.get(where)
        clients = {
            hook["name"]: fields.section(hook, "clientConfig") for hook in fields.sections(configuration, "webhooks")
        }
        hosts = set(map(_host, clients.values()))
        if not hosts:
            raise ApiError(404, f"the {CONFIGURATION.name} {self.configuration} has no webhook")
        found = {b64decode(client.get("caBundle", "")) for client in clients.values()}
        trusted = min(found, key=len)
        self._trusted = not self._serving or self._serving.certificate in trusted
        stored = await self._update_data(hosts, now)
        bundle = certificates.ca_bundle(self._data, hosts, now)
        if not stored:
            log.error("the certificate's Secret is missing: apply the chart again to restore it", secret=self.secret)
            bundle = trusted if bundle in trusted else bundle + trusted  # Other replicas may serve the rest.
        self._serve(certificates.to_serve(self._data, hosts, now, trusted))
        if found != {bundle}:
            hooks = [{"name": name, "clientConfig": {"caBundle": b64encode(bundle).decode()}} for name in clients]
            await self.api.patch(where, {"metadata": _version_of(configuration), "webhooks": hooks}, calls.STRATEGIC)
            log.info("caBundle updated")
        self._kept, self._trusted = stored, True

    async def _update_data(self, hosts: set[str], now: datetime) -> bool:
        """False if there is no Secret. An empty one is given the certificate in use, which the API server trusts."""
        where = calls.path(SECRET, self.namespace, self.secret)
        secret = await self.api.find(where)
        stored = {key: b64decode(value or "") for key, value in fields.section(secret or {}, "data").items()}
        data = certificates.renewed(stored or self._data, hosts, now) or stored or self._data
        if secret and data != stored:
            encoded = dict.fromkeys(stored) | {key: b64encode(value).decode() for key, value in data.items()}
            await self.api.patch(where, {"metadata": _version_of(secret), "data": encoded})
            log.info("certificate issued")
        self._data = data
        return bool(secret)

    def _serve(self, pair: certificates.KeyPair) -> None:
        if pair == self._serving:
            return
        files = TlsFiles(self.directory / "tls.crt", self.directory / "tls.key")
        files.certificate.write_bytes(pair.certificate)
        files.key.write_bytes(pair.key)
        if self._context:
            self._context.reload()
        self._context, self._serving = self._context or RotatingContext(files), pair


def _host(client: Json) -> str:
    if service := fields.section(client, "service"):
        return f"{service['name']}.{service['namespace']}.svc"
    return urlsplit(fields.text(client, "url")).hostname or ""


def _version_of(obj: Json) -> Json:
    return {"resourceVersion": obj["metadata"]["resourceVersion"]}
