"""Cases for InfoNCE between queries and keys."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss import nn
from fusedloss.functional.info_nce_directions import compute_multi_direction_loss
from fusedloss.perf.cases import lower_bounds, sweep
from fusedloss.perf.cases.all_pairs import make_peer_supcon_loss
from fusedloss.perf.cases.family import Family
from fusedloss.perf.cases.inputs import make_correlated_views
from fusedloss.perf.cases.problems import METRIC_LEARNING_PEER, make_problem
from fusedloss.perf.harness import accuracy
from fusedloss.perf.harness.case import FUSEDLOSS, BenchmarkProblem, Contender, LossAndGradients
from fusedloss.reference.common import upcast

TEMPERATURE = 0.05
RANKING_PEER = "sentence-transformers"
ALL_DIRECTIONS = ("query_to_doc", "doc_to_query", "query_to_query", "doc_to_doc")

FAMILY = Family(
    axes=("rows", "dimension"),
    standard=["32768x768/bfloat16"],
    small_calls=["256x512/float32"],
    sweep=sweep.make_case_names(f"{sweep.ROW_COUNTS}x128", f"1024x{sweep.DIMENSIONS}", base_shape=(8192, 768)),
)


@FAMILY.add(
    standard=[
        "32768x768/bfloat16/symmetric",
        "32768x768/bfloat16/labelled",
        "4096x768/bfloat16/keys=65536",
        "32768x768/bfloat16/false_negative_margin=0.1",
        "16384x768/bfloat16/hardness=5.0",
        "16384x768/bfloat16/four_directions",
    ],
    cpu=[
        "16x32/bfloat16/symmetric",
        "8x32/float32/keys=20",
        "8x32/float32/false_negative_margin=0.1/hardness=5.0",
        "8x32/float32/four_directions",
    ],
    small_calls=["256x512/float32/symmetric"],
)
def info_nce_loss(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    *,
    symmetric: bool = False,
    keys: int | None = None,
    labelled: bool = False,
    false_negative_margin: float | None = None,
    hardness: float = 0.0,
    four_directions: bool = False,
) -> BenchmarkProblem:
    """Build a case with `keys` keys (default: one per query). With `labelled`, keys share their labels in pairs.

    `four_directions` selects sentence-transformers' joint softmax over `ALL_DIRECTIONS`, and takes no other option.
    """
    query_count, key_count = shape[0], keys or shape[0]
    if key_count < query_count:
        raise ValueError(f"keys is {keys}, but must be at least the {query_count} rows")
    queries, all_keys = make_correlated_views(2, (key_count, shape[1]), dtype)
    inputs = {"queries": queries[:query_count].detach().clone().requires_grad_(), "keys": all_keys}
    if four_directions:
        if symmetric or keys or labelled or false_negative_margin is not None or hardness:
            raise ValueError("four_directions cannot be combined with another option of info_nce_loss")
        return _make_four_direction_problem(inputs)
    indices, labels = torch.arange(key_count), torch.randperm(key_count) // 2 if labelled else None

    def compute_eager_loss(queries: Tensor, keys: Tensor) -> Tensor:
        logits = (F.normalize(queries) @ F.normalize(keys).T).float() / TEMPERATURE
        target = indices[: len(queries)]
        if labels is not None:
            is_duplicate = (labels[target, None] == labels[: len(keys)]) & (target[:, None] != indices[: len(keys)])
            logits = logits.masked_fill(is_duplicate, -torch.inf)
        loss = F.cross_entropy(_adjust_negatives(logits, false_negative_margin, hardness), target)
        if not symmetric:
            return loss
        reverse_logits = _adjust_negatives(logits[:, : len(queries)].T, false_negative_margin, 0.0)
        return (loss + F.cross_entropy(reverse_logits, target)) / 2

    def compute_peer_loss(queries: Tensor, keys: Tensor) -> Tensor:
        """Use SupCon, which equals InfoNCE with one positive per anchor. `NTXentLoss` needs memory for rows cubed."""
        return make_peer_supcon_loss(TEMPERATURE)(queries, indices[: len(queries)], None, keys, indices[: len(keys)])

    lower_bound = lower_bounds.make_head_matmul_bound(inputs["queries"], all_keys)
    options: dict[str, Any] = {"temperature": TEMPERATURE, "symmetric": symmetric}
    options |= {"false_negative_margin": false_negative_margin, "hardness": hardness}
    if labelled:
        return make_problem(
            "info_nce_loss", _make_labeled_module, inputs, compute_eager_loss, lower_bound, key_labels=labels, **options
        )
    problem = make_problem("info_nce_loss", nn.InfoNCELoss, inputs, compute_eager_loss, lower_bound, **options)
    if symmetric or false_negative_margin is not None:
        return problem
    if hardness:
        peer_loss = partial(_compute_ranking_peer_loss, hardness_mode="all_negatives", hardness_strength=hardness)
        problem.contenders[RANKING_PEER] = Contender(peer_loss)
    else:
        problem.contenders[METRIC_LEARNING_PEER] = Contender(compute_peer_loss)
    return problem


def _adjust_negatives(logits: Tensor, margin: float | None, hardness: float) -> Tensor:
    """Apply `false_negative_margin` and `hardness` to `logits`, whose diagonal holds the positives."""
    if margin is None and not hardness:
        return logits
    constant_logits, positives = logits.detach(), logits.diagonal()
    if hardness:
        logits = logits + hardness * TEMPERATURE * constant_logits
    if margin is not None:
        logits = logits.masked_fill(constant_logits > positives.detach()[:, None] - margin / TEMPERATURE, -torch.inf)
    return logits.diagonal_scatter(positives)


def _make_four_direction_problem(inputs: dict[str, Tensor]) -> BenchmarkProblem:
    """Return the problem of the function that the drop-in for `MultipleNegativesRankingLoss` calls."""
    fused_loss = partial(
        compute_multi_direction_loss,
        directions=ALL_DIRECTIONS,
        is_joint=True,
        temperature=TEMPERATURE,
        normalize=True,
    )
    contenders = {
        FUSEDLOSS: Contender(fused_loss),
        "eager": Contender(_compute_eager_four_direction_loss),
        "torch.compile": Contender(_compute_eager_four_direction_loss, is_compiled=True),
        RANKING_PEER: Contender(partial(_compute_ranking_peer_loss, directions=ALL_DIRECTIONS)),
    }

    def compute_expected() -> LossAndGradients:
        float64_inputs = {name: accuracy.to_float64(tensor) for name, tensor in inputs.items()}
        loss = _compute_eager_four_direction_loss(*float64_inputs.values())
        loss.backward()
        return {"loss": loss.detach()} | accuracy.collect_gradients(float64_inputs)

    lower_bound = lower_bounds.make_head_matmul_bound(*inputs.values())
    return BenchmarkProblem(
        inputs, contenders, lower_bound, compute_expected, note="The floor is that of one direction."
    )


def _compute_eager_four_direction_loss(queries: Tensor, keys: Tensor) -> Tensor:
    queries, keys = F.normalize(queries), F.normalize(keys)
    products = upcast(queries @ keys.T, queries @ queries.T, keys @ keys.T)
    logits, *same_type_logits = (similarities / TEMPERATURE for similarities in products)
    is_self = torch.eye(len(queries), dtype=torch.bool, device=queries.device)
    directions = logits, logits.T, *(matrix.masked_fill(is_self, -torch.inf) for matrix in same_type_logits)
    return (torch.stack([matrix.logsumexp(1) for matrix in directions]).logsumexp(0) - logits.diagonal()).mean()


def _compute_ranking_peer_loss(queries: Tensor, keys: Tensor, **settings: Any) -> Tensor:
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    no_model: Any = None  # the loss is computed from embeddings, and needs no labels
    loss = MultipleNegativesRankingLoss(no_model, scale=1 / TEMPERATURE, **settings)
    return loss.compute_loss_from_embeddings([queries, *keys.split(len(queries))], no_model)


def _make_labeled_module(key_labels: Tensor, **options: Any) -> Callable[..., Tensor]:
    return partial(nn.InfoNCELoss(**options), key_labels=key_labels)
