"""Records a forward pass at a few sizes, and runs each step at the smallest that holds it."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def graph_sizes(largest: int) -> list[int]:
    """Small steps are bound by reading the weights, so padding them costs little."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32)]
    return [size for size in sizes if size < largest] + [largest] if largest else []


class Graphs:
    """`forward(num_inputs, num_outputs)` launches a step with room for that many tokens. Larger steps call it anew."""

    def __init__(self, forward: Callable[[int, int], Tensor], largest: int) -> None:
        self._forward = forward
        self._sizes = graph_sizes(largest)
        self._replays: dict[int, Callable[[], None]] = {}
        if not largest:
            return
        # With one result for all sizes, a graph leaves nothing alive in the pool, and all can share it.
        self._result = torch.empty_like(forward(largest, largest))
        record = _Recorder() if self._result.is_cuda else lambda launch: launch
        for size in reversed(self._sizes):
            self._replays[size] = record(partial(_launch, forward, self._result[:size]))

    def run(self, num_inputs: int, num_outputs: int) -> Tensor:
        """The result may have rows to spare."""
        index = bisect_left(self._sizes, max(num_inputs, num_outputs))
        if index == len(self._sizes):
            return self._forward(num_inputs, max(num_outputs, 1))
        self._replays[self._sizes[index]]()
        return self._result


def _launch(forward: Callable[[int, int], Tensor], result: Tensor) -> None:
    result.copy_(forward(len(result), len(result)))


class _Recorder:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, launch: Callable[[], None]) -> Callable[[], None]:
        # Kernels compile, and cuBLAS takes its workspace for this stream, in a run that is not recorded.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            launch()
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread makes calls meanwhile that the default mode forbids to all threads.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            launch()
        return graph.replay
