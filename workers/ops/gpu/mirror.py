"""A batch's arrays on the device, at addresses that never change, as a CUDA graph needs."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sampling.transfer import upload
from workers.batch import Batch


class Mirror:
    """Its step arrays are zero, so that it holds no tokens, until the first `refresh`."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self._batch, self._device = batch, device
        sizes = [array.size for array in batch.step_arrays]
        self._step = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self._tensors = {id(array): torch.tensor(array, device=device) for array in batch.row_arrays}
        for array, part in zip(batch.step_arrays, torch.split(self._step, sizes), strict=True):
            self._tensors[id(array)] = part.view(array.shape)

    def __getitem__(self, array: NDArray[np.int32]) -> Tensor:
        return self._tensors[id(array)]

    def refresh(self) -> None:
        """Queue the copies behind the step before. The batch can be refilled at once."""
        batch = self._batch
        self._step.copy_(upload(np.concatenate(batch.step_arrays, axis=None), self._device))
        if changed := list(batch.changed_rows):
            rows = upload(np.array(changed, np.int64), self._device)
            for array in batch.row_arrays:
                self[array].index_copy_(0, rows, upload(array[changed], self._device))
        if batch.carried:
            batch.carried.write(self[batch.token_ids])
