"""Finds the API server and our credentials, and keeps them fresh."""

import os
from dataclasses import dataclass
from pathlib import Path

from kubernetes.aio import config
from kubernetes.aio.client.configuration import Configuration

from extender.kube.kubeconfig import Loader

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class CredentialsError(Exception):
    """The kubeconfig or service account cannot be used."""


@dataclass
class Credentials:
    """The API server's address, and our identity there."""

    kubeconfig: str | None
    """None inside a pod."""
    configuration: Configuration
    namespace: str = "default"
    _loader: Loader | None = None
    context: str | None = None
    """None is the kubeconfig's current context."""
    impersonation: tuple[tuple[str, str], ...] = ()
    """Headers for every request."""

    async def load(self) -> None:
        """Reads everything afresh, and runs an exec plugin even if its last token has not expired."""
        if self.kubeconfig is None:
            try:
                config.load_incluster_config(self.configuration, try_refresh_token=False)
                self.namespace = _OWN_NAMESPACE.read_text().strip()
            except (config.ConfigException, OSError) as error:
                raise CredentialsError(f"cannot use the pod's service account: {error}") from None
            return
        try:
            loader = Loader(self.kubeconfig, self.context)
            await loader.load_and_set(self.configuration)
            self._loader, self.impersonation = loader, tuple(loader.impersonation())
            self.namespace = loader.current_context["context"].get("namespace") or "default"
        except Exception as error:  # The loader checks little, so bad content can raise anything.
            # A YAML error quotes the line at fault, which may hold a token.
            known = isinstance(error, config.ConfigException | OSError)
            cause = str(error) if known else "it is not a valid kubeconfig"
            raise CredentialsError(f"cannot use kubeconfig {self.kubeconfig}: {cause}") from None

    async def refresh(self) -> None:
        """Reads token files again, and runs an exec plugin whose token is about to expire."""
        if not self._loader:
            return await self.load()
        try:
            await self._loader.load_and_set(self.configuration)
        except Exception:
            await self.load()


async def find(kubeconfig: str | None, context: str | None = None) -> Credentials:
    """The given file, else $KUBECONFIG, else the pod's service account, else ~/.kube/config."""
    path = kubeconfig or os.environ.get("KUBECONFIG")
    if not path and (context or "KUBERNETES_SERVICE_HOST" not in os.environ):
        path = str(Path.home() / ".kube" / "config")
    if path and not any(Path(part).expanduser().is_file() for part in path.split(os.pathsep)):
        raise CredentialsError(f"there is no kubeconfig at {path}")
    credentials = Credentials(path or None, Configuration(), context=context)
    await credentials.load()
    return credentials
