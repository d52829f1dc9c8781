"""Each ResourceQuota's usage, counting claims, kept up to date one pod at a time."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from policy.accounting import quota
from policy.accounting.quota import QuotaLine
from policy.config.settings import Policy
from policy.model import quantity
from policy.model.claims import ClaimKey
from policy.model.limits import Quota
from policy.model.pods import Pod
from policy.model.quantity import Amounts
from policy.placement.node_info import PodInfo


@dataclass(slots=True)
class _QuotaUsage:
    quota: Quota
    used: Amounts = field(default_factory=dict)
    devices: Amounts = field(default_factory=dict)
    paid: dict[ClaimKey, Amounts] = field(default_factory=dict)
    sharers: Counter[ClaimKey] = field(default_factory=Counter)

    def count(self, holding: PodInfo, sign: int) -> None:
        if not quota.covers(self.quota, holding.pod):
            return
        quantity.add(self.used, holding.total, sign)
        for claim, counts in holding.devices:  # A shared claim is charged once.
            quantity.add(self.devices, self.paid.pop(claim, {}), -1)
            self.sharers[claim] += sign
            if self.sharers[claim]:
                self.paid[claim] = counts
                quantity.add(self.devices, counts)
            else:
                del self.sharers[claim]


class Quotas:
    def __init__(self, policy: Policy, eased: Callable[[str], None]) -> None:
        """`eased` hears of each namespace whose quota may now admit more."""
        self._eased = eased
        self.reset(policy)

    def reset(self, policy: Policy) -> None:
        """Forgets every quota and holding, for the caller to post again."""
        self._enforced = policy.enforces_quota
        self._device_names = set(policy.class_names.values())
        self._books: dict[str, dict[str, _QuotaUsage]] = {}
        self._holdings: dict[str, dict[str, PodInfo]] = {}

    def post(self, pod: Pod, new: PodInfo | None) -> None:
        if not self._enforced:
            return
        holdings = self._holdings.setdefault(pod.namespace, {})
        old = holdings.pop(pod.uid, None)
        if new:
            holdings[pod.uid] = new
        elif not holdings:
            del self._holdings[pod.namespace]
        for book in self._books.get(pod.namespace, {}).values():
            if old:
                book.count(old, -1)
            if new:
                book.count(new, 1)
            if old and not (new and (old.total, old.devices, old.pod.traits) == (new.total, new.devices, pod.traits)):
                self._eased(pod.namespace)

    def quota_changed(self, old: Quota | None, new: Quota | None) -> None:
        changed = new or old
        if not (self._enforced and changed):
            return
        books = self._books.setdefault(changed.namespace, {})
        books.pop(changed.name, None)
        if new:
            book = books[new.name] = _QuotaUsage(new)
            for holding in self._holdings.get(new.namespace, {}).values():
                book.count(holding, 1)
        if not books:
            del self._books[changed.namespace]
        self._eased(changed.namespace)

    def limit(self, namespace: str) -> bool:
        return namespace in self._books

    def allowances(self, pod: Pod, promised: Iterable[PodInfo] = ()) -> list[QuotaLine]:
        """What is left for this pod, leaving out its own holding and counting what is promised to others."""
        if pod.namespace not in self._books:
            return []
        own = self._holdings.get(pod.namespace, {}).get(pod.uid)
        others = [holding for holding in promised if holding.pod.namespace == pod.namespace]
        lines = []
        for _, book in sorted(self._books[pod.namespace].items()):
            if not quota.covers(book.quota, pod):
                continue
            if own:
                book = _QuotaUsage(
                    book.quota, dict(book.used), dict(book.devices), dict(book.paid), book.sharers.copy()
                )
                book.count(own, -1)
            ahead = [holding for holding in others if quota.covers(book.quota, holding.pod)]
            for line in quota.allowances(book.quota, book.used, book.devices, book.paid, self._device_names):
                lines.append(line._replace(used=line.used + sum(line.need(h.total, h.devices) for h in ahead)))
        return lines
