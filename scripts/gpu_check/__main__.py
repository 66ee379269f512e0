"""Runs each part in a process of its own, since a fault on a GPU spoils its whole process, and prints one table."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

import torch

from gpu_check.table import Line, render

SECONDS = 465
CHECKS = ["correctness.operations", "correctness.sampling", "correctness.logits", "correctness.graphs_and_overlap"]
TIMINGS = ["speed.small_model", "speed.large_model", "speed.large_model_in_fp8", "speed.small_peer", "speed.large_peer"]


def run_here(part: str, path: Path) -> None:
    module, function = part.split(".")
    with path.open("w", buffering=1) as file:
        try:
            for line in getattr(import_module(f"gpu_check.{module}"), function)():
                print(json.dumps(line), file=file)
        except Exception as error:
            traceback.print_exc()
            print(json.dumps(Line(part, " ".join(repr(error).split())[:80], passed=False)), file=file)


def run_together(parts: list[str], seconds: float) -> list[Line]:
    print("Running", ", ".join(parts), file=sys.stderr)
    lines, deadline = [], time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, part) for part in parts]
        children = [subprocess.Popen([sys.executable, "-m", "gpu_check", "--part", path]) for path in paths]
        for path, child in zip(paths, children, strict=True):
            try:
                ending = child.wait(max(0, deadline - time.monotonic())) and f"exit status {child.returncode}"
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()
                ending = "out of time"
            lines += [Line(*json.loads(text)) for text in path.read_text().splitlines()] if path.exists() else []
            lines += [Line(path.name, ending, passed=False)] if ending else []
    return lines


def run_all(*, is_rehearsal: bool) -> list[Line]:
    deadline = time.monotonic() + (3600 if is_rehearsal else SECONDS)
    lines = run_together(CHECKS, (deadline - time.monotonic()) * 0.35)
    for index, part in enumerate(TIMINGS):
        # A part may take twice its share of the time that is left.
        lines += run_together([part], (deadline - time.monotonic()) * min(1, 2 / (len(TIMINGS) - index)))
    return lines + import_module("gpu_check.speed").comparisons(lines)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check")
    parser.add_argument("--rehearse", action="store_true", help="run this script's own code on the CPU, on toy shapes")
    parser.add_argument("--part", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.part:
        run_here(arguments.part.name, arguments.part)
        return 0
    if arguments.rehearse:
        lines, summary = run_all(is_rehearsal=True), "A rehearsal under Triton's interpreter: its speeds mean nothing."
    elif torch.cuda.is_available():
        lines, summary = run_all(is_rehearsal=False), f"Ran on one {torch.cuda.get_device_name()}."
    else:
        lines = run_together(["compiling.for_sm_80", "compiling.for_sm_90"], SECONDS)
        summary = "There is no GPU here: the kernels were compiled, and nothing ran."
    print(render(lines), summary, sep="\n")
    return any(line.passed is False for line in lines)


sys.exit(main())
