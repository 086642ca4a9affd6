"""A deferred call of a model's head, which can later run either fused with a loss or unfused."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedloss.integrations.transformers._heads import (
    LinearOperands,
    call_with_operands,
    get_vocab_size,
    snapshot_operands,
)


class HeadCall:
    """The call `head(hidden)` and its autocast state. `output` is set only if the head cannot be fused and has run."""

    def __init__(self, model: nn.Module, head: nn.Module, hidden: Tensor, output: Tensor | None) -> None:
        self.model, self.head, self.hidden, self.output = model, head, hidden, output
        self.device_type = hidden.device.type
        self.uses_autocast = torch.is_autocast_enabled(self.device_type)
        self.dtype = torch.get_autocast_dtype(self.device_type) if self.uses_autocast else hidden.dtype
        self.saved_operands: LinearOperands | None = None

    def run_fused[Result](self, function: Callable[[LinearOperands], Result], save_operands: bool) -> Result:
        """Call `function` in place of the head's matmul. With `save_operands`, also set `saved_operands`."""

        # The nested annotation is quoted because torch.compile 2.11 cannot trace a closure over a type parameter.
        def call_and_save(operands: LinearOperands) -> "tuple[Result, LinearOperands | None]":
            result = function(operands)
            if not self.uses_autocast:
                self.dtype = operands.hidden.dtype  # FSDP may have cast the head's input
            return result, snapshot_operands(self.model, self.head, operands, self.dtype) if save_operands else None

        # The snapshot is an output of the head, so that a gradient of the logits alone also runs the head's hooks.
        with self._restore_autocast():
            result, self.saved_operands = call_with_operands(self.head, self.hidden, call_and_save)
        return result

    def compute_logits(self) -> Tensor:
        if self.output is not None:
            return self.output
        with self._restore_autocast():
            return self.head(self.hidden) if self.saved_operands is None else F.linear(*self.saved_operands)

    def get_logits_shape(self) -> torch.Size:
        if self.output is not None:
            return self.output.shape
        vocab_size = get_vocab_size(self.head) if self.saved_operands is None else self.saved_operands.weight.shape[0]
        return torch.Size((*self.hidden.shape[:-1], vocab_size))

    def _restore_autocast(self) -> torch.autocast:
        return torch.autocast(self.device_type, self.dtype if self.uses_autocast else None, enabled=self.uses_autocast)
