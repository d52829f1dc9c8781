"""The verbs under `--observe`: they change no placement, and report what enforcement would have done."""

from collections.abc import Iterator
from contextlib import contextmanager

import structlog

from extender.kube import pods as kube_pods
from extender.kube.errors import ApiError
from extender.queue.evaluators import ClaimMissing
from extender.verbs import bind_check, wire
from extender.verbs import filter as enforcing
from extender.verbs.context import Context, Unavailable
from extender.verbs.wire import Binding, ExtenderArgs, Preemption
from policy.model.fields import Json

log = structlog.get_logger()


async def filter_nodes(context: Context, args: ExtenderArgs) -> Json:
    _require_no_other_leader(context)
    context.pending.foreign.note_own(args.pod)
    with _if_possible():
        context.require_ready()
        enforcing.count(context, enforcing.assess(context, args, context.evaluators.claims_of(args.pod)))
    return wire.filter_reply(args, args.names)


async def prioritize(context: Context, args: ExtenderArgs) -> list[Json]:
    return []


async def preempt(context: Context, preemption: Preemption) -> Json:
    _require_no_other_leader(context)
    return wire.preempt_reply({node: victims for node, victims in preemption.victims.items() if victims.uids})


async def bind(context: Context, binding: Binding) -> Json:
    _require_no_other_leader(context)
    cluster = context.cluster
    if pod := cluster.pods.items.get(binding.uid):
        bind_check.require_own(context, pod)
    with _if_possible():
        await _report(context, binding)
    try:
        await kube_pods.bind(context.api, *binding)
    except ApiError:
        cluster.forget(binding.uid)
        context.metrics.binds.labels("failed").inc()
        raise
    if assumed_pod := cluster.assumed_pods.get(binding.uid):
        assumed_pod.bound_at = context.pending.clock()
    context.metrics.binds.labels("bound").inc()
    return {"Error": ""}


async def _report(context: Context, binding: Binding) -> None:
    """Assumes even what it would refuse, as the pod is going there, so that a burst is judged rightly."""
    context.require_ready()
    pod = await bind_check.read_pod(context, binding)
    claims = await bind_check.read_claims(context, pod, binding.node)
    decision = bind_check.decide(context, pod, claims, binding.node)
    if reason := decision.verdict.reason:
        context.metrics.would_refuse.labels(reason).inc()
        log.warning(
            "would refuse", pod=str(pod), node=binding.node, cause=decision.verdict.describe(decision.node_info)
        )
    if pod.uid not in context.cluster.ledger.pod_infos:
        bind_check.assume(context, pod, claims, decision)


def _require_no_other_leader(context: Context) -> None:
    if context.readiness.lease_follower and context.readiness.lease_follower.held_by_another:
        raise Unavailable("this dra-extender is a standby: its scheduler does not hold the Lease")


@contextmanager
def _if_possible() -> Iterator[None]:
    """Nothing that goes wrong with observing may stand in a pod's way."""
    try:
        yield
    except (Unavailable, ClaimMissing, ApiError) as error:
        log.debug("could not observe", cause=str(error))
    except Exception:
        log.exception("could not observe")
