"""The fused LM head for Megatron Core: an `output_processor` for `GPTModel.forward`."""

# ruff: noqa: E402

from typing import Any, Literal

import megatron.core
from torch import Tensor

from fusedloss.integrations._common.engine_hooks import check_hooks

TESTED_VERSION = "0.21.0"

check_hooks(
    megatron.core,
    TESTED_VERSION,
    {
        "models.gpt:GPTModel.forward": (
            "self, input_ids, position_ids, attention_mask, decoder_input, labels, inference_context, "
            "packed_seq_params, extra_block_kwargs, runtime_gather_output, inference_params, loss_mask, "
            "mtp_input_mask, padding_mask, output_processor, output_processor_context"
        ),
        "tensor_parallel:gather_from_sequence_parallel_region": (
            "input_, tensor_parallel_output_grad, group, output_split_sizes, use_global_buffer"
        ),
    },
)

from megatron.core.tensor_parallel import ColumnParallelLinear, gather_from_sequence_parallel_region

from fusedloss.functional.checks import check_choice
from fusedloss.functional.head import linear_cross_entropy
from fusedloss.integrations._common.forward import replace_forward

__all__ = ["compute_fused_loss"]

_IGNORE_INDEX = -100


def compute_fused_loss(
    *,
    hidden_states: Tensor,
    output_layer: Any,
    output_weight: Tensor | None,
    labels: Tensor | None,
    loss_mask: Tensor | None,
    config: Any,
    reduction: Literal["none", "sum"] = "none",
    workspace_mib: float | None = None,
    **unused_arguments: Any,
) -> Tensor:
    """Compute the loss of `GPTModel.forward` without its logits. Bind the last two options with `functools.partial`.

    Args:
        hidden_states: `(sequence, batch, hidden)`. `GPTModel` passes this and the next five arguments.
        output_layer: the model's `ColumnParallelLinear`.
        output_weight: the embedding's weight if it is tied, else None.
        labels: `(batch, sequence)`.
        loss_mask: `(batch, sequence)`, or None.
        config: the model's `TransformerConfig`.
        reduction: `"none"` returns the `(batch, sequence)` losses, as `GPTModel` does. `"sum"` returns their sum,
            weighted by any `loss_mask`, and skips the matmuls of the tokens whose mask is 0.
        workspace_mib: as in `linear_cross_entropy`.
        **unused_arguments: the other arguments that `GPTModel` passes.
    """
    check_choice("reduction", reduction, ("none", "sum"))
    if labels is None:
        raise ValueError("labels is None, but compute_fused_loss needs them: omit output_processor to get logits")
    _check_output_layer(output_layer, config)
    target, token_weight = labels.T, None
    if reduction == "sum" and loss_mask is not None:
        token_weight = loss_mask.T
        target = target.masked_fill(token_weight == 0, _IGNORE_INDEX)

    def compute_loss(hidden: Tensor) -> Tensor:
        weight, group = output_layer.weight if output_weight is None else output_weight, output_layer.tp_group
        # If a multi-token prediction head adds to `weight.main_grad` itself, DDP would otherwise drop `weight.grad`.
        weight.zero_out_wgrad = True  # type: ignore[union-attr]
        if output_layer.sequence_parallel:  # the gather's backward reduce-scatters the partial gradients
            hidden = gather_from_sequence_parallel_region(hidden, group=group)
        is_sharded = len(weight) < output_layer.output_size
        return linear_cross_entropy(
            hidden,
            weight,
            target,
            linear_bias=output_layer.bias,
            ignore_index=_IGNORE_INDEX,
            reduction=reduction,
            logit_scale=config.mup_output_mult if config.use_mup else 1.0,
            token_weight=token_weight,
            workspace_mib=workspace_mib,
            group=group if is_sharded else None,
            vocab_range=(group.rank() * len(weight), output_layer.output_size) if is_sharded else None,
            reduce_input_grad=not output_layer.sequence_parallel,
        )

    with replace_forward(output_layer, compute_loss):  # with `overlap_param_gather`, its hooks gather the weight
        loss = output_layer(hidden_states)
    return loss.T.contiguous() if reduction == "none" else loss


def _check_output_layer(output_layer: Any, config: Any) -> None:
    if type(output_layer) is not ColumnParallelLinear:
        raise TypeError(
            f"output_layer is a {type(output_layer).__name__}, but must be Megatron's plain ColumnParallelLinear: "
            "omit output_processor for a head with an adapter or quantization"
        )
    if config.defer_embedding_wgrad_compute:
        raise ValueError(
            "defer_embedding_wgrad_compute is True, but must be False, because it stores the logits' gradient"
        )
    if output_layer.gtp_remat_size > 1:
        raise ValueError(f"output_layer.gtp_remat_size is {output_layer.gtp_remat_size}, but must be 1")
