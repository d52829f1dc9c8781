"""TLS for a listener, with certificates that may be rotated while we run."""

import ssl
from pathlib import Path
from typing import NamedTuple


class TlsFiles(NamedTuple):
    """The paths of a certificate, its key, and the CA that signs clients if they need a certificate too."""

    certificate: Path
    key: Path
    client_ca: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return [path for path in self if path]


class RotatingContext:
    """A server's TLS context whose files can be loaded again.

    Each handshake is handed over to the context that was loaded last.
    """

    def __init__(self, files: TlsFiles) -> None:
        self.files = files
        self._current = self.listening = self._load()
        self.listening.sni_callback = self._hand_over

    def reload(self) -> None:
        """Raises OSError, and keeps the old certificates, if the files do not fit together."""
        self._current = self._load()

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=self.files.client_ca)
        context.load_cert_chain(self.files.certificate, self.files.key)
        if self.files.client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
        # A resumed session would outlive the removal of its CA.
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.num_tickets = 0
        return context

    def _hand_over(self, connection: ssl.SSLObject | ssl.SSLSocket, name: str | None, context: object) -> None:
        connection.context = self._current
