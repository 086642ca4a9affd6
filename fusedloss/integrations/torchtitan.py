"""The fused LM head for torchtitan: a replacement for its `ChunkedLossWrapper`."""

# ruff: noqa: E402

from dataclasses import dataclass
from typing import Any

import torchtitan
from torch import Tensor, nn

from fusedloss.integrations._common.engine_hooks import check_hooks

TESTED_VERSION = "0.5.0"

check_hooks(
    torchtitan,
    TESTED_VERSION,
    {
        "components.loss:ChunkedLossWrapper.set_lm_head": "self, lm_head",
        "components.loss:ChunkedLossWrapper.__call__": "self, pred, labels, global_loss_token_counts, loss_inputs",
        "models.common.mtp:MTPCrossEntropyLoss.__call__": "self, pred, labels, global_loss_token_counts, loss_inputs",
        "models.common:Linear._linear": "self, input, weight, bias",
    },
)

from torchtitan.components.loss import IGNORE_INDEX, ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.distributed.parallelism_context import MeshAxisName
from torchtitan.distributed.spmd_types import spmd_mesh_group
from torchtitan.models.common import Linear
from torchtitan.models.common.mtp import MTPCrossEntropyLoss

from fusedloss.functional.dtensors import get_even_vocab_range
from fusedloss.functional.head import linear_cross_entropy
from fusedloss.integrations._common.forward import replace_forward

__all__ = ["FusedLinearLoss"]

type LossAndMetrics = tuple[Tensor, dict[str, Tensor]]


class FusedLinearLoss(ChunkedLossWrapper):
    """Computes the loss, metrics and gradients of `ChunkedLossWrapper` with `linear_cross_entropy`.

    The base class still calls the head and runs its backward, and so manages FSDP and pipeline schedules. It does so
    on one chunk, and the head returns that chunk's summed loss in place of its logits.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(ChunkedLossWrapper.Config):
        """`loss_fn` must configure a `CrossEntropyLoss` or an `MTPCrossEntropyLoss`. `num_chunks` has no effect."""

        workspace_mib: float | None = None
        """As in `linear_cross_entropy`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.num_chunks, self.workspace_mib = 1, config.workspace_mib
        self._metric_sums: dict[str, Tensor] = {}
        loss_fn: Any = self.loss_fn  # type: ignore[has-type]
        if type(loss_fn) is CrossEntropyLoss:
            self.z_loss, self.loss_fn = loss_fn.z_loss_weight or 0.0, self._normalize_loss
        elif type(loss_fn) is MTPCrossEntropyLoss:  # it still weights the predictions' losses
            self.z_loss, loss_fn.cross_entropy_loss = 0.0, self._normalize_loss
        else:
            raise TypeError(
                f"loss_fn configures a {type(loss_fn).__name__}, but must configure a CrossEntropyLoss or an "
                "MTPCrossEntropyLoss: use ChunkedLossWrapper for other losses"
            )
        self.vocab_size: int | None = config.loss_fn.global_vocab_size

    def set_lm_head(self, lm_head: nn.Module) -> None:
        if any(getattr(type(lm_head), name, None) is not getattr(Linear, name) for name in ("forward", "_linear")):
            raise TypeError(
                f"lm_head is a {type(lm_head).__name__}, but must compute what torchtitan's Linear does: "
                "use ChunkedLossWrapper for a head with LoRA, quantization or a softcap"
            )
        super().set_lm_head(lm_head)

    def __call__(
        self,
        pred: Tensor | tuple[Tensor, ...],
        labels: Tensor | tuple[Tensor, ...],
        global_loss_token_counts: Tensor | None = None,
        **loss_inputs: Any,
    ) -> LossAndMetrics:
        targets = iter(labels if isinstance(labels, tuple) else [labels])  # the head is called once for each
        with replace_forward(self.lm_head, lambda hidden: self._compute_loss_sum(hidden, next(targets))):
            return super().__call__(pred, labels, global_loss_token_counts, **loss_inputs)

    def _compute_loss_sum(self, hidden: Tensor, target: Tensor) -> Tensor:
        group, vocab_range = spmd_mesh_group(MeshAxisName.TP), None
        if group is not None and self.vocab_size is not None:
            vocab_range = get_even_vocab_range(self.vocab_size, group.rank(), group.size())
        result = linear_cross_entropy(
            hidden,
            self.lm_head.weight,
            target,
            linear_bias=self.lm_head.bias,
            ignore_index=IGNORE_INDEX,
            reduction="sum",
            z_loss=self.z_loss,
            workspace_mib=self.workspace_mib,
            group=group,
            vocab_range=vocab_range,
            reduce_input_grad=False,  # the decoder sums this gradient over `group`
            return_stats=self.z_loss > 0,
        )
        if isinstance(result, Tensor):
            return result
        loss, stats = result
        means = {"ce_loss/mean": stats.cross_entropy, "z_loss/mean": stats.z_loss / self.z_loss}
        self._metric_sums = {name: mean * stats.tokens for name, mean in means.items()}
        return loss

    def _normalize_loss(
        self, loss_sum: Tensor, labels: Tensor, token_count: Tensor | None, **unused_inputs: Any
    ) -> LossAndMetrics:
        """Replace `CrossEntropyLoss.__call__`. `loss_sum` is the head's output."""
        denominator = 1 if token_count is None else token_count
        return loss_sum / denominator, {name: value / denominator for name, value in self._metric_sums.items()}
