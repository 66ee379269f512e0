"""Makes a callback of a native function."""

from __future__ import annotations

import ctypes
from array import array
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from sampling.processors.interface import Callback

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32, ctypes.c_void_p)


def native_callback(function: Any, user_data: Any = None) -> Callback:
    """Adapt `void fn(const int32_t* token_ids, int32_t n, float* logits, int32_t vocab_size, void* user_data)`.

    `function` is a ctypes function or an address. `user_data` is anything that ctypes passes as a `void*`. The callback
    keeps both alive.
    """
    pointer = ctypes.cast(function, _SIGNATURE)
    if not pointer:
        raise ValueError("the native function is a null pointer")

    def callback(token_ids: list[int], logits: Tensor, args: object) -> None:
        """A native function."""
        history = array("i", token_ids)
        on_host = logits.cpu()
        pointer(history.buffer_info()[0], len(history), on_host.data_ptr(), len(on_host), user_data)
        if on_host is not logits:
            logits.copy_(on_host)

    return callback
