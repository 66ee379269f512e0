"""One step's tokens, laid out flat. The arrays are made once, at full size, and refilled for each step."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from engine_core.blocks import blocks_for
from engine_core.trailing import TrailingKind
from sampling.transfer import upload


class Tokens:
    """Where each of `count[0]` tokens belongs."""

    def __init__(self, step_array: Callable[[int], NDArray[np.int32]], capacity: int) -> None:
        self.count = step_array(1)
        self.rows = step_array(capacity)
        self.positions = step_array(capacity)
        self.adapters = step_array(capacity)
        """The slot of each one's adapter. 0 is none."""


@dataclass(frozen=True, slots=True)
class Carried:
    """Inputs that the step before drew, and that the host has not read: `drawn[sources[i]]` goes to `targets[i]`."""

    drawn: Tensor
    sources: Sequence[int]
    targets: Sequence[int]

    def write(self, token_ids: Tensor) -> None:
        sources, targets = upload(np.array([self.sources, self.targets], np.int64), token_ids.device)
        # A draw that failed is negative. Its request ends before anything computed from it is used.
        token_ids.index_copy_(0, targets, self.drawn.index_select(0, sources).clamp_(min=0))


class Batch:
    """An array made by `_step_array` or `_row_array` reaches the device and the other ranks with no more code."""

    def __init__(
        self, max_tokens: int, max_rows: int, max_model_len: int, trailing_kinds: Iterable[TrailingKind] = ()
    ) -> None:
        self.step_arrays: list[NDArray[np.int32]] = []
        """Sent whole with each step."""
        self.row_arrays: list[NDArray[np.int32]] = []
        """[row, ...]. They last from step to step, and only `changed_rows` are sent."""
        self.changed_rows: set[int] = set()
        self.carried: Carried | None = None

        self.token_ids = self._step_array(max_tokens)
        self.inputs = Tokens(self._step_array, max_tokens)
        self.ends = copy(self.inputs)
        """The inputs, each at the position of the last in its row that is not a draft."""
        self.ends.positions = self._step_array(max_tokens)
        self.segments = self._step_array(max_tokens)
        """For a cross-encoder, which of its two texts each input is in."""
        self.image_rows = self._step_array(max_tokens)
        """For a model that takes images, where each input's vector is among `image_vectors`, or -1 for text."""
        self.output_indexes = self._step_array(max_tokens)
        """The inputs whose logits are wanted, in the order of the logits."""
        self.outputs = Tokens(self._step_array, max_tokens)
        self.block_tables = self._row_array(max_rows, blocks_for(max_model_len))
        """[row, position // BLOCK_SIZE]"""
        self.trailing_tables = {kind: self._row_array(*self.block_tables.shape) for kind in trailing_kinds}

    def tables_of(self, kind: TrailingKind | None) -> NDArray[np.int32]:
        return self.trailing_tables[kind] if kind else self.block_tables

    def fill(
        self, token_ids: Sequence[int], rows: Sequence[int], positions: Sequence[int], output_indexes: Sequence[int]
    ) -> None:
        """Set `inputs.adapters` first."""
        inputs, outputs = self.inputs, self.outputs
        inputs.count[0] = num_inputs = len(token_ids)
        self.token_ids[:num_inputs] = token_ids
        inputs.rows[:num_inputs] = rows
        inputs.positions[:num_inputs] = positions
        outputs.count[0] = num_outputs = len(output_indexes)
        self.output_indexes[:num_outputs] = output_indexes
        chosen = self.output_indexes[:num_outputs]
        outputs.rows[:num_outputs] = inputs.rows[chosen]
        outputs.positions[:num_outputs] = inputs.positions[chosen]
        outputs.adapters[:num_outputs] = inputs.adapters[chosen]

    def dump(self) -> bytes:
        """The step, less what is carried, for `load` on a batch of the same sizes."""
        rows = np.array([len(self.changed_rows), *self.changed_rows], np.int32)
        return b"".join(part.data for part in [rows, *self.step_arrays, *(each[rows[1:]] for each in self.row_arrays)])

    def load(self, data: bytes) -> None:
        words = np.frombuffer(data, np.int32)
        rows, words = np.split(words[1:], [words[0]])
        self.changed_rows = set(rows.tolist())
        for array in self.step_arrays:
            part, words = np.split(words, [array.size])
            array[:] = part.reshape(array.shape)
        for array in self.row_arrays:
            part, words = np.split(words, [len(rows) * array[0].size])
            array[rows] = part.reshape(-1, *array.shape[1:])

    def _step_array(self, *shape: int) -> NDArray[np.int32]:
        self.step_arrays.append(np.zeros(shape, np.int32))
        return self.step_arrays[-1]

    def _row_array(self, *shape: int) -> NDArray[np.int32]:
        self.row_arrays.append(np.zeros(shape, np.int32))
        return self.row_arrays[-1]
