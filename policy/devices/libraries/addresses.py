"""The IP and CIDR functions."""

import ipaddress
import re
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface
from typing import Any

from cel_expr_python import cel

from policy.devices.values import VALUE, Invalid, Value, accepts, declare, spelling_of

Address = IPv4Address | IPv6Address
Prefix = IPv4Interface | IPv6Interface

_LENGTH = re.compile(r"0|[1-9][0-9]{0,2}")
_BROADCAST = IPv4Address("255.255.255.255")
_LINK_LOCAL_GROUPS = ipaddress.ip_network("224.0.0.0/24")


def _address(given: Any) -> Address:
    """Kubernetes allows neither a zone nor an IPv4 address mapped into IPv6."""
    text = spelling_of(given, "ip")
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        raise Invalid(f"{text!r} is not an IP address") from None
    if isinstance(address, IPv6Address) and (address.scope_id or address.ipv4_mapped):
        raise Invalid(f"{text!r} has a zone, or maps an IPv4 address")
    return address


def _prefix(given: Any) -> Prefix:
    text = spelling_of(given, "cidr")
    host, _, length = text.partition("/")
    address = _address(host)
    if not _LENGTH.fullmatch(length) or int(length) > address.max_prefixlen:
        raise Invalid(f"{text!r} is not a CIDR")
    return ipaddress.ip_interface(text)


def _ip(address: Address) -> Any:
    return Value(kind="ip", spelling=str(address))


def _cidr(prefix: object) -> Any:
    return Value(kind="cidr", spelling=str(prefix))


def _contains(outer: Any, inner: Any) -> bool:
    network, other = _prefix(outer).network, _prefix(inner).network
    return other.network_address in network and other.prefixlen >= network.prefixlen


def _is_link_local_multicast(address: Address) -> bool:
    return address in _LINK_LOCAL_GROUPS if address.version == 4 else int(address) >> 112 & 0xFF0F == 0xFF02


def _is_global_unicast(address: Address) -> bool:
    """As in Go, where private addresses count too."""
    special = address.is_unspecified or address.is_loopback or address.is_multicast or address.is_link_local
    return not special and address != _BROADCAST


def functions() -> list[Any]:
    types, text, one = cel.Type, [cel.Type.STRING], [VALUE]
    either = ([VALUE, VALUE], [VALUE, types.STRING])
    parse = cel.Overload("k8s_ip_parse", VALUE, text, is_member=False, impl=lambda s: _ip(_address(s)))
    of_cidr = cel.Overload("k8s_ip_of_cidr", VALUE, one, is_member=True, impl=lambda c: _ip(_prefix(c).ip))
    return [
        cel.FunctionDecl("ip", [parse, of_cidr]),
        declare("isIP", types.BOOL, accepts(_address), text, member=False),
        declare("ip.isCanonical", types.BOOL, lambda s: str(_address(s)) == s, text, member=False),
        declare("family", types.INT, lambda a: _address(a).version, one),
        declare("isUnspecified", types.BOOL, lambda a: _address(a).is_unspecified, one),
        declare("isLoopback", types.BOOL, lambda a: _address(a).is_loopback, one),
        declare("isLinkLocalUnicast", types.BOOL, lambda a: _address(a).is_link_local, one),
        declare("isLinkLocalMulticast", types.BOOL, lambda a: _is_link_local_multicast(_address(a)), one),
        declare("isGlobalUnicast", types.BOOL, lambda a: _is_global_unicast(_address(a)), one),
        declare("cidr", VALUE, lambda s: _cidr(_prefix(s)), text, member=False),
        declare("isCIDR", types.BOOL, accepts(_prefix), text, member=False),
        declare("containsIP", types.BOOL, lambda c, a: _address(a) in _prefix(c).network, *either),
        declare("containsCIDR", types.BOOL, _contains, *either),
        declare("masked", VALUE, lambda c: _cidr(_prefix(c).network), one),
        declare("prefixLength", types.INT, lambda c: _prefix(c).network.prefixlen, one),
    ]
