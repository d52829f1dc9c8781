"""What the Eviction API would allow. A dry run cannot say, as it spends nothing of a budget."""

from collections import Counter
from collections.abc import Collection, Iterable

from policy.model import matching
from policy.model.limits import Budget
from policy.model.pods import Pod


def allowed(budgets: Collection[Budget], pods: Iterable[Pod], spent: Counter[Budget] | None = None) -> list[Pod]:
    """Those that would be let go if asked in this order, once so much of each budget has been spent."""
    spent = Counter(spent)
    let_go = []
    for pod in pods:
        own = covering(budgets, pod)
        if len(own) > 1:
            continue
        if own and _spends(pod, own[0]):
            if spent[own[0]] >= own[0].allowed:
                continue
            spent[own[0]] += 1
        let_go.append(pod)
    return let_go


def spent_by(budgets: Iterable[Budget], pod: Pod) -> list[Budget]:
    return [budget for budget in covering(budgets, pod) if _spends(pod, budget)]


def covering(budgets: Iterable[Budget], pod: Pod) -> list[Budget]:
    """A Pending pod bypasses them all."""
    return [
        budget
        for budget in (() if pod.phase == "Pending" else budgets)
        if budget.namespace == pod.namespace
        and budget.selector is not None
        and matching.selects(budget.selector, pod.attributes.labels)
    ]


def _spends(pod: Pod, budget: Budget) -> bool:
    return pod.ready or not budget.frees_unready
