"""`token_stats` on materialized logits."""

import functools
import math
import random
import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fusedloss.functional.token_stats import token_stats
from fusedloss.kernels.runtime.launch import intercept_launches
from fusedloss.kernels.runtime.tools.offline import compile_launches
from fusedloss.reference.token_stats import token_stats as reference_token_stats
from tests.support import accuracy
from tests.support.inputs import make_leaf, parametrize_tiny_tiles
from tests.support.memory import measure_scratch_bytes

assert_accurate = functools.partial(accuracy.assert_accurate, token_stats, reference_fn=reference_token_stats)
FIELDS = ["log_prob", "entropy", "logsumexp"]


def make_field_objective(field):
    """Return an objective that depends only on the statistic `field`."""
    return lambda stats: accuracy.compute_weighted_sum(getattr(stats, field))


def make_inputs(*shape, dtype=torch.float32):
    return make_leaf((3 * torch.randn(shape)).to(dtype)), torch.randint(shape[-1], shape[:-1])


def test_reference_matches_definitions():
    logits, target = make_inputs(2, 5, 30, dtype=torch.float64)
    stats = reference_token_stats(logits, target, temperature=0.7, logit_scale=1.5, softcap=4.0, shift=True)
    z = 4 * torch.tanh(1.5 * logits[:, :-1] / 4) / 0.7
    policy = torch.distributions.Categorical(logits=z)
    expected = policy.log_prob(target[:, 1:]), policy.entropy(), z.logsumexp(-1), z.argmax(-1)
    actual = [field[:, :-1] for field in stats]
    torch.testing.assert_close(actual, list(expected))
    torch.testing.assert_close(
        *(torch.autograd.grad(accuracy.compute_weighted_sum(fields), logits) for fields in (actual, expected))
    )
    assert [field[:, -1].tolist() for field in stats] == [[0, 0], [0, 0], [0, 0], [-1, -1]]


@parametrize_tiny_tiles
@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_layouts_and_options(seed, tiles):
    choose = random.Random(seed).choice
    shape, class_count = choose([(3,), (2, 3), (2, 1, 2)]), choose([1, 5, 32, 75, 131])
    dtype = choose([torch.float32, torch.bfloat16, torch.float16])
    layouts = [
        lambda: torch.randn(*shape, class_count, dtype=dtype),
        lambda: torch.randn(*shape[:-1], shape[-1] + 1, class_count + 3, dtype=dtype)[..., 1:, :class_count],
        lambda: torch.randn(class_count, *shape, dtype=dtype).movedim(0, -1),
        lambda: torch.randn(*shape, 2 * class_count, dtype=dtype)[..., ::2],
    ]
    options = {"temperature": choose([1.0, 0.6]), "logit_scale": choose([1.0, 2.5]), "softcap": choose([None, 3.0])}
    target = torch.randint(class_count, shape, dtype=choose([torch.int64, torch.int32]))
    assert_accurate(layouts[seed % 4]().requires_grad_(), target, shift=choose([False, True]), **options)


@parametrize_tiny_tiles
@pytest.mark.parametrize("shape", [(200,), (0, 9)])
def test_single_long_row_and_empty_batch(shape, tiles):
    assert_accurate(*make_inputs(*shape))


@parametrize_tiny_tiles
@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 3), torch.float32), ((2, 1), torch.bfloat16), ((3,), torch.float64), ((), torch.float32)]
)
def test_tensor_temperature_broadcasts_to_target(shape, dtype, tiles):
    temperature = (0.3 + torch.rand(shape)).to(dtype)
    assert_accurate(*make_inputs(2, 3, 131), temperature=temperature, logit_scale=1.5, softcap=4.0, shift=True)


@pytest.mark.parametrize("function", [token_stats, reference_token_stats])
def test_tensor_temperature_applies_to_the_logits_at_its_own_position(function):
    logits, target = make_inputs(3, 40)
    stats = function(logits, target, temperature=torch.tensor([0.5, 2.0, 1.0]), shift=True)
    for position, temperature in enumerate([0.5, 2.0]):
        accuracy.assert_close(
            stats.log_prob[position], (logits[position] / temperature).log_softmax(0)[target[position + 1]]
        )


@pytest.mark.parametrize("function", [token_stats, reference_token_stats])
def test_non_positive_tensor_temperature_gives_nan_unless_token_is_ignored(function):
    temperature, target = torch.tensor([0, -1, math.nan, 0, 1]), torch.tensor([1, 1, 1, -100, 1])
    result = accuracy.evaluate_loss(function, make_leaf(torch.randn(5, 40)), target, temperature=temperature)
    for output in result.outputs[:3]:
        assert output.isnan().tolist() == [True, True, True, False, False]
    assert not result.gradients["logits"][3].any() and result.gradients["logits"][4].isfinite().all()


@parametrize_tiny_tiles
def test_inplace_backward_overwrites_the_logits_with_their_gradient(tiles):
    for _ in range(3):  # the third call is replayed
        padded, target = make_inputs(2, 3, 134)
        logits, target = padded.detach()[..., :131].requires_grad_(), target % 131
        padding, temperature = padded[..., 131:].clone(), 0.5 + torch.rand(2, 1)
        result = assert_accurate(logits, target, temperature=temperature, inplace_backward=True)
        assert result.gradients["logits"].data_ptr() == logits.data_ptr()
        assert torch.equal(padded[..., 131:], padding)


