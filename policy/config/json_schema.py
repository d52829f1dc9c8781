"""The policy file's shape as a JSON Schema, for the chart. It cannot check CEL, or one value against another."""

from typing import Any

from policy.config import schema

_SPELLED = {"integer": r"^[0-9]+$", "boolean": r"^(true|false|yes|no|on|off|True|False)$"}


def of_policy_file() -> Any:
    document = schema.PolicyFile.model_json_schema()
    return _lenient(document, document.pop("$defs"))


def _lenient(node: Any, definitions: dict[str, Any]) -> Any:
    """Without references, and as forgiving as the file: a key may be empty, and `4` is `"4"`."""
    if isinstance(node, list):
        return [_lenient(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    node = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    if node.get("anyOf", [])[1:] == [{"type": "null"}]:
        return _lenient(node["anyOf"][0], definitions)
    kept = {k: _lenient(v, definitions) for k, v in node.items() if k not in ("title", "description", "default")}
    if isinstance(kind := kept.get("type"), str):
        also = ["number"] if kind == "string" else ["string"] if kind in _SPELLED else []
        kept |= {"type": [kind, *also, "null"]} | ({"pattern": _SPELLED[kind]} if kind in _SPELLED else {})
    return kept | ({"enum": [*kept["enum"], None]} if "enum" in kept else {})
