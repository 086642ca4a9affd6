"""InfoNCE in several directions: its accuracy on both paths, and its work."""

import itertools

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.distributed as dist

from fusedloss.kernels.runtime.hardware import TARGETS, override_hardware
from fusedloss.kernels.runtime.launch import intercept_launches
from fusedloss.kernels.runtime.tools.shape_only_mode import ShapeOnlyMode
from tests.support.accuracy import assert_accurate, assert_agree, assert_close, compile_fullgraph, evaluate_loss
from tests.support.directions import ALL_DIRECTIONS, compute_eager_directions, compute_fused_directions
from tests.support.head import count_matmuls
from tests.support.inputs import make_leaf
from tests.support.large_calls import allocate_leaf
from tests.support.paths import parametrize_small_and_head_paths, shrink_tiles
from tests.support.ranks import USES_RANK_POOL, run_on_ranks

QUERY_TO_DOC, DOC_TO_QUERY, QUERY_TO_QUERY, DOC_TO_DOC = ALL_DIRECTIONS
DIRECTION_SETS = [
    (QUERY_TO_DOC, *others) for count in range(4) for others in itertools.combinations(ALL_DIRECTIONS[1:], count)
]


def assert_accurate_directions(columns, temperature=0.1, **options):
    return assert_accurate(
        compute_fused_directions, columns, make_leaf(temperature), reference_fn=compute_eager_directions, **options
    )


@parametrize_small_and_head_paths
@pytest.mark.parametrize("directions", DIRECTION_SETS, ids="+".join)
def test_joint_softmax_over_several_chunks(directions):
    with shrink_tiles(16):
        columns = make_leaf(torch.randn(3, 19, 6))
        assert_accurate_directions(columns, directions=directions, hardness=1.0, own_hardness=4.0)


@parametrize_small_and_head_paths
def test_softmax_for_each_direction_with_own_hardness():
    columns = make_leaf(torch.randn(4, 9, 6))
    assert_accurate_directions(columns, directions=ALL_DIRECTIONS[:2], is_joint=False, own_hardness=4.0)


@parametrize_small_and_head_paths
@hypothesis.settings(max_examples=10)
@hypothesis.given(
    directions=st.sampled_from(DIRECTION_SETS),
    shape=st.tuples(st.integers(2, 5), st.integers(2, 20), st.integers(3, 9)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    hardness=st.sampled_from([0.0, 2.0]),
)
def test_random_calls(directions, shape, dtype, hardness):
    assert_accurate_directions(make_leaf(torch.randn(shape), dtype), directions=directions, hardness=hardness)


@parametrize_small_and_head_paths
def test_negative_far_above_every_logit_of_the_other_row():
    """Two equal queries put a logit of 250 in a query's row, while all logits of its positive's row are near 0."""
    columns = torch.eye(8).view(2, 4, 8) + 0.01 * torch.randn(2, 4, 8)
    columns[0, 1] = columns[0, 0] + 0.1 * torch.randn(8)
    assert_accurate_directions(make_leaf(columns), temperature=0.004)


@parametrize_small_and_head_paths
def test_small_loss_without_doc_to_query_keeps_its_precision():
    columns = torch.eye(5) + 0.02 * torch.randn(2, 5, 5)
    result = assert_accurate_directions(make_leaf(columns), 0.05, directions=(QUERY_TO_DOC, QUERY_TO_QUERY, DOC_TO_DOC))
    assert 0 < result.outputs[0] < 1e-6


@pytest.mark.parametrize("directions", [ALL_DIRECTIONS[:2], ALL_DIRECTIONS], ids="+".join)
def test_empty_batch_gives_zero(directions):
    assert compute_fused_directions(make_leaf(torch.randn(3, 0, 6)), directions=directions) == 0


def compare_with_full_batch_on_rank(columns, split_index):
    """The ranks' mean loss and mean gradient must be those of the full batch."""
    rows = slice(split_index) if dist.get_rank() == 0 else slice(split_index, None)
    for directions in DIRECTION_SETS[1], DIRECTION_SETS[4], ALL_DIRECTIONS:
        expected = evaluate_loss(compute_eager_directions, make_leaf(columns, torch.float64), directions=directions)
        actual = evaluate_loss(
            compute_fused_directions, make_leaf(columns[:, rows]), directions=directions, group=dist.group.WORLD
        )
        dist.all_reduce(actual.outputs[0])
        assert_close(actual.outputs[0] / 2, expected.outputs[0])
        assert_close(actual.gradients["columns"] / 2, expected.gradients["columns"][:, rows])


@USES_RANK_POOL
@pytest.mark.parametrize("split_index", [6, 8])
def test_ranks_with_unequal_batches(split_index):
    run_on_ranks(2, compare_with_full_batch_on_rank, torch.randn(3, 8, 6), split_index)


@parametrize_small_and_head_paths
def test_second_backward_and_no_grad_match_first_call():
    columns = make_leaf(torch.randn(3, 9, 6))
    loss = compute_fused_directions(columns)
    first, second = (torch.autograd.grad(loss, columns, retain_graph=True)[0] for _ in range(2))
    assert_close(second, first)
    assert_close(compute_fused_directions(columns.detach()), loss.detach())


@parametrize_small_and_head_paths
def test_compiled_call_matches_eager_call():
    columns, compiled = make_leaf(torch.randn(3, 9, 6)), compile_fullgraph(compute_fused_directions)
    assert_agree(
        evaluate_loss(lambda columns: compiled(columns), columns), evaluate_loss(compute_fused_directions, columns)
    )


@pytest.mark.parametrize("directions", DIRECTION_SETS[1:], ids="+".join)
def test_small_call_takes_four_launches(directions):
    launches = []
    with intercept_launches(lambda *launch: launches.append(launch)):
        evaluate_loss(compute_fused_directions, make_leaf(torch.randn(3, 64, 32)), directions=directions)
    assert len(launches) == 4


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ((QUERY_TO_QUERY,), 6),
        ((DOC_TO_QUERY,), 8),
        ((DOC_TO_QUERY, QUERY_TO_QUERY), 12),
        ((QUERY_TO_QUERY, DOC_TO_DOC), 12),
        (ALL_DIRECTIONS[1:], 12),
    ],
    ids=str,
)
def test_matmul_count_of_joint_softmax(others, expected):
    with ShapeOnlyMode(), override_hardware(TARGETS["sm_90"]), count_matmuls(16_384, 16_384) as fractions:
        evaluate_loss(compute_fused_directions, allocate_leaf(2, 16_384, 768), directions=(QUERY_TO_DOC, *others))
    assert sum(fractions) == expected
