"""One step's tokens, laid out flat. The arrays are made once, at full size, and refilled for each step."""

from collections.abc import Sequence

import numpy as np

from engine_core.blocks import blocks_for


class Tokens:
    """Where each of `count[0]` tokens belongs."""

    def __init__(self, capacity: int) -> None:
        self.count = np.zeros(1, np.int32)
        self.rows = np.zeros(capacity, np.int32)
        self.positions = np.zeros(capacity, np.int32)


class Batch:
    def __init__(self, max_tokens: int, max_rows: int, max_model_len: int) -> None:
        self.token_ids = np.zeros(max_tokens, np.int32)
        self.inputs = Tokens(max_tokens)
        self.output_indexes = np.zeros(max_tokens, np.int32)
        """The inputs whose logits are wanted, in the order of the logits."""
        self.outputs = Tokens(max_tokens)
        self.block_tables = np.zeros((max_rows, blocks_for(max_model_len)), np.int32)
        """[row, position // BLOCK_SIZE]. It lasts from step to step."""

    def fill(
        self, token_ids: Sequence[int], rows: Sequence[int], positions: Sequence[int], output_indexes: Sequence[int]
    ) -> None:
        inputs, outputs = self.inputs, self.outputs
        inputs.count[0] = num_inputs = len(token_ids)
        self.token_ids[:num_inputs] = token_ids
        inputs.rows[:num_inputs] = rows
        inputs.positions[:num_inputs] = positions
        outputs.count[0] = num_outputs = len(output_indexes)
        self.output_indexes[:num_outputs] = output_indexes
        outputs.rows[:num_outputs] = inputs.rows[self.output_indexes[:num_outputs]]
        outputs.positions[:num_outputs] = inputs.positions[self.output_indexes[:num_outputs]]
