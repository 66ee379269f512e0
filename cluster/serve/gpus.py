"""Which replicas get GPUs, and whether there are enough."""

import os

import ray

from cluster.serve.settings import ApplicationArgs
from engine_core.errors import StartupError


def count_gpus() -> float:
    return ray.cluster_resources().get("GPU", 0) if ray.is_initialized() else 0


def uses_gpus(args: ApplicationArgs, num_gpus: float) -> bool:
    return args.device == "gpu" or (args.device == "auto" and (num_gpus > 0 or args.wait_for_gpus))


def check_enough_gpus(needed: float, num_gpus: float, advice: str) -> None:
    if needed > num_gpus:
        raise StartupError(
            f"The engines need {needed:g} GPU{'s' * (needed != 1)}, one for each tensor-parallel rank of each replica, "
            f"and Ray finds {num_gpus:g}. {advice}"
        )


def hide_other_gpus() -> None:
    """Call it before torch is imported. Ray narrows `CUDA_VISIBLE_DEVICES` only for an actor that has a GPU."""
    if not ray.get_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
