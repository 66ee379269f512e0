"""Copies between host and device that join the device's queue, and so do not wait for the work before them."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """On the CPU, the result shares the array's memory."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    # Torch does not reuse pinned memory until the copy from it has run.
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Download:
    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._arrival = tensor, None
        if tensor.is_cuda:
            self._copy = tensor.to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream().record_event()

    def wait(self) -> list[int]:
        """For this copy, and for nothing that was queued after it."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy.tolist()
