"""What the losses with a temperature share. The temperature is a float, or a device tensor that may be learned."""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.all_pairs.anchor_loss import AnchorLossSpec, AnchorSums
from fusedloss.kernels.embeddings.temperature import load_inverse_temperature
from fusedloss.kernels.runtime.language import tl, triton


class FloatTemperature(NamedTuple):
    temperature: float


class TensorTemperature(NamedTuple):
    temperature: Tensor  # a float32 scalar


class TemperatureOptions(NamedTuple):
    count_nonzero: bool  # a mean counts only the terms above 0; losses/nt_xent.py ignores it
    is_tensor: bool  # the loss function takes `TensorTemperature` and returns `TemperatureSums`


class TemperatureSums(NamedTuple):
    loss: tl.tensor
    terms: tl.tensor
    grad_log_temperature: tl.tensor  # the derivative of `loss` with respect to log(temperature)


def make_temperature_specs(function: triton.JITFunction) -> tuple[AnchorLossSpec, AnchorLossSpec]:
    """Return the specs of `function` for a float temperature and for a tensor temperature."""
    return (
        AnchorLossSpec(function, FloatTemperature, TemperatureOptions, AnchorSums),
        AnchorLossSpec(function, TensorTemperature, TemperatureOptions, TemperatureSums),
    )


@triton.jit
def get_logit_scale(parameters: FloatTemperature, options: tl.constexpr) -> tl.tensor:
    """Return `1 / parameters.temperature`, or NaN for a tensor that is not positive."""
    return load_inverse_temperature(parameters.temperature) if options.is_tensor else 1.0 / parameters.temperature


@triton.jit
def finalize_sums(sums: TemperatureSums, scale: tl.tensor, options: tl.constexpr) -> AnchorSums | TemperatureSums:
    """Return `sums` as the record that the spec declares. For a float, the compiler removes the unused derivative.

    If the temperature is a tensor and its inverse `scale` is NaN, every anchor's loss is NaN and counts in a mean.
    """
    if options.is_tensor:
        is_valid = scale == scale
        loss, terms = tl.where(is_valid, sums.loss, scale), tl.where(is_valid, sums.terms.to(tl.float32), 1.0)
        sums = TemperatureSums(loss, terms, sums.grad_log_temperature)
    return sums if options.is_tensor else AnchorSums(sums.loss, sums.terms)
