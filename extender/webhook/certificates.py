"""The webhook's own certificate: when to make one, which to serve, and which to have the API server trust.

Each is self-signed, so there is no CA key to guard. All replicas share the Secret that holds them.
"""

import ipaddress
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID

LIFETIME = timedelta(days=365)
RENEW_BEFORE = timedelta(days=120)
OVERLAP = timedelta(minutes=1)
"""How long a new certificate is trusted before it is served, so that every API server has heard of it."""
_BACKDATED = timedelta(hours=1)
_PREFIXES = ("tls", "previous")


class KeyPair(NamedTuple):
    """A certificate and its key, as PEM."""

    certificate: bytes
    key: bytes


def renewed(secret: Mapping[str, bytes], hosts: Collection[str], now: datetime) -> dict[str, bytes] | None:
    """The Secret's new data, or None if its certificate is good for a while yet."""
    usable = _usable(secret, hosts, now)
    if usable and usable[0][1].not_valid_after_utc - now > RENEW_BEFORE:
        return None
    pairs = [_issue(hosts, now), *(pair for pair, _ in usable[:1])]
    return {
        f"{p}.{part}": pem
        for p, pair in zip(_PREFIXES, pairs, strict=False)
        for part, pem in zip(("crt", "key"), pair, strict=True)
    }


def ca_bundle(secret: Mapping[str, bytes], hosts: Collection[str], now: datetime) -> bytes:
    return b"".join(pair.certificate for pair, _ in _usable(secret, hosts, now))


def to_serve(secret: Mapping[str, bytes], hosts: Collection[str], now: datetime, trusted: bytes) -> KeyPair:
    """The newest that the API servers trust, or else the oldest. `trusted` is the caBundle as we found it."""
    usable = _usable(secret, hosts, now)
    settled = (p for p, c in usable if p.certificate in trusted and now - c.not_valid_before_utc > _BACKDATED + OVERLAP)
    return next(settled, usable[-1][0])


def _usable(
    secret: Mapping[str, bytes], hosts: Collection[str], now: datetime
) -> list[tuple[KeyPair, x509.Certificate]]:
    """The newest first. One that is damaged, expired or for other names is left out, and so is replaced.

    Each is encoded anew, so that OpenSSL and the API server get only the part that we have checked.
    """
    usable = []
    for prefix in _PREFIXES:
        with suppress(Exception):  # The library's errors share no base class.
            certificate = x509.load_pem_x509_certificate(secret[f"{prefix}.crt"])
            key = serialization.load_pem_private_key(secret[f"{prefix}.key"], None)
            names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
            matches = key.public_key() == certificate.public_key()
            if matches and now < certificate.not_valid_after_utc and set(map(_name, hosts)) <= set(names):
                usable.append((_encoded(certificate, key), certificate))
    return usable


def _issue(hosts: Collection[str], now: datetime) -> KeyPair:
    key, serial = ec.generate_private_key(ec.SECP256R1()), x509.random_serial_number()
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"dra-extender-webhook-{serial % 2**32:08x}")])
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), serial, now - _BACKDATED, now + LIFETIME)
        .add_extension(x509.SubjectAlternativeName([_name(host) for host in sorted(hosts)]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    return _encoded(certificate, key)


def _encoded(certificate: x509.Certificate, key: PrivateKeyTypes) -> KeyPair:
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return KeyPair(certificate.public_bytes(pem), private)


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
