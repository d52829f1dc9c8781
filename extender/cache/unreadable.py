"""Closes the nodes whose free room we cannot know, because something on them cannot be read."""

from collections.abc import Hashable, Iterable
from contextlib import suppress

from extender.cache.inventory import ANYWHERE, Inventory
from extender.cache.ledger import Ledger
from policy.model import fields, kinds
from policy.model.fields import Json, Malformed
from policy.model.kinds import Kind
from policy.model.slices import PoolId


class ClosedNodes:
    """The nodes that each unreadable object keeps closed."""

    def __init__(self, ledger: Ledger, inventory: Inventory) -> None:
        self._ledger, self._inventory = ledger, inventory
        self._by_subject: dict[Hashable, set[str]] = {}

    def close(self, subject: Hashable, nodes: Iterable[str], message: str) -> None:
        """Replaces what `subject` closed before."""
        closed = set(nodes) - {ANYWHERE}
        for node in self._by_subject.pop(subject, set()) - closed:
            self._ledger.set_closed(node, subject, "")
        for node in closed:
            self._ledger.set_closed(node, subject, message)
        if closed:
            self._by_subject[subject] = closed

    def reopen(self, subject: Hashable) -> None:
        if subject in self._by_subject:
            self.close(subject, (), "")

    def readability_changed(self, kind: Kind, key: Hashable, raw: object, cause: str) -> None:
        nodes: set[str] = set()
        name = key
        if cause and isinstance(raw, dict):
            with suppress(Malformed):  # Each node is added as soon as it is known.
                metadata = fields.section(raw, "metadata")
                name = "/".join(filter(None, (fields.text(metadata, "namespace"), fields.text(metadata, "name"))))
                nodes.update(self._nodes_of(kind, raw))
        self.close((kind.name, key), nodes, f"{kind.name} {name} cannot be read: {cause}")

    def _nodes_of(self, kind: Kind, raw: Json) -> Iterable[str]:
        status = raw.get("status")
        if kind is kinds.NODE:
            yield fields.text(fields.section(raw, "metadata"), "name")
        elif kind is kinds.CLAIM:
            allocation = fields.section(fields.section(raw, "status"), "allocation")
            for term in fields.sections(fields.section(allocation, "nodeSelector"), "nodeSelectorTerms"):
                for requirement in fields.sections(term, "matchFields"):
                    yield from fields.texts(requirement, "values")
            for result in fields.sections(fields.section(allocation, "devices"), "results"):
                yield from self._inventory.nodes_of(PoolId(fields.text(result, "driver"), fields.text(result, "pool")))
        elif not (isinstance(status, dict) and status.get("phase") in ("Succeeded", "Failed")):
            yield fields.text(fields.section(raw, "spec"), "nodeName")
