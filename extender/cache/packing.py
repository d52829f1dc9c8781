"""What packing knows beyond the ledger."""

from collections.abc import Callable, Collection, Sequence

from extender.cache.ledger import Ledger
from extender.cache.store import Store
from policy.config.settings import Policy
from policy.model.claims import Claim, ClaimKey
from policy.model.pods import Pod
from policy.placement import scoring
from policy.placement.node_info import NodeInfo
from policy.placement.verdict import Verdict


class Packing:
    """Ranks nodes by the policy in force."""

    def __init__(
        self, policy: Callable[[], Policy], ledger: Ledger, pods: Store[str, Pod], claims: Store[ClaimKey, Claim]
    ) -> None:
        self._policy = policy

    def packer(self) -> Collection[str]:
        return self._policy().packed_drivers

    def prioritize(self, pod: Pod, node_infos: Sequence[NodeInfo], verdicts: Sequence[Verdict]) -> list[int]:
        return scoring.scores(node_infos, verdicts, self._policy().scoring, self.packer())
