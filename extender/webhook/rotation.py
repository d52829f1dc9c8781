"""Keeps the certificate in its Secret, the `caBundle` in step with it, and the listener on the right one."""

import asyncio
from base64 import b64decode, b64encode
from collections.abc import Callable
from dataclasses import dataclass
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
        except ApiError as error:
            if error.status != 409:
                log.warning("could not keep the certificate current", cause=str(error))

    async def reconcile(self) -> None:
        where, now = calls.path(CONFIGURATION, "", self.configuration), self.now()
        configuration = await self.api.get(where)
        clients = {
            hook["name"]: fields.section(hook, "clientConfig") for hook in fields.sections(configuration, "webhooks")
        }
        hosts = set(map(_host, clients.values()))
        if not hosts:
            raise ApiError(404, f"the {CONFIGURATION.name} {self.configuration} has no webhook")
        secret = await self._current_secret(hosts, now)
        bundle, found = (
            certificates.ca_bundle(secret, hosts, now),
            {b64decode(c.get("caBundle", "")) for c in clients.values()},
        )
        self._serve(certificates.to_serve(secret, hosts, now, trusted=min(found, key=len)))
        if found != {bundle}:
            hooks = [{"name": name, "clientConfig": {"caBundle": b64encode(bundle).decode()}} for name in clients]
            await self.api.patch(where, {"metadata": _version_of(configuration), "webhooks": hooks}, calls.STRATEGIC)
            log.info("caBundle updated")

    async def _current_secret(self, hosts: set[str], now: datetime) -> dict[str, bytes]:
        where = calls.path(SECRET, self.namespace, self.secret)
        secret = await self.api.get(where)
        data = {key: b64decode(value or "") for key, value in fields.section(secret, "data").items()}
        if renewed := certificates.renewed(data, hosts, now):
            encoded = dict.fromkeys(data) | {key: b64encode(value).decode() for key, value in renewed.items()}
            await self.api.patch(where, {"metadata": _version_of(secret), "data": encoded})
            log.info("certificate issued")
        return renewed or data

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
