"""Cases for the losses fused with an LM head: token statistics and cross-entropy."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, float32

import fusedloss
from fusedloss import nn, reference
from fusedloss.kernels.runtime.hardware import cdiv, get_hardware
from fusedloss.perf.cases import lower_bounds, sweep
from fusedloss.perf.cases.family import Family
from fusedloss.perf.cases.inputs import IGNORE_INDEX, make_language_model_inputs
from fusedloss.perf.cases.problems import make_fusedloss_contenders
from fusedloss.perf.harness.accuracy import compute_expected_in_chunks
from fusedloss.perf.harness.case import FUSEDLOSS, BenchmarkProblem, Contender

QUANTIZED_ERROR_LIMIT = 0.02  # for the gradients with tail="8bit"
CHUNK_SIZES = 2048, 4096, 8192, 16384  # token counts that the chunked peers' `-best` rows try
LLAMA_3_8B, QWEN_3_0_6B = "8192x4096x128256/bfloat16", "16384x1024x151936/bfloat16"
GEMMA_2_2B, GPT_2 = "8192x2304x256000/bfloat16", "16384x768x50257/bfloat16"

FAMILY = Family(
    axes=("tokens", "hidden size", "vocabulary"),
    small_calls=["256x64x4096/bfloat16"],
    sweep=sweep.LM_HEAD,
)


@FAMILY.add(
    standard=[
        LLAMA_3_8B,
        QWEN_3_0_6B,
        *(f"{model}/no_entropy" for model in (LLAMA_3_8B, QWEN_3_0_6B)),
        f"{LLAMA_3_8B}/no_entropy/workspace_mib=2400",
        f"{LLAMA_3_8B}/no_entropy/frozen_head",
        f"{LLAMA_3_8B}/no_entropy/top_k=64",
        f"{LLAMA_3_8B}/no_entropy/per_token_temperature",
        *(f"{LLAMA_3_8B}/no_entropy/support={count}" for count in (64, 2048)),
    ],
    cpu=[
        "16x32x100/bfloat16",
        "16x32x100/bfloat16/no_entropy/top_k=4",
        "16x32x100/float32/support=8/per_token_temperature",
    ],
)
def linear_token_stats(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    *,
    no_entropy: bool = False,
    frozen_head: bool = False,
    top_k: int = 0,
    support: int = 0,
    per_token_temperature: bool = False,
    workspace_mib: int | None = None,
) -> BenchmarkProblem:
    """Build a case that scores each token's `top_k` classes, or normalizes over its top `support` classes.

    With `support`, the target is one of those classes, as a sampled token is.
    """
    token_count, _, vocabulary_size = shape
    for name, count in (("top_k", top_k), ("support", support)):
        if count > vocabulary_size:
            raise ValueError(f"{name} is {count}, but must be at most the vocabulary size, {vocabulary_size}")
    inputs = make_language_model_inputs(shape, dtype)
    inputs["head"].requires_grad_(not frozen_head)
    matmul_bound = lower_bounds.make_head_matmul_bound(**inputs)
    lower_bound = matmul_bound._replace(
        prepare=lambda hidden, head, target, *_: matmul_bound.prepare(hidden, head, target)
    )
    if top_k:
        inputs["score_ids"] = _find_top_classes(inputs["hidden"], inputs["head"], top_k)
    if support:
        inputs["support_ids"] = _find_top_classes(inputs["hidden"], inputs["head"], support)
        inputs["target"] = inputs["support_ids"].gather(1, torch.randint(support, (token_count, 1)))[:, 0]
    if per_token_temperature:
        inputs["temperature"] = (0.5 + torch.rand(token_count)).to(dtype)
    option_names = list(inputs)[3:]

    def bind(compute_stats: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Return `compute_stats` as a function of all `inputs` in order."""
        return lambda hidden, head, target, *options: compute_stats(
            hidden, head, target, entropy=has_entropy, **dict(zip(option_names, options, strict=True))
        )

    has_entropy = not no_entropy
    grad_output = torch.randn(token_count, 1 + has_entropy + top_k) / token_count
    fused_fn = partial(fusedloss.linear_token_stats, workspace_mib=workspace_mib)
    contenders = {FUSEDLOSS: Contender(bind(partial(_compute_token_stats, fused_fn)))}
    if workspace_mib is None:
        contenders |= {
            "eager": Contender(bind(_compute_eager_token_stats)),
            "torch.compile": Contender(bind(_compute_eager_token_stats), is_compiled=True),
            "trl": Contender(bind(_compute_trl_token_stats)),
        }
        if not (support or per_token_temperature):
            contenders["liger"] = Contender(bind(_compute_liger_token_stats))
    reference_fn = bind(partial(_compute_token_stats, reference.linear_token_stats))
    compute_expected = partial(
        compute_expected_in_chunks, reference_fn, inputs, vocabulary_size, grad_output, unbatched_inputs=("head",)
    )
    output_description = (
        "log-probability" + " and entropy" * has_entropy + f", and the scores of its top {top_k}" * bool(top_k)
    )
    note = f"The loss is each token's {output_description}; each value gets a gradient."
    return BenchmarkProblem(
        inputs, contenders, lower_bound, compute_expected, grad_output, note, unbatched_inputs=("head",)
    )


