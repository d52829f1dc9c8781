"""Reads a kubeconfig as kubectl does, where the client library falls short: lists, plugins, impersonation."""

import asyncio
import os
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import orjson
import yaml
from kubernetes.aio.config import ConfigException
from kubernetes.aio.config.kube_config import ConfigNode, KubeConfigLoader

from policy.model import fields
from policy.model.fields import Json

_RENEW_EARLY = timedelta(minutes=5)


class Loader(KubeConfigLoader):
    """The library's own swallows a plugin's failure, and then sends requests with no credentials."""

    _user: Any
    _cluster: Any

    def __init__(self, paths: str, context: str | None) -> None:
        super().__init__(_merged(paths), context, config_base_path=None)  # type: ignore[no-untyped-call]
        self._expiry: datetime | None = None
        self._certificate: IO[str] | None = None

    @property
    def user(self) -> Json:
        return dict(self._user.value) if self._user else {}

    def impersonation(self) -> list[tuple[str, str]]:
        """The headers for `as`, `as-uid`, `as-groups` and `as-user-extra`."""
        user, extra = self.user, fields.section(self.user, "as-user-extra")
        headers = [("Impersonate-User", fields.text(user, "as")), ("Impersonate-Uid", fields.text(user, "as-uid"))]
        headers += [("Impersonate-Group", group) for group in fields.texts(user, "as-groups")]
        headers += [(f"Impersonate-Extra-{quote(key, safe='')}", v) for key in extra for v in fields.texts(extra, key)]
        return [(name, value) for name, value in headers if value]

    async def load_from_exec_plugin(self) -> bool:
        if not self.user.get("exec"):
            return False
        if self._expiry and datetime.now(UTC) + _RENEW_EARLY < self._expiry:
            return True
        status = await self._run_plugin(fields.section(self.user, "exec"))
        if expiry := fields.text(status, "expirationTimestamp"):
            self._expiry = datetime.fromisoformat(expiry)
        if token := fields.text(status, "token"):
            self.token = f"Bearer {token}"
        if status.get("clientCertificateData"):
            self._certificate = tempfile.NamedTemporaryFile("w")  # noqa: SIM115  It lasts as long as we do.
            print(
                status["clientCertificateData"], status["clientKeyData"], sep="\n", file=self._certificate, flush=True
            )
            self.cert_file = self.key_file = self._certificate.name
        return True

    async def _run_plugin(self, plugin: Json) -> Json:
        """It shares our standard error, and our terminal if there is one, for its messages and prompts."""
        command = fields.required(plugin, "command")
        if os.sep in command:
            command = str(Path(self._user.path).absolute().parent / command)
        mode = fields.text(plugin, "interactiveMode")
        interactive = mode != "Never" and sys.stdin is not None and sys.stdin.isatty()
        if mode == "Always" and not interactive:
            raise ConfigException(f"the exec plugin {command} needs a terminal")
        spec: Json = {"interactive": interactive}
        if plugin.get("provideClusterInfo"):
            spec["cluster"] = self._cluster_info()
        request = {"apiVersion": fields.required(plugin, "apiVersion"), "kind": "ExecCredential", "spec": spec}
        added = {fields.text(item, "name"): fields.text(item, "value") for item in fields.sections(plugin, "env")}
        try:
            process = await asyncio.create_subprocess_exec(
                command,
                *fields.texts(plugin, "args"),
                env=os.environ | added | {"KUBERNETES_EXEC_INFO": orjson.dumps(request).decode()},
                stdin=None if interactive else asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
            )
        except OSError as error:
            hint = fields.text(plugin, "installHint")
            raise ConfigException(f"cannot run the exec plugin {command}: {error.strerror}. {hint}") from None
        answer, _ = await process.communicate()
        if process.returncode:
            raise ConfigException(f"the exec plugin {command} failed with exit status {process.returncode}")
        return _status_of(answer, command)

    def _cluster_info(self) -> Json:
        cluster: Json = self._cluster.value
        own = [e for e in fields.sections(cluster, "extensions") if e["name"] == "client.authentication.k8s.io/exec"]
        info = {key: value for key, value in cluster.items() if key != "extensions"}
        return info | {"config": own[0].get("extension") if own else None}


def _merged(paths: str) -> Any:
    """The first file to set a key wins. Each entry remembers its file, which its relative paths start from."""
    merged: Json = {"current-context": "", "clusters": [], "contexts": [], "users": []}
    for path in filter(Path.is_file, (Path(part).expanduser() for part in paths.split(os.pathsep) if part)):
        config = yaml.safe_load(path.read_bytes()) or {}
        merged["current-context"] = merged["current-context"] or config.get("current-context") or ""
        for key in ("clusters", "contexts", "users"):
            known = {entry["name"] for entry in merged[key]}
            new = [entry for entry in config.get(key) or () if entry["name"] not in known]
            merged[key] += [ConfigNode(key, entry, str(path)) for entry in new]
    return ConfigNode(paths, merged, paths)


def _status_of(answer: bytes, command: str) -> Json:
    """The answer is never quoted, as it may hold a token."""
    try:
        status: Any = orjson.loads(answer)["status"]
        if status.get("token") or (status["clientCertificateData"] and status["clientKeyData"]):
            return dict(status)
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise ConfigException(f"the exec plugin {command} printed no ExecCredential with a token or a certificate")
