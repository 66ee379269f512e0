import os
import re
import subprocess
import sys
from pathlib import Path

KERNELS = {
    *("gather", "add_and_norm", "activate", "quantize", "rotate_and_store"),
    *("find_bundles", "attend", "join_splits", "draw", "score", "mask"),
    *("gate", "replace_rows", "route", "sort_pairs", "multiply_by_experts", "join_pairs"),
    *("shrink", "expand", "convolve", "apply_delta_rule", "norm_and_gate"),
}


def test_with_no_gpu_it_compiles_every_kernel_and_says_that_nothing_ran():
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    script = Path(__file__).parents[2] / "scripts" / "gpu-check"
    finished = subprocess.run([script], env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    for target in "sm_80", "sm_90":
        assert set(re.findall(rf"^(\w+).* bytes.* {target} +ok$", finished.stdout, re.MULTILINE)) == KERNELS
    assert "nothing ran" in finished.stdout