@torch.no_grad()
def _find_top_classes(hidden: Tensor, head: Tensor, count: int) -> Tensor:
    return torch.cat([(chunk @ head.T).topk(count).indices for chunk in hidden.split(1024)])


def _stack_columns(*results: Tensor | None) -> Tensor:
    """Return the `results` that are not None as one matrix, with a row for each token."""
    return torch.column_stack([result for result in results if result is not None])


def _compute_token_stats(
    function: Callable[..., Any], hidden: Tensor, head: Tensor, target: Tensor, *, entropy: bool, **options: Tensor
) -> Tensor:
    """Call `function`, which has the signature of `linear_token_stats`, and stack its outputs."""
    result = function(hidden, head, target, **options)
    stats, scores = result if "score_ids" in options else (result, None)
    return _stack_columns(stats.log_prob, stats.entropy if entropy else None, scores)


def _compute_eager_token_stats(
    hidden: Tensor,
    head: Tensor,
    target: Tensor,
    *,
    entropy: bool,
    score_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    temperature: Tensor | None = None,
) -> Tensor:
    logits = F.linear(hidden, head).float()
    log_probs = (logits if temperature is None else logits / temperature[:, None]).log_softmax(1)
    log_prob = -F.nll_loss(log_probs, target, reduction="none")
    scores = None if score_ids is None else log_probs.gather(1, score_ids)
    if support_ids is not None:
        log_mass = log_probs.gather(1, support_ids).logsumexp(1)
        log_prob, scores = log_prob - log_mass, None if scores is None else scores - log_mass[:, None]
    return _stack_columns(log_prob, -(log_probs.exp() * log_probs).sum(1) if entropy else None, scores)


def _compute_trl_token_stats(
    hidden: Tensor, head: Tensor, target: Tensor, *, entropy: bool, temperature: Tensor | None = None, **ids: Tensor
) -> Tensor:
    if temperature is not None:  # TRL takes only a number. Without a bias or a soft cap, this is equivalent.
        hidden = hidden / temperature[:, None]
    outputs = ("entropy",) * entropy
    log_prob, entropies, *_, scores = _call_trl_head(
        hidden, head, target, outputs, ids.get("score_ids"), support_ids=ids.get("support_ids")
    )
    return _stack_columns(log_prob, entropies, scores)


def _call_trl_head(
    hidden: Tensor,
    head: Tensor,
    target: Tensor,
    outputs: tuple[str, ...],
    score_ids: Tensor | None = None,
    softcap: float | None = None,
    support_ids: Tensor | None = None,
) -> Any:
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE, _ChunkedLogProbFunction

    bias, temperature, logit_scale = None, 1.0, 1.0
    options = temperature, _CHUNKED_LOGPROB_CHUNK_SIZE, softcap, logit_scale, outputs, support_ids, score_ids, None
    return _ChunkedLogProbFunction.apply(hidden, head, bias, target, *options)


def _compute_liger_token_stats(
    hidden: Tensor, head: Tensor, target: Tensor, score_ids: Tensor | None = None, *, entropy: bool
) -> Tensor:
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as ScaledCrossEntropy

    results = ScaledCrossEntropy.apply(hidden, head, target, return_entropy=entropy, selected_token_ids=score_ids)
    loss, *other_outputs = results if isinstance(results, tuple) else (results,)
    return _stack_columns(-loss, *other_outputs)


