"""Pools, and fake engines behind real sockets."""

import asyncio
import functools
import inspect
from collections import defaultdict
from contextlib import ExitStack

from cluster.routing.link import EngineAddress
from cluster.routing.pool import EnginePool
from tests.engine_core.fakes import FakeExecutor, new_request
from tests.engine_core.test_server import running_server


class Rig:
    """A pool, and fake engines behind real sockets."""

    def __init__(self, stack):
        self.stack = stack
        self.servers = {}
        self.executors = {}
        self.gates = []

    def pool(self, **options):
        pool = EnginePool("fake", **options)
        self.stack.callback(pool.close)
        return pool

    def engine(self, name, executor=None, **config):
        executor = self.executors[name] = executor or FakeExecutor(step_seconds=0.001)
        server = self.servers[name] = self.stack.enter_context(running_server(executor, **config))
        return EngineAddress(id=name, node="127.0.0.1", pid=1, endpoint=server.endpoint)

    async def ready_pool(self, *addresses, **options):
        pool = self.pool(**options)
        pool.update(addresses)
        await until(lambda: all(status.state == "ready" for status in pool.statuses()))
        return pool


def with_rig(test):
    async def run(**fixtures):
        with ExitStack() as stack:
            rig = Rig(stack)
            try:
                async with asyncio.timeout(20):
                    await test(rig, **fixtures)
            finally:
                for gate in rig.gates:
                    gate.set()

    wrapper = functools.wraps(test)(lambda **fixtures: asyncio.run(run(**fixtures)))
    signature = inspect.signature(test)
    wrapper.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return wrapper


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def drain(submission, count=1):
    """Return each request's tokens, and its last output."""
    tokens, ends = defaultdict(list), {}
    while len(ends) < count:
        for output in await submission.receive():
            assert output.request_id not in ends
            tokens[output.request_id] += output.token_ids
            if output.finish_reason:
                ends[output.request_id] = output
    return tokens, ends


async def generate(pool, request):
    tokens, _ = await drain(await pool.submit([request]))
    return tokens[request.id]


def long_request():
    return new_request([1, 2], max_tokens=8000)


def is_idle(pool):
    return all(status.running == status.waiting == status.kv_blocks_used == 0 for status in pool.statuses())
