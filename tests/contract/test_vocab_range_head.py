"""The head with `vocab_range` on two processes: results, torch.compile, collectives, and ranks that disagree."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusedloss
from fusedloss import reference
from fusedloss.kernels.runtime.launch import intercept_launches
from tests.support.accuracy import assert_agree, assert_close, compile_fullgraph, evaluate_in_float64, evaluate_loss
from tests.support.head import count_matmuls
from tests.support.inputs import HEAD_OPTIONS, make_head_inputs, make_leaf, make_options
from tests.support.paths import shrink_tiles
from tests.support.ranks import USES_RANK_POOL, CollectiveRecorder, run_on_ranks
from tests.support.shards import assert_equal_to_unsharded, shard_arguments

pytestmark = [USES_RANK_POOL, pytest.mark.usefixtures("cpu_device")]

LOSS, STATS = "linear_cross_entropy", "linear_token_stats"
CLASS_COUNTS, HIDDEN_SIZE = [21, 20], 19
EXCHANGE = "allgather", 192  # the comparison of the ranks' arguments


def make_arguments(token_shape=(2, 5), class_count=41, dtype=torch.float32):
    hidden_states, weight, target = make_head_inputs(token_shape, HIDDEN_SIZE, class_count, dtype=dtype)
    return {"input": hidden_states, "linear_weight": weight, "target": target}


def make_sharding(class_counts):
    return dict.fromkeys(["linear_weight", "linear_bias"], (class_counts, 0))


def bind_shard(name, arguments, class_counts=CLASS_COUNTS):
    """Return the loss `name` with this rank's `group` and `vocab_range`, and this rank's shard of `arguments`."""
    vocab_range = sum(class_counts[: dist.get_rank()]), sum(class_counts)
    loss = functools.partial(getattr(fusedloss, name), group=dist.group.WORLD, vocab_range=vocab_range)
    return loss, shard_arguments(arguments, make_sharding(class_counts))


def evaluate_shard(name, arguments, class_counts, is_compiled, **options):
    loss, arguments = bind_shard(name, arguments, class_counts)
    return evaluate_loss(compile_fullgraph(loss) if is_compiled else loss, **arguments, **options)


def assert_matches_one_process(name, arguments, class_counts=CLASS_COUNTS, is_compiled=False, **options):
    results = run_on_ranks(2, evaluate_shard, name, arguments, class_counts, is_compiled, grad_output=3.0, **options)
    expected = evaluate_in_float64(getattr(reference, name), arguments, grad_output=3.0, **options)
    assert_equal_to_unsharded(results, expected, make_sharding(class_counts), arguments["input"].dtype)


@pytest.mark.parametrize(
    ("class_counts", "dtype", "is_compiled"),
    [(CLASS_COUNTS, torch.bfloat16, True), ([2, 1], torch.float32, False), ([1, 0], torch.float32, False)],
)
def test_loss_with_all_options(class_counts, dtype, is_compiled):
    arguments = make_arguments(class_count=sum(class_counts), dtype=dtype)
    arguments["input"] = arguments["input"].detach().mT.contiguous().mT.requires_grad_()
    options = make_options(set(HEAD_OPTIONS) - {"softcap"}, sum(class_counts), arguments["target"], dtype=dtype)
    assert_matches_one_process(LOSS, arguments | options, class_counts, is_compiled)


def sum_log_probs(result):
    """Omit the entropy, whose gradient makes backward recompute the logits."""
    stats, scores = result
    return stats.log_prob.sum() + (scores * torch.linspace(-1, 2, scores.shape[-1])).sum()


@pytest.mark.parametrize(
    ("dtype", "has_support", "is_compiled"),
    [
        (torch.bfloat16, False, False),
        (torch.float32, True, False),
        (torch.float16, False, False),
        (torch.float32, True, True),
    ],
)
def test_token_stats_with_all_options(dtype, has_support, is_compiled):
    arguments = make_arguments(dtype=dtype) | {"temperature": 0.5 + torch.rand(2, 1), "softcap": 4.0, "shift": True}
    arguments["linear_bias"] = make_leaf(torch.randn(41), dtype)
    prediction = reference.linear_token_stats(**arguments).prediction.roll(1, -1)
    ids = torch.randint(-4, 41, (2, 5, 4))
    arguments["score_ids"] = torch.cat([ids, ids[..., :1], torch.stack([arguments["target"], prediction], -1)], -1)
    if has_support:
        arguments["support_ids"] = torch.randint(-4, 41, (2, 5, 6), dtype=torch.int16)
    options = {} if is_compiled else {"objective": sum_log_probs}
    assert_matches_one_process(STATS, arguments, is_compiled=is_compiled, **options)


def test_score_ids_with_an_empty_shard():
    arguments = make_arguments(class_count=1) | {"score_ids": torch.randint(-1, 1, (2, 5, 2))}
    assert_matches_one_process(STATS, arguments, [1, 0])


def check_out_of_range_score_id_raises():
    loss, arguments = bind_shard(STATS, make_arguments())
    with pytest.raises(IndexError, match=r"score_ids .* is out of range"):
        loss(**arguments, score_ids=torch.full((2, 5, 1), 41))


def test_out_of_range_score_id_raises_on_all_ranks():
    run_on_ranks(2, check_out_of_range_score_id_raises)


def test_empty_batch():
    assert_matches_one_process(LOSS, make_arguments((0,)))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_unreduced_input_gradients_sum_to_the_gradient(reduction):
    arguments = make_arguments() | {"reduction": reduction, "reduce_input_grad": False}
    results = run_on_ranks(2, evaluate_shard, LOSS, arguments, CLASS_COUNTS, False)
    expected = evaluate_in_float64(reference.linear_cross_entropy, arguments)
    assert_close(sum(result.gradients["input"] for result in results), expected.gradients["input"])


def force_operators(is_traced):
    """With `is_traced`, make eager calls run the operators of a compiled call, which saves the time of compiling."""
    return mock.patch("fusedloss.autograd.sharded_head.is_traced", return_value=is_traced)


def compare_repeated_calls(is_traced):
    """From its third call on, a launcher without collectives is replayed."""
    loss, arguments = bind_shard(LOSS, make_arguments((3,)) | {"reduction": "none"})
    with force_operators(is_traced):
        expected, *_, result = (evaluate_loss(loss, **arguments) for _ in range(4))
    assert_agree(result, expected)


@pytest.mark.parametrize("is_traced", [False, True])
def test_repeated_calls_keep_their_collectives(is_traced):
    run_on_ranks(2, compare_repeated_calls, is_traced)


def count_matmuls_with_one_misaligned_weight():
    hidden_states, _, target = make_head_inputs((9,), 16, 20)
    weight = torch.zeros(321)[dist.get_rank() :][:320].view(20, 16).requires_grad_()
    with count_matmuls(9, 20) as matmuls:
        loss, _ = bind_shard(LOSS, {}, [20, 20])
        evaluate_loss(loss, hidden_states, weight, target)
    return sum(matmuls)


def test_ranks_may_differ_in_alignment():
    assert run_on_ranks(2, count_matmuls_with_one_misaligned_weight) == pytest.approx([3, 3])


class HostReadDetector(torch.overrides.TorchFunctionMode):
    """Fails on each call that would copy a GPU tensor's values to the host."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in {"cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__"}
        return function(*args, **kwargs or {})


