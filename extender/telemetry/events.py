"""Kubernetes Events, sent in the background and dropped rather than ever delaying a verb."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable

import structlog
from cachetools import TTLCache

from policy.model import quarantines
from policy.model.fields import Json
from policy.model.pods import Pod
from policy.model.text import printable

MAX_QUEUED = 1000
REPEAT_SECONDS = 60
MAX_MESSAGE = 1000

log = structlog.get_logger()


def about_pod(pod: Pod) -> Json:
    return {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}


def about_node(name: str) -> Json:
    """The name stands in for the UID, as in the kubelet's own Events."""
    return {"apiVersion": "v1", "kind": "Node", "namespace": "", "name": name, "uid": name}


def build(subject: Json, reason: str, message: str, warning: bool, occasion: str = "") -> tuple[str, Json]:
    """The path to post to, and the Event. An `occasion` decides its name, so the server refuses a second one."""
    prefix = f"{subject['name'][:50].rstrip('.-')}-"
    digest = hashlib.sha256(f"{subject['uid']} {reason} {occasion}".encode()).hexdigest()[:16]
    now = quarantines.timestamp(time.time())
    return f"/api/v1/namespaces/{subject['namespace'] or 'default'}/events", {
        "metadata": {"name": prefix + digest} if occasion else {"generateName": prefix},
        "involvedObject": subject,
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": printable(message[:MAX_MESSAGE])[:MAX_MESSAGE],
        "source": {"component": "dra-extender"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


class Events:
    """A queue of Events to record. Repeats within a minute are dropped."""

    def __init__(self, post: Callable[[str, Json], Awaitable[object]]) -> None:
        self._post = post
        self._queue: asyncio.Queue[tuple[str, Json]] = asyncio.Queue(MAX_QUEUED)
        self._recent: TTLCache[tuple[str, str, str], bool] = TTLCache(MAX_QUEUED, REPEAT_SECONDS)

    def emit(
        self,
        subject: Json,
        reason: str,
        message: str,
        warning: bool = True,
        is_change: bool = False,
        occasion: str = "",
    ) -> None:
        """An Event that `is_change` is never taken for a repeat: the same thing has happened again.

        One with an `occasion` is recorded once for it, across restarts too, for as long as the server keeps Events.
        """
        key = (subject["uid"], reason, occasion or message)
        if (is_change or key not in self._recent) and not self._queue.full():
            self._recent[key] = True
            self._queue.put_nowait(build(subject, reason, message, warning, occasion))

    async def run(self) -> None:
        while True:
            where, event = await self._queue.get()
            try:
                await self._post(where, event)
            except Exception as error:
                if getattr(error, "status", None) != 409:  # A conflict means that its occasion has an Event already.
                    log.warning("could not record an Event", reason=event["reason"], cause=str(error))
            self._queue.task_done()

    async def flush(self) -> None:
        await self._queue.join()
