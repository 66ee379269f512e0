"""Each device's operations, against the reference."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from tests.workers.devices import triton_ops
from tests.workers.operations import CHECKS, worst_error
from workers.ops.cpu.compiler import HAS_AVX512
from workers.ops.cpu.ops import CpuOps

DEVICES = {
    "cpu-float32": (lambda: CpuOps(torch.float32, 3), 1e-5),
    "cpu-bfloat16": (lambda: CpuOps(torch.bfloat16, 3), 1e-2),
    # The interpreter cannot multiply bfloat16.
    "triton-float32": (lambda: triton_ops(torch.float32), 1e-5),
    "triton-float16": (lambda: triton_ops(torch.float16), 2e-3),
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("device", DEVICES)
def test_operations_agree_with_the_reference(device, check):
    make, tolerance = DEVICES[device]
    with closing(make()) as ops:
        assert worst_error(CHECKS[check], ops) < tolerance


@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ or os.uname().machine != "x86_64", reason="needs x86, run once")
def test_the_kernels_also_pass_on_the_next_older_cpu():
    """AVX2 computes in fixed point. Before it, as on Arm, bfloat16 is widened."""
    name, features = ("haswell", "+avx,+avx2,+fma") if HAS_AVX512 else ("nehalem", "+sse4.2")
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__, "-k", "cpu-bfloat16"]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout
