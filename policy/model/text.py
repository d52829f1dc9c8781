"""Makes users' text safe to show."""

import json
import re

_NOT_ASCII = re.compile(r"[^\n -~]")


def printable(text: str) -> str:
    """With control, bidirectional and other invisible characters written as Python escapes."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def printable_json(document: object) -> str:
    """Indented JSON with those characters written as JSON escapes, so that it parses to the same values."""
    encoded = json.dumps(document, indent=2, ensure_ascii=False)
    return _NOT_ASCII.sub(lambda found: found[0] if found[0].isprintable() else _escape(found[0]), encoded)


def _escape(character: str) -> str:
    return "\\u007f" if character == "\x7f" else json.dumps(character)[1:-1]