def test_inplace_backward_makes_another_use_of_the_logits_raise():
    logits, target = make_inputs(3, 40)
    penalty = logits.square().sum()
    token_stats(logits, target, inplace_backward=True).log_prob.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


def test_inplace_backward_leaves_the_logits_unchanged_under_checkpointing():
    logits, target = make_inputs(3, 40)
    original, expected = logits.detach().clone(), accuracy.evaluate_loss(token_stats, logits, target)
    stats = checkpoint(token_stats, logits, target, inplace_backward=True, use_reentrant=False)
    accuracy.assert_identical(accuracy.run_backward(stats, {"logits": logits}), expected)
    assert torch.equal(logits, original)


@pytest.mark.parametrize("field", FIELDS)
@pytest.mark.parametrize("is_correct", [True, False])
def test_confident_tokens_have_accurate_statistics(field, is_correct):
    logits, target = torch.randn(4, 75), torch.arange(4)
    logits[torch.arange(4), target if is_correct else target + 9] = 40
    assert_accurate(make_leaf(logits), target, temperature=1.3, objective=make_field_objective(field))


@parametrize_tiny_tiles
@pytest.mark.parametrize("mask_value", [-math.inf, torch.finfo(torch.float32).min])
def test_masked_classes_have_no_effect(mask_value, tiles):
    logits = torch.randn(3, 75) + 10_000
    logits[0, :60], logits[1, 1::2], logits[2, :-1] = mask_value, mask_value, mask_value
    result = assert_accurate(make_leaf(logits), torch.tensor([70, 2, 74]))
    assert not result.gradients["logits"][logits == mask_value].any()


@parametrize_tiny_tiles
def test_prediction_is_lowest_index_among_equal_maxima(tiles):
    logits = torch.zeros(4, 75)
    logits[1, [1, 40]], logits[2, [40, 41, 74]], logits[3, [74, 20]] = 5, 5, 5
    assert assert_accurate(make_leaf(logits), torch.tensor([3, 40, 40, 0])).outputs[3].tolist() == [0, 1, 40, 20]


@pytest.mark.parametrize("function", [token_stats, reference_token_stats])
def test_undefined_softmax_gives_nan_unless_row_is_ignored(function):
    logits = torch.randn(4, 40)
    logits[0, 7], logits[1], logits[2], logits[3] = math.nan, math.nan, -math.inf, math.nan
    result = accuracy.evaluate_loss(function, make_leaf(logits), torch.tensor([1, 1, 1, -100]))
    log_prob, entropy, _, prediction = result.outputs
    assert log_prob[:3].isnan().all() and entropy[:3].isnan().all()
    assert ((prediction[:3] >= 0) & (prediction[:3] < 40)).all()
    assert [output[3].item() for output in result.outputs] == [0, 0, 0, -1]
    assert not result.gradients["logits"][3].any()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature is 0"),
        ({"temperature": torch.ones(5)}, ValueError, r"temperature has shape \(5,\), but must broadcast"),
        ({"temperature": torch.ones(3, dtype=torch.int64)}, TypeError, "temperature is torch.int64"),
        ({"temperature": torch.ones(3, requires_grad=True)}, ValueError, "temperature requires a gradient"),
        ({"vocab_range": (0, 5)}, ValueError, "vocab_range is .* without a group"),
        (
            {"logits": torch.zeros(5, requires_grad=True).expand(3, 5), "inplace_backward": True},
            ValueError,
            "logits has strides",
        ),
        ({"target": torch.zeros(3)}, TypeError, "target is torch.float32"),
        ({"target": torch.zeros(5, dtype=torch.int64)}, ValueError, r"target has shape \(5,\)"),
        ({"logits": torch.zeros(3, 0)}, ValueError, "logits has 0 classes"),
        (
            {"logits": torch.zeros(5), "target": torch.tensor(0), "shift": True},
            ValueError,
            "shift is True, but must be 0",
        ),
    ],
)
def test_invalid_argument_error_names_parameter(changes, error, message):
    with pytest.raises(error, match=message):
        token_stats(**{"logits": torch.zeros(3, 5), "target": torch.zeros(3, dtype=torch.int64)} | changes)


def test_cropped_logits_with_odd_vocabulary_size_need_two_launches_and_no_copy():
    logits = torch.empty(2, 33, 50_257, dtype=torch.bfloat16)[:, :-1].requires_grad_()
    launches = []
    with (
        intercept_launches(lambda kernel, grid, args, options: launches.append((kernel.__name__, args[-1].peel))),
        torch.autograd.set_multithreading_enabled(False),  # backward on a GPU then runs in the intercepted thread
    ):
        scratch_bytes = measure_scratch_bytes(
            token_stats, logits, torch.zeros(2, 32, dtype=torch.int64), temperature=0.7
        )
    assert launches == [("token_stats_forward_kernel", True), ("token_stats_backward_kernel", True)]
    assert scratch_bytes < logits.nbytes / 32


def test_odd_vocabulary_size_compiles_to_16_byte_accesses_without_spills_on_sm_90():
    with torch.device("cpu"), compile_launches("sm_90") as launches:
        logits = torch.empty(512, 50_257, dtype=torch.bfloat16, requires_grad=True)
        accuracy.evaluate_loss(token_stats, logits, torch.zeros(512, dtype=torch.int64), temperature=0.7)
    forward, backward = launches
    for instruction, launch in ("ld", forward), ("ld", backward), ("st", backward):
        assert re.search(instruction + r"\.global\S*\.v4\.b32", launch.assembly)
    assert forward.spilled_bytes == backward.spilled_bytes == 0