def record_collectives(name, options):
    """Return the collectives of forward and backward on 32 tokens, with the kernels skipped."""
    loss, arguments = bind_shard(name, make_arguments((32,)) | options)
    with CollectiveRecorder() as recorder, intercept_launches(lambda *_: None), HostReadDetector():
        result = loss(**arguments)
        (result if name == LOSS else result[1]).sum().backward()
    return recorder.calls


SHIFTS, STATISTICS = ("allgather", 4 * 128), ("allgather", 36 * 128)  # a chunk is a whole tile of 128 tokens
GRADIENT = "allreduce", 4 * 32 * HIDDEN_SIZE


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (LOSS, {}, [SHIFTS, SHIFTS, STATISTICS, GRADIENT]),
        (LOSS, {"reduction": "none"}, [SHIFTS, SHIFTS, STATISTICS, GRADIENT]),
        (LOSS, {"reduce_input_grad": False}, [SHIFTS, SHIFTS, STATISTICS]),
        (LOSS, {"softcap": 3.0, "label_smoothing": 0.1}, [("allgather", 36 * 32), GRADIENT]),
        (
            STATS,
            {"score_ids": torch.zeros(32, 5, dtype=torch.int64, device="cpu")},
            [SHIFTS, SHIFTS, STATISTICS, ("allreduce", 4 * 32 * 5), GRADIENT],
        ),
    ],
)
def test_collectives_and_their_bytes_without_reading_a_tensor(name, options, expected):
    assert run_on_ranks(2, record_collectives, name, options) == [[EXCHANGE, *expected]] * 2


def record_gradient_events(token_count, is_traced, options):
    """Return the names of the kernels, which are skipped, with the start and the end of the all-reduce among them."""
    events = []

    def start_all_reduce(tensor, group, async_op):
        events.append("start" if async_op else "blocking all-reduce")
        return mock.Mock(wait=lambda: events.append("wait"))

    loss, arguments = bind_shard(LOSS, make_arguments((token_count,)) | options)
    with (
        shrink_tiles(16),  # chunks have at most 32 tokens
        intercept_launches(lambda kernel, *_: events.append(kernel.__name__)),
        mock.patch.object(dist, "all_reduce", start_all_reduce),
        force_operators(is_traced),
    ):
        evaluate_loss(loss, **arguments)
    return events


