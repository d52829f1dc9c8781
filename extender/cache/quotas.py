"""Each ResourceQuota's usage, counting claims, kept up to date one pod at a time."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from policy.accounting import quota
from policy.accounting.quota import QuotaLine
from policy.config.settings import Policy
from policy.model import quantity
from policy.model.claims import ClaimKey
from policy.model.limits import Quota
from policy.model.pods import Pod
from policy.model.quantity import Amounts
from policy.state.node_info import PodInfo


@dataclass(slots=True)
class _QuotaUsage:
    quota: Quota
    used: Amounts = field(default_factory=dict)
    devices: Amounts = field(default_factory=dict)
    paid: dict[ClaimKey, Amounts] = field(default_factory=dict)
    sharers: Counter[ClaimKey] = field(default_factory=Counter)

    def count(self, pod_info: PodInfo, sign: int, besides: Collection[ClaimKey] = ()) -> None:
        if not quota.covers(self.quota, pod_info.pod):
            return
        quantity.add(self.used, pod_info.total, sign)
        for claim, counts in pod_info.devices:  # A shared claim is charged once.
            if claim in besides:
                continue
            quantity.add(self.devices, self.paid.pop(claim, {}), -1)
            self.sharers[claim] += sign
            if self.sharers[claim]:
                self.paid[claim] = counts
                quantity.add(self.devices, counts)
            else:
                del self.sharers[claim]


class Quotas:
    """The usage of every ResourceQuota, with claims counted. It is empty unless the policy enforces quota."""

    def __init__(self, policy: Policy, namespace_changed: Callable[[str], None]) -> None:
        """`namespace_changed` hears of each namespace whose quota may now admit more."""
        self._namespace_changed = namespace_changed
        self.reset(policy)

    def reset(self, policy: Policy) -> None:
        """Forgets every quota and pod, for the caller to add again."""
        self._enforced = policy.enforces_quota
        self._device_names = set(policy.class_names.values())
        self._usages: dict[str, dict[str, _QuotaUsage]] = {}
        self._pod_infos: dict[str, dict[str, PodInfo]] = {}

    def set_pod(self, pod: Pod, new: PodInfo | None) -> None:
        if not self._enforced:
            return
        pod_infos = self._pod_infos.setdefault(pod.namespace, {})
        old = pod_infos.pop(pod.uid, None)
        if new:
            pod_infos[pod.uid] = new
        elif not pod_infos:
            del self._pod_infos[pod.namespace]
        for usage in self._usages.get(pod.namespace, {}).values():
            if old:
                usage.count(old, -1)
            if new:
                usage.count(new, 1)
            if old and not (
                new and (old.total, old.devices, old.pod.attributes) == (new.total, new.devices, pod.attributes)
            ):
                self._namespace_changed(pod.namespace)

    def quota_changed(self, old: Quota | None, new: Quota | None) -> None:
        changed = new or old
        if not (self._enforced and changed) or (old and new and old._replace(used=new.used) == new):
            return
        usages = self._usages.setdefault(changed.namespace, {})
        usages.pop(changed.name, None)
        if new:
            usage = usages[new.name] = _QuotaUsage(new)
            for pod_info in self._pod_infos.get(new.namespace, {}).values():
                usage.count(pod_info, 1)
        if not usages:
            del self._usages[changed.namespace]
        self._namespace_changed(changed.namespace)

    def limit(self, namespace: str) -> bool:
        return namespace in self._usages

    def usage(self, namespace: str) -> list[QuotaLine]:
        """Every line of the namespace's quotas."""
        return [
            line
            for _, usage in sorted(self._usages.get(namespace, {}).items())
            for line in quota.quota_lines(usage.quota, usage.used, usage.devices, usage.paid, self._device_names)
        ]

    def quota_lines(self, pod: Pod, promised: Iterable[PodInfo] = ()) -> list[QuotaLine]:
        """What is left for this pod, leaving out its own usage and counting what is promised to others."""
        if pod.namespace not in self._usages:
            return []
        own = self._pod_infos.get(pod.namespace, {}).get(pod.uid)
        others = [pod_info for pod_info in promised if pod_info.pod.namespace == pod.namespace]
        shared = pod.claim_keys()  # The pod pays for these itself, unless a placed pod has.
        lines = []
        for _, usage in sorted(self._usages[pod.namespace].items()):
            if not quota.covers(usage.quota, pod):
                continue
            if own or others:
                usage = _QuotaUsage(
                    usage.quota, dict(usage.used), dict(usage.devices), dict(usage.paid), usage.sharers.copy()
                )
            if own:
                usage.count(own, -1)
            for pod_info in others:
                usage.count(pod_info, 1, shared)
            lines += quota.quota_lines(usage.quota, usage.used, usage.devices, usage.paid, self._device_names)
        return lines
