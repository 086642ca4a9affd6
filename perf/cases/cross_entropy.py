"""Cases for cross-entropy, focal loss and token statistics on given logits."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss import nn, reference
from fusedloss.functional.token_stats import token_stats as fused_token_stats
from fusedloss.perf.cases import lower_bounds, sweep
from fusedloss.perf.cases.elementwise import GAMMA
from fusedloss.perf.cases.family import Family
from fusedloss.perf.cases.inputs import make_classification_inputs
from fusedloss.perf.cases.problems import make_fusedloss_contenders, make_problem, use_chunked_reference
from fusedloss.perf.harness.accuracy import compute_expected_in_chunks
from fusedloss.perf.harness.case import FUSEDLOSS, BenchmarkProblem, Contender
from fusedloss.reference.token_stats import token_stats as reference_token_stats

_LANGUAGE_MODEL_SHAPES = "8192x32000,50257,128256/bfloat16", "4096x262144/bfloat16"

FAMILY = Family(
    axes=("rows", "classes", "..."),
    small_calls=["256x1000/float32"],
    sweep=sweep.make_case_names(
        f"{sweep.ROW_COUNTS}x1000",
        f"1024x{sweep.CLASS_COUNTS}",
        "7x1000000",
        "100000x2,10",
        sweep.SEGMENTATION_SHAPE,
        base_shape=(8192, 32000),
    ),
)


@FAMILY.add(
    standard=[
        *_LANGUAGE_MODEL_SHAPES,
        *(f"{name}/upstream=0.375" for name in _LANGUAGE_MODEL_SHAPES),
        "8192x50257,128256/bfloat16/reduction=none",
        "8192x50257,128256/float16/upstream=32768",  # a loss scale
        "4194304x10/bfloat16",
        "131072x1000/bfloat16",
        "1024x1000000/bfloat16",
        "8x19x512x1024/bfloat16",
        "4x50257x2048/bfloat16/transposed",
        "256x1000/float32",
    ],
    cpu=[
        "8x1001/bfloat16",
        "8x100/float16/upstream=32768",
        "32x10/float32/reduction=none",
        "2x50x4/float32/transposed",
    ],
)
def cross_entropy(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    upstream: float | None = None,
    transposed: bool = False,
) -> BenchmarkProblem:
    """Build a case whose `grad_output` is `upstream`. The default is 1, or random if `reduction` is "none".

    With `transposed`, the classes are innermost in memory, as in a language model's `logits.transpose(1, 2)`.
    """
    if transposed and len(shape) != 3:
        raise ValueError(f"transposed needs a shape of sequences x classes x positions, not {shape}")
    inputs = make_classification_inputs(shape, dtype)
    if transposed:
        inputs["logits"] = inputs["logits"].detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
    logits, target = inputs.values()

    def compute_float32_loss(logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits.float(), target, reduction=reduction)

    def compute_liger_loss(logits: Tensor, target: Tensor, **options: bool) -> Tensor:
        from liger_kernel.transformers.functional import liger_cross_entropy

        return liger_cross_entropy(*_flatten_to_rows(logits, target), reduction=reduction, **options)

    def compute_quack_loss(logits: Tensor, target: Tensor, **options: bool) -> Tensor:
        import quack

        return quack.cross_entropy(*_flatten_to_rows(logits, target), reduction=reduction, **options)

    contenders = make_fusedloss_contenders("cross_entropy", nn.CrossEntropyLoss, reduction=reduction) | {
        "eager": Contender(partial(F.cross_entropy, reduction=reduction)),
        "torch.compile": Contender(compute_float32_loss, is_compiled=True),
    }
    if transposed and reduction != "none":
        contenders["eager-best"] = Contender(
            lambda *tensors: F.cross_entropy(*_flatten_to_rows(*tensors), reduction=reduction)
        )
        contenders["torch.compile-best"] = Contender(
            lambda *tensors: compute_float32_loss(*_flatten_to_rows(*tensors)), is_compiled=True
        )
    contenders["liger"] = Contender(compute_liger_loss, overwrites_inputs=True)
    if reduction == "none":  # with other reductions, Liger is always in place
        contenders["liger-best"] = Contender(partial(compute_liger_loss, in_place=True), overwrites_inputs=True)
    contenders |= {
        "quack": Contender(compute_quack_loss),
        "quack-best": Contender(partial(compute_quack_loss, inplace_backward=True), overwrites_inputs=True),
    }

    grad_output = None if upstream is None else torch.tensor(float(upstream))
    if reduction == "none":
        grad_output = torch.rand(target.shape) if upstream is None else torch.full(target.shape, float(upstream))
    divisor = {"mean": target.numel(), "sum": 1, "none": None}[reduction]
    compute_expected = partial(
        compute_expected_in_chunks,
        partial(reference.cross_entropy, reduction="none"),
        inputs,
        logits[0].numel(),
        grad_output,
        divisor=divisor,
    )
    return BenchmarkProblem(
        inputs, contenders, lower_bounds.COPY, compute_expected, grad_output, term_count=divisor or 1
    )


@FAMILY.add(standard=["8192x32000/bfloat16"], cpu=["8x100/bfloat16"])
def focal_loss(shape: tuple[int, ...], dtype: torch.dtype) -> BenchmarkProblem:
    def compute_eager_loss(logits: Tensor, target: Tensor) -> Tensor:
        losses = F.cross_entropy(logits.float(), target, reduction="none")
        return ((1 - (-losses).exp()) ** GAMMA * losses).mean()

    inputs = make_classification_inputs(shape, dtype)
    problem = make_problem("focal_loss", nn.FocalLoss, inputs, compute_eager_loss, lower_bounds.COPY)
    return use_chunked_reference(problem, "focal_loss", inputs["target"].numel())


@FAMILY.add(
    standard=[
        "8192x50257,151936/bfloat16",
        "8192x151936/bfloat16/temperature=0.7",
        "8192x151936/bfloat16/per_token_temperature",
    ],
    cpu=["8x1001/bfloat16", "8x100/float32/per_token_temperature"],
)
def token_stats(
    shape: tuple[int, ...], dtype: torch.dtype, *, temperature: float = 1.0, per_token_temperature: bool = False
) -> BenchmarkProblem:
    """Build a case with `shape[1]` classes, as in the rest of the family, but on the last axis of the logits.

    With `per_token_temperature`, each token's temperature is `temperature` times a random factor from 0.5 to 1.5.
    """
    logits, target = make_classification_inputs(shape, dtype).values()
    inputs = {"logits": logits.detach().movedim(1, -1).contiguous().requires_grad_(), "target": target}
    if per_token_temperature:
        inputs["temperature"] = (temperature * (0.5 + torch.rand(target.shape))).to(dtype)

    def compute_eager_stats(logits: Tensor, target: Tensor, temperature: float | Tensor) -> tuple[Tensor, ...]:
        logits = logits.float()
        if isinstance(temperature, Tensor):
            logits = logits / temperature[..., None]
        elif temperature != 1:
            logits = logits / temperature
        log_probs = logits.log_softmax(-1)
        return log_probs.gather(-1, target[..., None])[..., 0], -(log_probs.exp() * log_probs).sum(-1)

    def compute_trl_stats(logits: Tensor, target: Tensor, temperature: float | Tensor) -> tuple[Tensor, ...]:
        from trl.trainer.utils import selective_log_softmax_and_entropy

        if isinstance(temperature, Tensor):  # TRL takes only a number
            logits, temperature = logits / temperature[..., None], 1.0
        return selective_log_softmax_and_entropy(logits, target, temperature=temperature)

    def stack_outputs(compute_stats: Callable[..., tuple[Tensor, ...]]) -> Callable[..., Tensor]:
        def compute_outputs(logits: Tensor, target: Tensor, temperature: float | Tensor = temperature) -> Tensor:
            return torch.stack(compute_stats(logits, target, temperature=temperature)[:2], -1)

        return compute_outputs

    contenders = {
        FUSEDLOSS: Contender(stack_outputs(fused_token_stats)),
        "eager": Contender(stack_outputs(compute_eager_stats)),
        "torch.compile": Contender(stack_outputs(compute_eager_stats), is_compiled=True),
        "trl": Contender(stack_outputs(compute_trl_stats)),
    }
    grad_output = torch.randn(*target.shape, 2)
    reference_fn = stack_outputs(reference_token_stats)
    compute_expected = partial(compute_expected_in_chunks, reference_fn, inputs, logits[0].numel(), grad_output)
    note = "The loss is each token's log-probability and entropy; both get a gradient."
    return BenchmarkProblem(inputs, contenders, lower_bounds.COPY, compute_expected, grad_output, note, term_count=1)


def _flatten_to_rows(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return `logits` as (rows, classes) and `target` as (rows,)."""
    return (logits, target) if logits.dim() == 2 else (logits.movedim(1, -1).flatten(0, -2), target.flatten())
