"""Writes objects straight into the API server's etcd, which takes seconds where the API would take many minutes."""

import base64
import http.client
from collections.abc import Iterable
from itertools import islice

import orjson

from extender.sandbox import client
from policy.model.fields import Json

_PER_TRANSACTION = 20
"""While no API server runs. Later each write needs a version of its own, or a watch that resumes would skip some."""


class Etcd:
    """One connection, for one thread."""

    def __init__(self, url: str) -> None:
        self._connection = http.client.HTTPConnection(url.removeprefix("http://"))

    def put(self, objects: Iterable[Json], watched: bool = True) -> None:
        """The API server reads JSON from etcd as readily as its own protobuf."""
        puts = ({"requestPut": {"key": _key(obj), "value": _encode(orjson.dumps(obj))}} for obj in objects)
        self._commit(puts, 1 if watched else _PER_TRANSACTION)

    def delete(self, objects: Iterable[Json]) -> None:
        self._commit(({"requestDeleteRange": {"key": _key(obj)}} for obj in objects), 1)

    def _commit(self, operations: Iterable[Json], at_once: int) -> None:
        remaining = iter(operations)
        while batch := list(islice(remaining, at_once)):
            self._connection.request("POST", "/v3/kv/txn", orjson.dumps({"success": batch}))
            response = self._connection.getresponse()
            answer = response.read()
            if response.status != 200:
                raise RuntimeError(f"etcd refused a write: {answer!r}")


def _key(obj: Json) -> str:
    plural = client.path_of(obj, named=False).rpartition("/")[2]
    parts = ["minions" if plural == "nodes" else plural, obj["metadata"].get("namespace"), obj["metadata"]["name"]]
    return _encode("/".join(["/registry", *filter(None, parts)]).encode())


def _encode(content: bytes) -> str:
    return base64.b64encode(content).decode()
