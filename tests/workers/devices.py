"""The GPU's path, in parts that run here: on a GPU if there is one, and else under Triton's interpreter."""

from dataclasses import replace

from workers.device import CPU, GPU, choose_device
from workers.ops.gpu.ops import TritonOps
from workers.ops.gpu.tiling import Tiling

OVERLAPPED = replace(CPU, max_steps_in_flight=2)
TRITON = replace(GPU, torch_device=choose_device().torch_device, max_graph_tokens=8)

# The interpreter's time goes by the program, not by the value.
_LARGE = Tiling(values=2**17, query_rows=2048, key_bytes=2**17, programs=8, logits=1024)
TILING = Tiling() if TRITON.is_gpu else _LARGE


def triton_ops(dtype, max_graph_tokens=0, tiling=TILING):
    return TritonOps(dtype, TRITON.torch_device, max_graph_tokens=max_graph_tokens, tiling=tiling)
