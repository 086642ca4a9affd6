"""The records that describe one call of the chunked linear layer, and its gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusedloss.kernels.common.softmax import SoftmaxOptions


class NeedsGrad(NamedTuple):
    """Which gradients to compute."""

    hidden: bool
    weight: bool
    bias: bool


class LinearGradients(NamedTuple):
    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


class LinearOperands(NamedTuple):
    """The tensors that define the logits, `(hidden @ weight.T) * token_scale * class_scale + bias`, and the targets."""

    hidden: Tensor  # (..., D)
    weight: Tensor  # (V, D)
    target: Tensor  # (...)
    bias: Tensor | None = None  # (V,)
    class_weight: Tensor | None = None  # (V,)
    # Constant float32 factors on the dot products. They require `LinearConfig.has_float32_gradients`.
    token_scale: Tensor | None = None  # (N,)
    class_scale: Tensor | None = None  # (V,)
    temperature: Tensor | None = None  # (...), contiguous: see `Affine.temperature`


class LinearConfig(NamedTuple):
    """The settings that determine precision, buffers and chunk sizes."""

    softmax: SoftmaxOptions  # the ignore index, the logit scale and the soft cap apply to every loss
    dtype: torch.dtype  # of the matmuls' operands
    needs_grad: NeedsGrad
    autocast: bool = False  # the bias is rounded to `dtype` too
    workspace_mib: float = 0.0  # 0 selects the default budget
    # For a caller that normalizes the inputs' rows. Its backward removes each gradient's component along the input's
    # row, which may be most of it. Gradients are then float32, and the hidden states are not scaled and rounded again,
    # which would add errors in all directions.
    has_float32_gradients: bool = False
    has_distinct_targets: bool = False  # no two tokens share a target: see target_rounding.py
    tile_stat_count: int = 2  # float32 values that the epilogue stores for each token and tile column
    has_float32_weight_grad: bool = False  # the weight's gradient is float32 even if the weight is 16-bit
