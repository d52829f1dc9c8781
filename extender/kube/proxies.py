"""Reaches the API server through the proxy that kubectl would use."""

import ipaddress
import urllib.request
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from aiohttp_socks import ProxyConnector
from kubernetes.aio.client.rest import RESTClientObject


class Client(RESTClientObject):
    """The library's own knows neither SOCKS nor CIDRs in NO_PROXY, and looks for proxies in a thread on every call."""

    def __init__(self, configuration: Any) -> None:
        configuration.client_session_kwargs = {"trust_env": False}
        super().__init__(configuration)
        url = configuration.proxy or _from_environment(configuration.host)
        self._socks = url.replace("socks5h://", "socks5://", 1) if url.startswith("socks5") else ""
        self.proxy = None if self._socks else url or None

    def _create_connector(self) -> aiohttp.TCPConnector:
        if not self._socks:
            return super()._create_connector()
        return ProxyConnector.from_url(self._socks, rdns=True, limit=self.maxsize, ssl=self.ssl_context)


def _from_environment(server: str) -> str:
    proxies, parts = urllib.request.getproxies_environment(), urlsplit(server)
    for entry in proxies.get("no", "").split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(parts.hostname or "") in ipaddress.ip_network(entry.strip(), strict=False):
                return ""
    url = "" if urllib.request.proxy_bypass(parts.netloc) else proxies.get(parts.scheme, "")
    return url if "://" in url or not url else f"http://{url}"
