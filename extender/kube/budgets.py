"""Reads PodDisruptionBudgets."""

from collections.abc import Iterable

from extender.kube import api as calls
from extender.kube import listing
from extender.kube.api import Api
from policy.model import fields, kinds, limits
from policy.model.limits import Budget


async def read(api: Api, namespaces: Iterable[str]) -> list[Budget]:
    budgets: list[Budget] = []
    for namespace in namespaces:
        async for page in listing.pages(api, calls.path(kinds.BUDGET, namespace)):
            with calls.parsing(f"a PodDisruptionBudget in {namespace}"):
                budgets += map(limits.parse_budget, fields.sections(page, "items"))
    return budgets
