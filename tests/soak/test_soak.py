"""The usual install, on a dozen nodes that are kept full. SOAK_SECONDS and SOAK_SEED choose the run."""

import asyncio
import os
import random
import shutil
import time

import pytest

from extender.sandbox.client import until
from tests.soak import workload
from tests.soak.facts import node_of
from tests.soak.oracle import Oracle
from tests.support.sandbox import connected, new_sandbox

SECONDS, SEED = int(os.environ.get("SOAK_SECONDS", "50")), int(os.environ.get("SOAK_SEED", "1"))
REST_SECONDS = 22
"""Longer than any backoff, and than a nomination lasts."""
READABLE_HISTORY = ["--storage-media-type=application/json", "--etcd-compaction-interval=0"]


@pytest.mark.timeout(SECONDS + workload.OVERTIME_SECONDS + 600)
@pytest.mark.long
async def test_the_guarantees_hold_and_the_cluster_comes_to_rest(tmp_path, monkeypatch):
    monkeypatch.setenv("ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL", "500ms")  # As a newer etcd would answer.
    chance, oracle = random.Random(SEED), Oracle(workload.CPUS)
    with new_sandbox("health", READABLE_HISTORY) as sandbox:
        async with connected(sandbox, new=True, wipe=False) as cluster, asyncio.TaskGroup() as tasks:
            load = workload.Workload(cluster, oracle, chance)
            await load.prepare()
            await cluster.start_usual("--log-level=debug", policy=workload.policy(chance), namespace="")
            await load.deploy()
            endless = [tasks.create_task(oracle.follow(sandbox.etcd_url)), tasks.create_task(load.kubelets())]
            end = time.monotonic() + SECONDS
            await asyncio.gather(load.users(end), load.gang_users(end), load.bad_luck(end))

            async def at_rest():
                # After the API server's restart, the scheduler's own watch can be silent for longer than that.
                tried = all(node_of(pod) or pod["status"].get("conditions") for pod in oracle.pods)
                return tried and not oracle.expects_an_expiry() and time.monotonic() - oracle.last_write > REST_SECONDS

            await until(at_rest, "the writes to stop", 240)
            for task in endless:
                task.cancel()
            await load.count_waste()
            log = shutil.copy(cluster.extender.process.log, tmp_path)
    oracle.check_evictions()
    oracle.gangs.check_starts()
    oracle.check_at_rest()
    print(f"seed {SEED}: {dict(oracle.counts)}, through {dict(load.mishaps)}")
    assert not oracle.faults, "\n".join([*oracle.faults, f"The extender's log is {log}."])
    assert load.missing() == []
