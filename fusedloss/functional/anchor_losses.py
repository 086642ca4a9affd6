"""Connects the public all-pairs losses to their per-anchor loss functions in kernels/all_pairs/losses."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedloss.autograd.all_pairs import AllPairsCall, AllPairsLoss, PairOperators
from fusedloss.autograd.info_nce import TemperatureGradient
from fusedloss.functional.checks import check_number
from fusedloss.functional.labeled_batch import apply_batch_function, sum_over_anchors
from fusedloss.kernels.all_pairs.temperature import (
    FloatTemperature,
    TemperatureOptions,
    TemperatureSums,
    TensorTemperature,
)
from fusedloss.pairing import Pairing


def check_optional_number(name: str, value: float | None) -> float | None:
    """Return `value` as a finite float, or None. A parameter that is None is a compile-time constant of the kernels."""
    return None if value is None else check_number(name, value)


def apply_anchor_loss(
    operators: PairOperators, pairing: Pairing, parameters: Any, options: Any, reduction: str
) -> tuple[Tensor, Tensor]:
    """Apply `operators` to `pairing`, and return the loss and a `(fields, anchors)` table.

    `parameters` and `options` are the run-time and compile-time arguments of the per-anchor loss function, and the
    table holds the sums that it returns: see kernels/all_pairs/anchor_loss.py.
    """
    # The suffix "_nonzero" is removed, because `options.count_nonzero` already selects the terms that a mean counts.
    call = AllPairsCall(operators, (parameters, options), reduction.removesuffix("_nonzero"))
    return apply_batch_function(AllPairsLoss, pairing, call)


def apply_temperature_loss(
    operators: list[PairOperators], pairing: Pairing, temperature: float | Tensor, reduction: str
) -> Tensor:
    """Return the loss at `temperature`. `operators` are those of the two specs from `make_temperature_specs`."""
    float_operators, tensor_operators = operators
    options = TemperatureOptions(count_nonzero=reduction == "mean_nonzero", is_tensor=isinstance(temperature, Tensor))
    if not isinstance(temperature, Tensor):
        return apply_anchor_loss(float_operators, pairing, FloatTemperature(temperature), options, reduction)[0]

    # Copy it, because backward reads it again, and the caller may have clamped or updated it in place by then.
    temperature = temperature.to(torch.float32, copy=True).reshape(())
    parameters = TensorTemperature(temperature.detach())
    loss, table = apply_anchor_loss(tensor_operators, pairing, parameters, options, reduction)
    if not temperature.requires_grad:
        return loss
    grad_log_temperature = _reduce_grad_log_temperature(TemperatureSums(*table.unbind()), reduction, pairing.group)
    return TemperatureGradient.apply(loss, grad_log_temperature.float(), temperature)


def _reduce_grad_log_temperature(sums: TemperatureSums, reduction: str, group: dist.ProcessGroup | None) -> Tensor:
    """Reduce `sums.grad_log_temperature` over the anchors in the same way as their losses."""
    if reduction == "none":
        return sums.grad_log_temperature
    total = sums.grad_log_temperature.sum()
    if reduction == "sum":
        return total
    mean = total / sum_over_anchors(sums.terms[None], group)[0].clamp_min(1)
    return mean if group is None else mean * dist.get_world_size(group)  # DDP divides gradients by the world size
