"""Calls of the public functions at GPU sizes, for tests that record or compile launches but run no kernel."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

import fusedloss
from tests.support.accuracy import evaluate_loss
from tests.support.directions import compute_fused_directions
from tests.support.inputs import HEAD_OPTIONS, LOGIT_OPTIONS, make_options


class LossCall(NamedTuple):
    loss: Callable
    tensors: tuple
    options: dict

    def run(self):
        """Run forward and backward."""
        return evaluate_loss(self.loss, *self.tensors, **self.options)


def allocate_leaf(*shape, dtype=torch.bfloat16):
    """Return an uninitialized leaf. No kernel runs, so its pages are never touched."""
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def make_indices(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def make_bank_options(row_count, dim, dtype=torch.float32):
    return {
        "ref_embeddings": allocate_leaf(row_count, dim, dtype=dtype).detach(),
        "ref_labels": make_indices(row_count),
    }


def make_logits_call(*shape, option_names=(), dtype=torch.bfloat16, loss=fusedloss.cross_entropy, **options):
    target = make_indices(shape[0], *shape[2:])
    options |= make_options(option_names, shape[1], target)
    return LossCall(loss, (allocate_leaf(*shape, dtype=dtype), target), options)


def make_head_call(
    token_count,
    hidden_size,
    class_count,
    option_names=(),
    *,
    dtype=torch.bfloat16,
    loss=fusedloss.linear_cross_entropy,
    frozen=(),
    **options,
):
    """`frozen` names the operands that require no gradient: "hidden", "weight" or both."""
    hidden = allocate_leaf(token_count, hidden_size, dtype=dtype).requires_grad_("hidden" not in frozen)
    weight = allocate_leaf(class_count, hidden_size, dtype=dtype).requires_grad_("weight" not in frozen)
    target = make_indices(token_count)
    options |= make_options(option_names, class_count, target, dtype=dtype)
    return LossCall(loss, (hidden, weight, target), options)


def make_batch_call(row_count, dim, dtype=torch.float32, loss=fusedloss.batch_hard_triplet_loss, **options):
    return LossCall(loss, (allocate_leaf(row_count, dim, dtype=dtype), make_indices(row_count)), options)


def make_similarity_call(query_count, key_count=None, dtype=torch.bfloat16, loss=fusedloss.info_nce_loss, **options):
    tensors = tuple(allocate_leaf(count, 256, dtype=dtype) for count in (query_count, key_count or query_count))
    return LossCall(loss, tensors, options)


def make_elementwise_call(loss, shape=(8192, 32_768), dtype=torch.bfloat16):
    tensors = allocate_leaf(*shape, dtype=dtype), allocate_leaf(*shape, dtype=dtype).detach()
    return LossCall(loss, tensors, {"reduction": "mean"})


def make_rows_call(loss, operand_count, shape, *other_tensors, dtype=torch.bfloat16, **options):
    """Return a call on `operand_count` leaves of `shape`, followed by `other_tensors`."""
    return LossCall(
        loss, (*(allocate_leaf(*shape, dtype=dtype) for _ in range(operand_count)), *other_tensors), options
    )


@contextlib.contextmanager
def create_single_rank_group():
    """Make this process the only rank of the default process group."""
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _run_sharded_head(input, linear_weight, target):
    with create_single_rank_group():
        return fusedloss.linear_cross_entropy(input, linear_weight, target, group=dist.group.WORLD)


def _run_sharded_token_stats(logits, target):
    with create_single_rank_group():
        return fusedloss.token_stats(logits, target, temperature=torch.ones(len(target)), group=dist.group.WORLD)


_make_small_head_call = functools.partial(make_head_call, 512, 256, 4096)
_make_all_pairs_call = functools.partial(make_batch_call, 4096, 512)

# Together these launch every kernel. The first variant of a kernel in this order represents it in tests/compile, so the
# performance-critical calls come first.
CALLS = {
    "32,000 classes": lambda: make_logits_call(2048, 32_000),
    "50,257 classes": lambda: make_logits_call(2048, 50_257),
    "head": lambda: make_head_call(2048, 768, 50_257),
    "large triplet batch": lambda: make_batch_call(2048, 512),
    "sigmoid focal": lambda: make_elementwise_call(fusedloss.sigmoid_focal_loss),
    "SigLIP": lambda: make_similarity_call(
        2560, loss=fusedloss.sigmoid_contrastive_loss, logit_scale=allocate_leaf(dtype=torch.float32)
    ),
    "symmetric InfoNCE": lambda: make_similarity_call(2304, symmetric=True),
    "per-token head": lambda: _make_small_head_call(["linear_bias"], loss=fusedloss.linear_token_stats),
    "few long rows with all options": lambda: make_logits_call(
        4, 200_001, option_names=LOGIT_OPTIONS, dtype=torch.float32
    ),
    "segmentation": lambda: make_logits_call(2, 19, 64, 64, dtype=torch.float16),
    "token statistics": lambda: make_logits_call(2048, 32_000, loss=fusedloss.token_stats),
    "binary": lambda: make_elementwise_call(fusedloss.binary_cross_entropy),
    "small triplet batch": lambda: make_batch_call(256, 512, distance="cosine", soft=True),
    "symmetric miner": lambda: make_batch_call(4096, 512),
    "memory bank": lambda: make_batch_call(
        64, 512, ref_embeddings=allocate_leaf(9000, 512, dtype=torch.float32), ref_labels=make_indices(9000)
    ),
    "batch-all": lambda: _make_all_pairs_call(loss=fusedloss.batch_all_triplet_loss, return_stats=True),
    "semi-hard": lambda: _make_all_pairs_call(loss=fusedloss.semi_hard_triplet_loss),
    "contrastive": lambda: _make_all_pairs_call(loss=fusedloss.batch_contrastive_loss),
    "NT-Xent": lambda: _make_all_pairs_call(loss=fusedloss.nt_xent_loss),
    "multi-similarity": lambda: _make_all_pairs_call(loss=fusedloss.multi_similarity_loss, mining_margin=0.1),
    "circle": lambda: _make_all_pairs_call(loss=fusedloss.circle_loss),
    "mined batch-all": lambda: _make_all_pairs_call(
        loss=fusedloss.batch_all_triplet_loss, triplets="semihard", mining_margin=0.1
    ),
    "mined contrastive": lambda: _make_all_pairs_call(
        loss=fusedloss.batch_contrastive_loss, mining_margin=0.8, positive_mining_margin=0.2
    ),
    "mined circle": lambda: _make_all_pairs_call(loss=fusedloss.circle_loss, mining_margin=0.1),
    "SupCon": lambda: make_batch_call(300, 100, torch.bfloat16, loss=fusedloss.supcon_loss),
    "distillation": lambda: make_rows_call(fusedloss.distillation_loss, 2, (256, 32_000), beta=0.5),
    "linear distillation": lambda: LossCall(
        fusedloss.linear_distillation_loss,
        tuple(allocate_leaf(row_count, hidden_size) for hidden_size in (256, 512) for row_count in (512, 4096)),
        {},
    ),
    "InfoNCE": lambda: make_similarity_call(2304),
    "float16 InfoNCE": lambda: make_similarity_call(2304, dtype=torch.float16),
    "InfoNCE with labels": lambda: make_similarity_call(2304, symmetric=True, key_labels=make_indices(2304)),
    "InfoNCE with hard negatives": lambda: make_similarity_call(2304, false_negative_margin=0.1, hardness=5.0),
    "four directions": lambda: make_rows_call(compute_fused_directions, 1, (3, 1152, 256), own_hardness=5.0),
    "small four directions": lambda: make_rows_call(compute_fused_directions, 1, (3, 64, 256), own_hardness=5.0),
    "margin softmax": lambda: make_similarity_call(
        512, 2999, loss=fusedloss.margin_softmax_loss, labels=make_indices(512)
    ),
    "small InfoNCE": lambda: make_similarity_call(
        256, dtype=torch.float32, symmetric=True, key_labels=make_indices(256)
    ),
    "small margin softmax": lambda: make_similarity_call(
        256, loss=fusedloss.margin_softmax_loss, labels=make_indices(256)
    ),
    "small SigLIP": lambda: make_similarity_call(256, loss=fusedloss.sigmoid_contrastive_loss),
    "given triplets": lambda: make_rows_call(fusedloss.triplet_margin_loss, 3, (99, 512), swap=True),
    "many given triplets": lambda: make_rows_call(fusedloss.triplet_margin_loss, 3, (65_536, 512)),
    "given pairs": lambda: make_rows_call(
        fusedloss.contrastive_loss, 2, (99, 512), make_indices(99), distance="cosine"
    ),
    "float32 head": lambda: make_head_call(300, 100, 1000, ["linear_bias"], dtype=torch.float32),
    "float16 head with all options": lambda: _make_small_head_call(HEAD_OPTIONS, dtype=torch.float16),
    "unreduced head": lambda: _make_small_head_call(reduction="none"),
    "token statistics without gradients": lambda: _make_small_head_call(
        loss=fusedloss.linear_token_stats, frozen=["hidden", "weight"]
    ),
    "head with stats": lambda: _make_small_head_call(return_stats=True),
    "frozen head": lambda: _make_small_head_call(frozen=["weight"], reduction="none"),
    "scored ids": lambda: _make_small_head_call(loss=fusedloss.linear_token_stats, score_ids=make_indices(512, 3)),
    "support ids": lambda: _make_small_head_call(loss=fusedloss.linear_token_stats, support_ids=make_indices(512, 50)),
    "sharded token statistics": lambda: make_logits_call(2048, 32_000, loss=_run_sharded_token_stats),
    "sharded head": lambda: _make_small_head_call(loss=_run_sharded_head, frozen=["hidden", "weight"]),
    "quantized head": lambda: make_head_call(4096, 2048, 50_257, tail="8bit"),
    "quantized head with all options": lambda: make_head_call(
        4000, 2001, 50_257, [name for name in HEAD_OPTIONS if name != "label_smoothing"], tail="8bit"
    ),
}
