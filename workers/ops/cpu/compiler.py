"""Compiles kernels to C functions, cached on disk.

A kernel is `kernel(job, task)`. The job is a named tuple of views and numbers; `task` numbers one piece of it.
"""

from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int64
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numba import types
from numba.core.registry import cpu_target
from numba.extending import register_jitable

from workers.ops.cpu.views import ViewType

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_SIGNATURE = CFUNCTYPE(None, c_int64, c_int64)
_TARGET = cpu_target.target_context.codegen().magic_tuple()

HAS_AVX512 = "+avx512bw" in _TARGET[2]
HAS_INT16_DOT = "+avx2" in _TARGET[2]
HAS_BFLOAT16_DOT = "+avx512bf16" in _TARGET[2]


def native(function: _Function) -> _Function:
    """Mark a function as a kernel, or as callable from one."""
    return cast(_Function, register_jitable(forceinline=True, **_OPTIONS)(function))


class Call:
    """A kernel compiled for a job's types, and that job laid out in memory."""

    def __init__(self, kernel: Callable[[Any, int], None], job: Any) -> None:
        self._compiled = _compile(kernel, _type_of(job))
        self.address: int = self._compiled.address
        self.function = _SIGNATURE(self.address)
        self._words = np.array(_words_of(job), np.int64)
        self.job_address: int = self._words.ctypes.data
        self._job = job  # Keeps its arrays alive.

    def replace_job(self, job: Any) -> None:
        """The new one must have the same types."""
        self._words[:], self._job = _words_of(job), job


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([_type_of(field) for field in value], type(value))
    if isinstance(value, torch.Tensor):
        value = (value.view(torch.uint16) if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, np.ndarray):
        return ViewType(numba.from_dtype(value.dtype), value.ndim)
    return types.float64 if isinstance(value, float) else types.int64


def _words_of(value: Any) -> list[int]:
    if isinstance(value, int):
        return [value]
    if isinstance(value, np.ndarray):
        return [value.ctypes.data, *value.strides[:-1]]
    if isinstance(value, tuple):
        return [word for field in value for word in _words_of(field)]
    if isinstance(value, float):
        return [np.float64(value).view(np.int64).item()]
    return [value.data_ptr(), *[stride * value.itemsize for stride in value.stride()[:-1]]]


@cache
def _sources_digest() -> bytes:
    return sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))).digest()


@cache
def _compile(kernel: Callable[[Any, int], None], job_type: Any) -> Any:
    def entry(jobs: Any, task: int) -> None:
        kernel(jobs[0], task)

    # Numba names its cache files after the function, and sees no change in the files that a function calls into.
    digest = sha256(_sources_digest() + repr((job_type, _TARGET)).encode()).hexdigest()[:16]
    entry.__qualname__ = f"{kernel.__name__}_{digest}"
    return numba.cfunc(types.void(types.CPointer(job_type), types.int64), cache=True, **_OPTIONS)(entry)
