"""What routers are told of an engine's work and speed."""

from collections.abc import Iterable
from itertools import islice

from engine_core.blocks import blocks_for
from engine_core.messages import MAX_PRIORITY_LOADS, PriorityLoad
from engine_core.request import Request
from engine_core.waiting import WaitingQueue

_DECAY = 0.9


class Ratio:
    """Of two sums in which older terms fade, so that a large measurement counts for more than a small one."""

    def __init__(self) -> None:
        self._above = self._below = 0.0

    def add(self, above: float, below: float) -> None:
        self._above = self._above * _DECAY + above
        self._below = self._below * _DECAY + below

    @property
    def value(self) -> float:
        return self._above / self._below if self._below else 0.0


def priority_loads(running: Iterable[Request], queues: Iterable[WaitingQueue]) -> tuple[PriorityLoad, ...]:
    """Linear in the running requests alone, however many priorities wait."""
    levels: dict[float, list[int]] = {}
    for request in running:
        level = levels.setdefault(request.spec.priority, [0, 0, 0, 0])
        level[0] += 1
        level[2] += request.num_pending_tokens
        level[3] += len(request.block_ids)
    for queue in filter(None, queues):
        count_left, tokens_left = len(queue), queue.num_tokens
        for index, (priority, (count, tokens)) in enumerate(islice(queue.totals.items(), MAX_PRIORITY_LOADS), 1):
            if index == MAX_PRIORITY_LOADS:
                count, tokens = count_left, tokens_left
            count_left, tokens_left = count_left - count, tokens_left - tokens
            level = levels.setdefault(priority, [0, 0, 0, 0])
            level[1] += count
            level[2] += tokens
            level[3] += blocks_for(tokens)
    priorities = sorted(levels)
    if worst := priorities[MAX_PRIORITY_LOADS - 1 :]:
        levels[worst[0]] = [sum(column) for column in zip(*(levels[priority] for priority in worst), strict=True)]
    return tuple(PriorityLoad(priority, *levels[priority]) for priority in priorities[:MAX_PRIORITY_LOADS])
