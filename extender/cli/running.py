"""What `serve` and `webhook` both do as long-running processes."""

import asyncio
import gc
import signal
import ssl
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from aiohttp import web

from extender.cli import output
from extender.cli.options import Address
from extender.kube import discovery
from extender.kube.api import Api
from extender.kube.discovery import Permission
from extender.tls import RotatingContext, TlsFiles
from policy.model.fields import Malformed

Job = Coroutine[Any, Any, object]

_SLOW_COLLECTION_SECONDS = 0.005


@asynccontextmanager
async def until_stopped(jobs: Iterable[Job]) -> AsyncIterator[None]:
    """Runs the jobs, and enters its block on SIGTERM or SIGINT. They go on until the block ends."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    tasks = [asyncio.create_task(job) for job in (stop.wait(), *jobs)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()  # A job never ends, so if one has, we must not go on without it.
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def denied(api: Api, wanted: list[Permission]) -> list[Permission]:
    return await discovery.patiently(lambda: discovery.denied(api, wanted))


async def require(api: Api, needed: list[Permission]) -> None:
    if missing := await denied(api, needed):
        raise output.Failure(f"forbidden: dra-extender lacks the permission to {', '.join(map(str, missing))}")


def load_certificates(files: TlsFiles) -> RotatingContext:
    try:
        return RotatingContext(files)
    except OSError as error:
        raise Malformed(f"cannot use the TLS files: {error}") from None


async def listen(
    stack: AsyncExitStack, application: web.Application, address: Address, tls: ssl.SSLContext | None = None
) -> web.AppRunner:
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=25)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, *address, ssl_context=tls, backlog=1024).start()
    except OSError as error:
        raise output.Failure(f"cannot listen on {address.host or ''}:{address.port}: {error.strerror}") from None
    return runner


def freeze_survivors_of_slow_collections() -> None:
    """A full collection walks every object, and a large cache has millions.

    The cache holds no cycles that it does not break itself, so what survives a slow collection is
    exempted from later ones. Reference counting still frees it.
    """
    began = 0.0

    def watch(phase: str, info: dict[str, int]) -> None:
        nonlocal began
        if phase == "start":
            began = time.perf_counter()
        elif info["generation"] == 2 and time.perf_counter() - began > _SLOW_COLLECTION_SECONDS:
            gc.freeze()

    gc.freeze()
    # By default a single reply to prioritize is enough to start a collection. Full ones come often, so each is short.
    gc.set_threshold(5000, 1, 1)
    gc.callbacks.append(watch)
