"""Reference implementation of SigLIP: an independent binary classification of each query-key pair."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.flags import check_flag
from fusedloss.reference.common import (
    apply_reduction,
    check_no_group,
    compute_dot_products,
    map_row_blocks,
    round_for_autocast,
    unit_rows,
)


def sigmoid_contrastive_loss(
    queries: Tensor,
    keys: Tensor,
    *,
    logit_scale: float | Tensor = 10.0,
    logit_bias: float | Tensor = -10.0,
    normalize: bool = True,
    reduction: str = "mean",
    group: ProcessGroup | None = None,
) -> Tensor:
    check_no_group(group)
    check_flag("normalize", normalize)
    queries, keys = round_for_autocast(queries, keys)
    if normalize:
        queries, keys = unit_rows(queries), unit_rows(keys)
    scale, bias = (x.to(queries.dtype).reshape(()) if isinstance(x, Tensor) else x for x in (logit_scale, logit_bias))

    def compute_block(block: slice) -> tuple[Tensor]:
        logits = scale * compute_dot_products(queries[block], keys) + bias
        rows, columns = (torch.arange(size, device=logits.device) for size in logits.shape)
        is_match = (rows + block.start)[:, None] == columns
        return (-F.logsigmoid(logits.where(is_match, -logits)).sum(1),)

    return apply_reduction(map_row_blocks(compute_block, queries.shape[0], keys.shape[0])[0], reduction)
