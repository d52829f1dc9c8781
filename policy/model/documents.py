"""Reads YAML and JSON as people write it."""

import json
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import yaml

from policy.model.fields import Malformed

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000


class _Loader(yaml.CSafeLoader):
    """Leaves scalars as they are spelled, for the field that reads them to interpret.

    So `0.1` never passes through a float, version `1.10` keeps its zero, and `no` can be a name.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():  # `!!map` can be put on anything.
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode) or key.tag.endswith(":null"):
                raise Malformed(f"line {line}: a key must be a string")
            if key.value in seen:
                raise Malformed(f"line {line}: the key {key.value!r:.60} is repeated (is a `---` missing?)")
            seen.add(key.value)
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp", "binary", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.yaml_constructors["tag:yaml.org,2002:str"])


def load(content: bytes) -> list[Any]:
    """Every document that is not empty. YAML's loader is slow on JSON, and refuses some, so it comes second."""
    with suppress(json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        document = json.loads(content, parse_float=str, parse_constant=str, parse_int=str, object_pairs_hook=_object)
        return [] if document is None else [document]
    try:
        _check_size(content)
        return [document for document in yaml.load_all(content, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Malformed(f"line {line}: not valid YAML or JSON: {error.problem}") from None
    except yaml.YAMLError as error:
        raise Malformed(f"not UTF-8 or UTF-16 text: {str(error).splitlines()[0]}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise Malformed(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r:.60} is repeated")
    return found


def _check_size(content: bytes) -> None:
    """The loader recurses without a limit, and a few aliases can stand for billions of values."""
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    values = aliased = 0
    for event in yaml.parse(content, _Loader):
        values += 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
            sizes[event.anchor] = MAX_ALIASED_VALUES + 1  # An alias inside its own anchor never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = values - start
        elif isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 0)
            aliased += sizes.get(event.anchor, 0)
        if len(open_collections) > MAX_DEPTH:
            raise Malformed(f"nested more than {MAX_DEPTH} levels deep")
        if aliased > MAX_ALIASED_VALUES:
            raise Malformed(f"aliases expand to more than {MAX_ALIASED_VALUES:,} values")