@FAMILY.add(
    standard=[
        LLAMA_3_8B,
        QWEN_3_0_6B,
        GPT_2,
        f"{GEMMA_2_2B}/softcap=30.0",
        *(f"{model}/ignored=0.6" for model in (LLAMA_3_8B, QWEN_3_0_6B)),
        *(f"{model}/workspace_mib=256" for model in (LLAMA_3_8B, QWEN_3_0_6B)),
        f"{LLAMA_3_8B}/frozen_head",
        *(f"{model}/return_stats" for model in (LLAMA_3_8B, QWEN_3_0_6B)),
        "512x4096x128256/bfloat16",
        "131072x1024x151936/bfloat16",
        *(f"{model}/tail=8bit" for model in (LLAMA_3_8B, QWEN_3_0_6B, GEMMA_2_2B)),
        *(f"{model}/ignored=0.6/tail=8bit" for model in (LLAMA_3_8B, QWEN_3_0_6B)),
    ],
    cpu=[
        "16x32x257/bfloat16",
        "16x32x500/bfloat16/tail=8bit",
        "16x32x100/float32/ignored=0.6/softcap=30.0",
        "16x32x100/bfloat16/return_stats",
    ],
)
def linear_cross_entropy(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    *,
    softcap: float | None = None,
    ignored: float = 0.0,
    frozen_head: bool = False,
    workspace_mib: int | None = None,
    tail: Literal["exact", "8bit"] = "exact",
    return_stats: bool = False,
) -> BenchmarkProblem:
    token_count, hidden_size, vocabulary_size = shape
    inputs = make_language_model_inputs(shape, dtype, ignored)
    inputs["head"].requires_grad_(not frozen_head)

    def compute_eager_loss(hidden: Tensor, head: Tensor, target: Tensor, logits_dtype: torch.dtype = float32) -> Tensor:
        logits = F.linear(hidden, head).to(logits_dtype)
        return F.cross_entropy(softcap * torch.tanh(logits / softcap) if softcap else logits, target)

    contenders = make_fusedloss_contenders(
        "linear_cross_entropy", _ExternalWeightModule, softcap=softcap, workspace_mib=workspace_mib, tail=tail
    )
    if return_stats:
        contenders = _make_stats_contenders(shape, softcap=softcap, workspace_mib=workspace_mib, tail=tail)
    elif tail != "exact":
        contenders[f"{FUSEDLOSS}-exact"] = Contender(partial(contenders[FUSEDLOSS].loss, tail="exact"))
    has_peers = workspace_mib is None and not return_stats
    if has_peers:  # peers lack `workspace_mib`, so they would repeat the case without it
        contenders |= {
            "eager": Contender(compute_eager_loss),
            **({"eager-best": Contender(partial(compute_eager_loss, logits_dtype=dtype))} if dtype != float32 else {}),
            "torch.compile": Contender(compute_eager_loss, is_compiled=True),
            "liger": Contender(partial(_compute_liger_loss, softcap=softcap)),
            "liger-best": Contender(partial(_compute_liger_loss, softcap=softcap), configs=_list_liger_configs(shape)),
            "cut-cross-entropy": Contender(partial(_compute_cce_loss, softcap=softcap)),
            "cut-cross-entropy-best": Contender(partial(_compute_cce_loss, softcap=softcap, impl="torch_compile")),
        }
    if has_peers and softcap is None:
        chunk_sizes = _list_chunk_sizes(token_count)
        # Quack raises if a chunk's token count equals the hidden size, and accesses illegal memory from 2**31 logits.
        quack_sizes = [size for size in chunk_sizes if size != hidden_size and size * vocabulary_size < 2**31]
        quack_configs = [{"chunk_size": size} for size in quack_sizes or [128]]
        torch_configs = [{"batch_chunk_size": size, "chunking_method": None} for size in chunk_sizes]
        get_torch_variant = partial(_get_torch_variant, dtype)
        contenders |= {
            "liger-cute": Contender(_compute_liger_cute_loss),
            "quack": Contender(_compute_quack_loss),
            "quack-best": Contender(_compute_quack_loss, configs=quack_configs),
            "torch-chunked": Contender(_compute_torch_chunked_loss, get_variant=get_torch_variant),
            "torch-chunked-best": Contender(
                _compute_torch_chunked_loss, configs=torch_configs, get_variant=get_torch_variant
            ),
        }

    reference_fn: Callable[..., Any] = partial(reference.linear_cross_entropy, softcap=softcap, reduction="none")
    compute_expected = partial(
        compute_expected_in_chunks,
        reference_fn,
        inputs,
        vocabulary_size,
        divisor=token_count - round(ignored * token_count),
        unbatched_inputs=("head",),
    )
    error_limits = {} if tail == "exact" else {"hidden": QUANTIZED_ERROR_LIMIT, "head": QUANTIZED_ERROR_LIMIT}
    return BenchmarkProblem(
        inputs,
        contenders,
        lower_bounds.make_head_matmul_bound(**inputs),
        compute_expected,
        unbatched_inputs=("head",),
        error_limits=error_limits,
    )