@pytest.mark.parametrize(
    ("token_count", "is_traced", "options"),
    [
        (9, False, {}),
        (70, False, {}),
        (70, True, {}),
        (9, False, {"reduction": "none"}),
        (70, False, {"reduction": "none"}),
        (70, True, {"reduction": "none"}),
    ],
)
def test_all_reduce_overlaps_the_weight_gradient_matmul(token_count, is_traced, options):
    for events in run_on_ranks(2, record_gradient_events, token_count, is_traced, options):
        _, *overlapped, wait = events[events.index("start") :]
        assert set(overlapped) == {"chunked_linear_weight_gradient_kernel"} and wait == "wait"


def fail_unless_rank_local(kernel, *_):
    """Only the kernel that prepares `support_ids` may precede the ranks' check, as it uses no other rank's values."""
    assert kernel.__name__ == "support_slots_kernel", f"{kernel.__name__} was launched"


def check_disagreement_raises(name, changes, message, has_range=True, compiled_ranks=()):
    """Apply `changes` to the arguments of rank 1, and check that this rank raises before it launches a kernel."""
    arguments = {"input": torch.ones(4, 8), "linear_weight": torch.ones(41, 8), "target": torch.arange(4)}
    arguments |= {"score_ids": torch.zeros(4, 2, dtype=torch.int64)} if name == STATS else {}
    loss, arguments = bind_shard(name, arguments)
    arguments |= ({} if has_range else {"vocab_range": None}) | (changes if dist.get_rank() == 1 else {})
    loss = compile_fullgraph(loss) if dist.get_rank() in compiled_ranks else loss
    with (
        pytest.raises(RuntimeError if has_range else ValueError, match=message),
        intercept_launches(fail_unless_rank_local),
    ):
        loss(**arguments)


@pytest.mark.parametrize("has_range", [False, True])
@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (LOSS, {"input": torch.ones(20, 8), "target": torch.arange(20)}, "the number of targets must"),
        (LOSS, {"input": torch.eye(4, 8)}, "input must be the same"),
        (LOSS, {"input": torch.ones(4, 8, requires_grad=True)}, "whether input requires a gradient must"),
        (LOSS, {"shift": True}, "target must be the same"),
        (LOSS, {"z_loss": 1e-4}, "every scalar option must"),
        (LOSS, {"return_stats": True}, "return_stats must"),
        (LOSS, {"reduce_input_grad": False}, "reduce_input_grad must"),
        (LOSS, {"normalizer": 3}, "normalizer must"),
        (LOSS, {"token_weight": torch.ones(4)}, "token_weight must"),
        (STATS, {"temperature": 0.999}, "every scalar option must"),
        (STATS, {"temperature": torch.ones(4)}, "temperature must"),
        (STATS, {"score_ids": torch.eye(4, 2).long()}, "score_ids must"),
        (STATS, {"score_ids": torch.zeros(4, 3).long()}, "the number of ids for each token must"),
        (STATS, {"score_ids": None, "support_ids": torch.zeros(4, 2).long()}, "support_ids must"),
    ],
)
def test_ranks_that_disagree_all_raise(name, changes, message, has_range):
    run_on_ranks(2, check_disagreement_raises, name, changes, message, has_range)


@pytest.mark.parametrize(
    ("changes", "message", "compiled_ranks"),
    [
        ({"workspace_mib": 100}, "must have the same plan", ()),
        ({"vocab_range": (20, 41)}, "must cover all 41 classes once", ()),
        ({}, "whether the call is compiled must", (1,)),
    ],
)
def test_ranks_with_different_plans_all_raise(changes, message, compiled_ranks):
    run_on_ranks(2, check_disagreement_raises, LOSS, changes, message, True, compiled_ranks)


def check_small_workspace_raises():
    weight = torch.empty([100_000, 1][dist.get_rank()], 16)
    with pytest.raises(ValueError, match="needs workspace_mib of at least"):
        fusedloss.linear_cross_entropy(
            torch.ones(4, 16), weight, torch.arange(4), group=dist.group.WORLD, workspace_mib=1
        )


def test_workspace_too_small_for_one_shard_raises_on_all_ranks():
    run_on_ranks(2, check_small_workspace_raises)


@pytest.mark.parametrize("name", [LOSS, STATS])
@pytest.mark.parametrize("options", [{"vocab_range": (0, 41)}, {"reduce_input_grad": "no"}])
def test_invalid_option_raises(name, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        getattr(fusedloss, name)(**make_arguments(), **options)
