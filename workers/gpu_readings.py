"""What NVML says of this process's GPU. It needs no torch, and no CUDA context."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import pynvml

from engine_core.stats import GpuStats

T = TypeVar("T")

_SLOWDOWNS = {
    "thermal_slowdown": pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "power_brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
}


def read_gpu() -> GpuStats | None:
    """Of the first visible GPU. None if there is none, or no NVML."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    try:
        by_index = visible.isdecimal()
        return _read(
            pynvml.nvmlDeviceGetHandleByIndex(int(visible)) if by_index else pynvml.nvmlDeviceGetHandleByUUID(visible)
        )
    except pynvml.NVMLError as error:
        return GpuStats(None, None, None, ("lost",)) if error.value == pynvml.NVML_ERROR_GPU_IS_LOST else None
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _read(gpu: object) -> GpuStats:
    def ask(query: Callable[..., T], *arguments: int) -> T | None:
        try:
            return query(gpu, *arguments)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                raise
            return None

    memory, rates = ask(pynvml.nvmlDeviceGetMemoryInfo), ask(pynvml.nvmlDeviceGetUtilizationRates)
    reasons = ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
    faults = [name for name, bit in _SLOWDOWNS.items() if reasons & bit]
    if ask(pynvml.nvmlDeviceGetTotalEccErrors, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC):
        faults.append("uncorrected_memory_error")
    if (remapped := ask(pynvml.nvmlDeviceGetRemappedRows)) and remapped[3]:
        faults.append("row_remapping_failed")
    return GpuStats(
        None if memory is None else memory.used,
        None if memory is None else memory.total,
        None if rates is None else rates.gpu / 100,
        tuple(faults),
    )
