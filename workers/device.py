"""What an engine computes on, and how it is driven there."""

from dataclasses import dataclass

import torch

from engine_core.config import EngineConfig
from engine_core.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class Device:
    """The fields are independent, so that each part of the GPU's path can be run, or left out, on any machine."""

    torch_device: torch.device
    uses_triton: bool = False
    max_steps_in_flight: int = 1
    max_graph_tokens: int = 0
    """Steps of up to this many tokens replay a CUDA graph. It needs `uses_triton`."""

    @property
    def is_gpu(self) -> bool:
        return self.torch_device.type == "cuda"

    def check(self, config: EngineConfig) -> None:
        if config.quantization == "fp8" and not self.uses_triton:
            raise StartupError("FP8 weights need a GPU. On the CPU, use the unquantized model, or int8 quantization.")
        if config.quantization == "int8" and self.uses_triton:
            raise StartupError("int8 quantization is for the CPU. On a GPU, use fp8.")
        if self.is_gpu:
            needed, feature = ((8, 9), "FP8") if config.quantization else ((8, 0), "Cownose")
            if (found := torch.cuda.get_device_capability()) < needed:
                raise StartupError(
                    f"{feature} needs a GPU of compute capability {needed[0]}.{needed[1]} or later, and the "
                    f"{torch.cuda.get_device_name()} has {found[0]}.{found[1]}."
                )


CPU = Device(torch_device=torch.device("cpu"))
GPU = Device(torch_device=torch.device("cuda"), uses_triton=True, max_steps_in_flight=2, max_graph_tokens=512)


def choose_device() -> Device:
    """The first GPU that `CUDA_VISIBLE_DEVICES` leaves, or else the CPU."""
    return GPU if torch.cuda.is_available() else CPU
