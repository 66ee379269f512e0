import argparse

import torch

from benchmarks.features import decoding, interfaces, models, precision, scale
from benchmarks.features.harness import Bench
from workers.host import usable_cores

GROUPS = {
    "decoding": decoding.controls,
    "constraints": decoding.constraints,
    "speculation": decoding.speculation,
    "interfaces": interfaces.dialects_and_clients,
    "adapters": models.adapters,
    "embeddings": models.embeddings,
    "images": models.images,
    "families": models.families,
    "precision": precision.speeds,
    "perplexity": precision.perplexity,
    "scale": scale.ten_times,
}

parser = argparse.ArgumentParser(prog="scripts/bench", description="Run nothing else on the machine meanwhile.")
parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; all by default")
parser.add_argument("--repeats", type=int, default=3, help="each figure is the median of this many runs")
arguments = parser.parse_args()
if unknown := set(arguments.groups) - set(GROUPS):
    parser.error(f"no such group: {', '.join(sorted(unknown))}")
for name in arguments.groups or GROUPS:
    torch.set_num_threads(usable_cores())  # For the libraries compared with. An offline engine leaves it at 1.
    GROUPS[name](Bench(arguments.repeats))