def _list_chunk_sizes(token_count: int) -> list[int]:
    return sorted({min(size, token_count) for size in CHUNK_SIZES})


def _list_liger_configs(shape: tuple[int, ...]) -> list[dict[str, int]]:
    """Return the `chunk_mem_const` values that approximate `CHUNK_SIZES`.

    Liger divides the tokens into `ceil(vocabulary / (chunk_mem_const * hidden size))` chunks.
    """
    token_count, hidden_size, class_count = shape
    chunk_counts = [cdiv(token_count, size) for size in _list_chunk_sizes(token_count)]
    return [{"chunk_mem_const": cdiv(class_count, count * hidden_size)} for count in chunk_counts]


def _make_stats_contenders(shape: tuple[int, ...], softcap: float | None, **options: Any) -> dict[str, Contender]:
    """Return contenders that also compute the accuracy and, except Liger, the entropy. Only the loss is checked."""

    def compute_fused_loss(*inputs: Tensor) -> Tensor:
        return fusedloss.linear_cross_entropy(*inputs, softcap=softcap, return_stats=True, **options)[0]

    def compute_liger_loss(*inputs: Tensor, **config: int) -> Tensor:
        return _compute_liger_loss(*inputs, softcap=softcap, return_token_accuracy=True, **config).loss

    def compute_trl_loss(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
        is_valid = target != IGNORE_INDEX
        log_prob, *_ = _call_trl_head(hidden[is_valid], head, target[is_valid], ("entropy", "is_top1"), softcap=softcap)
        return -log_prob.mean()

    def compute_eager_loss(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
        logits = F.linear(hidden, head).float()
        log_probs = (softcap * torch.tanh(logits / softcap) if softcap else logits).log_softmax(1)
        with torch.no_grad():
            metrics[:] = (log_probs.argmax(1) == target).sum(), (log_probs.exp() * log_probs).sum()
        return F.nll_loss(log_probs, target)

    metrics: list[Tensor] = []  # stored so that torch.compile cannot eliminate them
    return {
        FUSEDLOSS: Contender(compute_fused_loss),
        "eager": Contender(compute_eager_loss),
        "torch.compile": Contender(compute_eager_loss, is_compiled=True),
        "liger": Contender(compute_liger_loss),
        "liger-best": Contender(compute_liger_loss, configs=_list_liger_configs(shape)),
        "trl": Contender(compute_trl_loss),
    }


class _ExternalWeightModule:
    """Calls `LinearCrossEntropyLoss` with the weight as an argument, because each call gets a new leaf tensor."""

    def __init__(self, **options: Any) -> None:
        self.module: Any = nn.LinearCrossEntropyLoss(1, 1, device="meta", **options)
        del self.module.linear.weight

    def __call__(self, hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
        self.module.linear.weight = head
        return self.module(hidden, target)


def _compute_liger_loss(*inputs: Tensor, **options: float | None) -> Any:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(*inputs, **options)


def _compute_liger_cute_loss(*inputs: Tensor) -> Tensor:
    """On sm_90, use Liger's Hopper kernel, which needs multiples of 128 tokens and of 256 classes."""
    if get_hardware(inputs[0]).arch == 90:
        from liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90 import liger_fused_linear_cross_entropy_sm90

        return liger_fused_linear_cross_entropy_sm90(*inputs)

    from liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    return LigerFusedLinearCrossEntropyFunction.apply(*inputs)[0]


def _compute_cce_loss(*inputs: Tensor, **options: Any) -> Tensor:
    import cut_cross_entropy

    return cut_cross_entropy.linear_cross_entropy(*inputs, **options)


def _compute_quack_loss(*inputs: Tensor, **options: int) -> Tensor:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return chunked_linear_cross_entropy(*inputs, **options)


def _compute_torch_chunked_loss(hidden: Tensor, head: Tensor, target: Tensor, **options: Any) -> Tensor:
    from torch.nn import LinearCrossEntropyOptions

    return F.linear_cross_entropy(hidden, head, target, options=LinearCrossEntropyOptions(**options))


def _get_torch_variant(dtype: torch.dtype) -> str:
    """Return the name of the implementation that `F.linear_cross_entropy` uses for `dtype`.

    PyTorch registers its kernel only if it finds matching versions of nvidia-cutlass-dsl and apache-tvm-ffi.
    """
    python_native: Any = torch.backends.python_native  # a module that replaces itself with an object
    operators = python_native.get_dsl_operations("cutedsl", "torch_nn")
    has_kernel = any("linear_cross_entropy" in name for name in operators) and torch.cuda.is_available()
    return "CuTe kernel" if has_kernel and dtype != float32 else "eager loop"
