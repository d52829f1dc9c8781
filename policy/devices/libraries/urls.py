"""The URL functions."""

import re
from typing import Any
from urllib.parse import SplitResult, parse_qs, quote, unquote, urlsplit

from cel_expr_python import cel

from policy.devices.values import VALUE, Invalid, Value, accepts, declare, spelling_of

_ABSOLUTE = re.compile(r"/|[A-Za-z][A-Za-z0-9+.-]*:|\*$")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_BAD_ESCAPE = re.compile(r"%(?![0-9A-Fa-f]{2})")
_HOST = re.compile(r"(?:\[(?P<bracketed>[^\]]*)\]|(?P<plain>[^\s\\^`{|}\[:]*))(?::(?P<port>[0-9]*))?")
_ESCAPED_PATH = re.compile(r"[A-Za-z0-9._~!$&'()*+,;=:@/%\[\]-]*")


def parse(given: Any) -> SplitResult:
    """Go's ParseRequestURI, which takes an absolute URL or an absolute path."""
    text = spelling_of(given, "url")
    if _ABSOLUTE.match(text) and not _CONTROL.search(text):
        parts = urlsplit(text)
        if _HOST.fullmatch(_host(parts)) and not _BAD_ESCAPE.search(parts.netloc + parts.path):
            return parts
    raise Invalid(f"{text!r} is not a URL")


def _url(text: str) -> Any:
    return Value(kind="url", spelling=parse(text).geturl())


def _host(parts: SplitResult) -> str:
    return parts.netloc.rpartition("@")[2]


def _host_part(url: Any, *groups: str) -> str:
    """`urlsplit` would put the name in lower case."""
    match = _HOST.fullmatch(_host(parse(url)))
    return "".join(match[group] or "" for group in groups) if match else ""


def _escaped_path(url: Any) -> str:
    path = parse(url).path
    if not path.startswith("/"):  # An opaque URL, such as mailto:a@b.
        return ""
    return path if _ESCAPED_PATH.fullmatch(path) else quote(unquote(path), safe="$&+,/:;=@")


def functions() -> list[Any]:
    types, one = cel.Type, [VALUE]
    return [
        declare("url", VALUE, _url, [types.STRING], member=False),
        declare("isURL", types.BOOL, accepts(parse), [types.STRING], member=False),
        declare("getScheme", types.STRING, lambda url: parse(url).scheme, one),
        declare("getHost", types.STRING, lambda url: _host(parse(url)), one),
        declare("getHostname", types.STRING, lambda url: _host_part(url, "bracketed", "plain"), one),
        declare("getPort", types.STRING, lambda url: _host_part(url, "port"), one),
        declare("getEscapedPath", types.STRING, _escaped_path, one),
        declare("getQuery", types.DYN, lambda url: parse_qs(parse(url).query, keep_blank_values=True), one),
    ]
