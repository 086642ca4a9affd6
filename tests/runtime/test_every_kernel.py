"""Calls that together run every kernel, with tiles so small that each launch has several programs."""

import functools

import pytest
import torch
import torch.distributed as dist

import fusedloss
from tests.support.accuracy import (
    assert_accurate,
    assert_identical,
    cast_arguments,
    evaluate_loss,
    use_deterministic_algorithms,
)
from tests.support.cases import CASES
from tests.support.checked import checked_interpreter
from tests.support.directions import compute_eager_directions, compute_fused_directions
from tests.support.inputs import (
    make_bank,
    make_head_inputs,
    make_labeled_batch,
    make_leaf,
    make_logits_and_target,
    parametrize_tiny_tiles,
)
from tests.support.kernels import find_kernels
from tests.support.large_calls import create_single_rank_group
from tests.support.paths import force_head_path

pytestmark = [pytest.mark.fast, parametrize_tiny_tiles]
SAME_WORKER = pytest.mark.xdist_group("every kernel")  # shares the cache of `check_call`

ROW_COUNT = 18  # more than one tile


def make_case_call(case, dtype=torch.float32):
    """Return (loss function, reference implementation, keyword arguments), like every value of `CALLS`."""
    return case.loss_fn, case.reference_fn, cast_arguments(case.make_tensors(ROW_COUNT), dtype)


def make_chunked_case_call(name, dtype=torch.float32):
    call, reference_fn, tensors = make_case_call(CASES[name], dtype)
    return force_head_path()(lambda **arguments: call(**arguments)), reference_fn, tensors


def make_call(loss, tensors, **options):
    return functools.partial(loss, **options), getattr(fusedloss.reference, loss.__name__), tensors


def make_directions_call(call):
    tensors = {"columns": make_leaf(torch.randn(3, ROW_COUNT, 5)), "temperature": make_leaf(0.1)}
    return call, compute_eager_directions, tensors


def make_head_arguments(dtype=torch.bfloat16):
    input, linear_weight, target = make_head_inputs((ROW_COUNT,), class_count=50, dtype=dtype)
    return {"input": input, "linear_weight": linear_weight, "target": target}


def make_logits_arguments():
    """Return rows that are long enough to be split into spans. The shared case is far longer than tiny tiles need."""
    input, target = make_logits_and_target(ROW_COUNT, 131)
    return {"input": input, "target": target}


def make_near_pairs():
    embeddings, labels = make_labeled_batch(ROW_COUNT, class_count=3)
    return {"embeddings": make_leaf(embeddings[torch.arange(ROW_COUNT) % 7] + 1e-3 * embeddings), "labels": labels}


CALLS = {name: functools.partial(make_case_call, case) for name, case in CASES.items()} | {
    "cross_entropy": lambda: make_call(fusedloss.cross_entropy, make_logits_arguments()),
    "one long row": lambda: make_call(
        fusedloss.cross_entropy, {"input": make_leaf(torch.randn(1, 200)), "target": torch.tensor([7])}
    ),
    "bfloat16 head": lambda: make_call(fusedloss.linear_cross_entropy, make_head_arguments()),
    "float16 head": lambda: make_call(fusedloss.linear_cross_entropy, make_head_arguments(torch.float16)),
    "InfoNCE with labels, chunked": lambda: make_chunked_case_call("info_nce_loss with key_labels"),
    "InfoNCE with hard negatives, chunked": lambda: make_chunked_case_call("info_nce_loss with hard negatives"),
    "bfloat16 InfoNCE, chunked": lambda: make_chunked_case_call("info_nce_loss", torch.bfloat16),
    "float16 InfoNCE, chunked": lambda: make_chunked_case_call("info_nce_loss", torch.float16),
    "four directions": lambda: make_directions_call(compute_fused_directions),
    "four directions, chunked": lambda: make_directions_call(force_head_path()(compute_fused_directions)),
    "SigLIP, chunked": lambda: make_chunked_case_call("sigmoid_contrastive_loss"),
    "float16 SigLIP, chunked": lambda: make_chunked_case_call("sigmoid_contrastive_loss", torch.float16),
    "margin softmax, chunked": lambda: make_chunked_case_call("margin_softmax_loss"),
    "near pairs": lambda: make_call(fusedloss.supcon_loss, make_near_pairs()),
    "few pairs": lambda: make_call(fusedloss.supcon_loss, CASES["mine_batch_hard"].make_tensors(7)),
    "few anchors": lambda: make_call(
        fusedloss.batch_hard_triplet_loss, CASES["mine_batch_hard"].make_tensors(5) | make_bank()
    ),
    "symmetric miner": lambda: make_call(
        fusedloss.batch_hard_triplet_loss, dict(zip(("embeddings", "labels"), make_labeled_batch(49, 48), strict=True))
    ),
    "sharded head": lambda: make_call(fusedloss.linear_cross_entropy, make_head_arguments(), group=dist.group.WORLD),
    "sharded token statistics": lambda: make_call(
        fusedloss.token_stats, CASES["token_stats"].make_tensors(ROW_COUNT), group=dist.group.WORLD
    ),
    "head with stats": lambda: make_call(
        fusedloss.linear_cross_entropy, make_head_arguments() | {"return_stats": True}
    ),
    "per-token head": lambda: make_call(fusedloss.linear_cross_entropy, make_head_arguments() | {"reduction": "none"}),
    "frozen head": lambda: make_call(
        fusedloss.linear_cross_entropy,
        make_head_arguments() | {"linear_weight": make_head_arguments()["linear_weight"].detach(), "reduction": "none"},
    ),
    "scored ids": lambda: make_call(
        fusedloss.linear_token_stats, make_head_arguments() | {"score_ids": torch.randint(50, (ROW_COUNT, 3))}
    ),
    "support ids": lambda: make_call(
        fusedloss.linear_token_stats, make_head_arguments() | {"support_ids": torch.randint(-1, 50, (ROW_COUNT, 20))}
    ),
    "quantized head": lambda: make_call(fusedloss.linear_cross_entropy, make_head_arguments(), tail="8bit"),
}


@pytest.fixture(scope="module", autouse=True)
def _single_rank_group():
    with create_single_rank_group():
        yield


@functools.cache
def check_call(name):
    """Assert that a call is accurate, and bitwise equal with its programs reversed. Return the kernels that it ran."""
    with torch.device("cpu"), use_deterministic_algorithms():
        call, reference_fn, tensors = CALLS[name]()
        with checked_interpreter() as launched_kernels:
            is_exact = name != "quantized head"  # tests/losses checks it with its own tolerances
            expected = (
                assert_accurate(call, reference_fn=reference_fn, **tensors)
                if is_exact
                else evaluate_loss(call, **tensors)
            )
        with checked_interpreter(reversed):
            assert_identical(evaluate_loss(call, **tensors), expected)
    return launched_kernels


@SAME_WORKER
@pytest.mark.parametrize("name", CALLS)
def test_results_are_accurate_and_independent_of_program_order(name, tiles):
    assert check_call(name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CALLS if name != "quantized head"])
def test_compiled_kernels_are_accurate_when_run_recorded_and_replayed(name, tiles):
    for _ in range(3):
        call, reference_fn, tensors = CALLS[name]()
        assert_accurate(call, reference_fn=reference_fn, **tensors)


@SAME_WORKER
def test_calls_run_every_kernel(tiles):
    assert find_kernels() == set().union(*map(check_call, CALLS))
