"""Cases for SigLIP's loss between queries and keys."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedloss import nn
from fusedloss.perf.cases import lower_bounds, sweep
from fusedloss.perf.cases.family import Family
from fusedloss.perf.cases.inputs import make_correlated_views
from fusedloss.perf.cases.problems import make_problem
from fusedloss.perf.harness.case import BenchmarkProblem

SCALE, BIAS = 10.0, -10.0

FAMILY = Family(
    axes=("rows", "dimension"),
    standard=["32768x768/bfloat16", "4096x768/bfloat16/keys=32768"],
    cpu=["16x32/bfloat16/keys=24"],
    small_calls=["256x512/float32"],
    sweep=sweep.make_case_names(f"{sweep.ROW_COUNTS}x128", f"1024x{sweep.DIMENSIONS}", base_shape=(8192, 768)),
)


@FAMILY.add()
def sigmoid_contrastive_loss(
    shape: tuple[int, ...], dtype: torch.dtype, *, keys: int | None = None
) -> BenchmarkProblem:
    query_count, dimension = shape
    if keys is not None and keys < query_count:
        raise ValueError(f"keys is {keys}, but must be at least {query_count}, the number of queries")
    images, texts = make_correlated_views(2, (keys or query_count, dimension), dtype)
    inputs = {"queries": images.detach()[:query_count].clone().requires_grad_(), "keys": texts}
    indices = torch.arange(len(texts))

    def compute_eager_loss(queries: Tensor, keys: Tensor) -> Tensor:
        logits = (F.normalize(queries) @ F.normalize(keys).T).float() * SCALE + BIAS
        is_match = indices[: len(queries), None] == indices[: len(keys)]
        return -F.logsigmoid(logits.where(is_match, -logits)).sum() / len(queries)

    lower_bound = lower_bounds.make_head_matmul_bound(*inputs.values())
    options = {"logit_scale": SCALE, "logit_bias": BIAS}
    problem = make_problem(
        "sigmoid_contrastive_loss", nn.SigmoidContrastiveLoss, inputs, compute_eager_loss, lower_bound, **options
    )
    return problem if keys is None else problem._replace(unbatched_inputs=("keys",))
