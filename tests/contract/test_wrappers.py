"""Every loss under checkpoints, saved-tensor hooks and dispatch modes, with launch replay active.

The interpreter is slow, so the wrappers of one case run in one test and share its recording. A loss with separate paths
for small and large inputs runs half of the wrappers on each, and consecutive cases swap the halves.
"""

import contextlib
import functools
import itertools
from unittest import mock

import pytest
import torch
from torch.autograd.graph import allow_mutation_on_saved_tensors, saved_tensors_hooks
from torch.utils._pytree import tree_leaves

import fusedloss
from fusedloss.kernels.runtime import launch_replay
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_close,
    cast_arguments,
    evaluate_in_float64,
    run_backward,
)
from tests.support.cases import CASES
from tests.support.inputs import make_head_inputs, make_logits_and_target
from tests.support.paths import force_large_path
from tests.support.wrappers import CHECKPOINTS, WRAPPERS, make_context_wrapper, run_wrapped_step

ROW_COUNT = 4
# These do not switch kernels with the size of their inputs.
SINGLE_PATH_LABELS = {"linear_cross_entropy", "linear_token_stats", "token_stats", "distillation_loss"}
SINGLE_PATH_LABELS |= {"linear_distillation_loss"}
SINGLE_PATH_LABELS |= {"distillation_loss with num_classes", "linear_distillation_loss with num_classes"}
LOSS_CASES = {label: case for label, case in CASES.items() if not case.name.startswith("mine_")}
# Its backward reruns forward on the layouts that hooks return, which is not a replay: see test_head_chunked.py.
del LOSS_CASES["linear_cross_entropy with probabilities"]
RECORDING_WRAPPER = "selective checkpoint that saves by default"


def make_variant(label, make_tensors=None, **options):
    case = CASES[label]
    return case._replace(make_tensors=make_tensors or case.make_tensors, options=case.options | options)


def make_cropped_logits(row_count):
    logits, target = make_logits_and_target(row_count, 41)
    return {"input": logits.detach()[:, :39].requires_grad_(), "target": target.clamp(max=38)}


def make_head_arguments(row_count):
    return dict(zip(("input", "linear_weight", "target"), make_head_inputs((row_count,), 16, 24), strict=True))


def make_speculating_variant(label):
    """Return an element-wise case that speculates, which needs a reduction and a target without a gradient."""

    def make_tensors(row_count):
        tensors = CASES[label].make_tensors(row_count)
        return tensors | {name: tensors[name].detach() for name in ("target", "targets") if name in tensors}

    return make_variant(label, make_tensors, reduction="mean")


ELEMENTWISE_LABELS = ("binary_cross_entropy_with_logits", "binary_cross_entropy", "sigmoid_focal_loss", "mse_loss")
LARGE_CASES = {label: case for label, case in LOSS_CASES.items() if label not in SINGLE_PATH_LABELS}
LARGE_CASES |= {label: make_speculating_variant(label) for label in ELEMENTWISE_LABELS}
LARGE_CASES |= {
    "cross_entropy": make_variant("cross_entropy", make_cropped_logits),
    "contrastive_loss": make_variant("contrastive_loss", reduction="mean"),
}
PER_TOKEN_CASE = make_variant("linear_cross_entropy", make_head_arguments, shift=False, reduction="none")


def make_path_parameters():
    """Yield the case, the context that selects its path, and the wrappers to run on that path."""
    all_wrappers = list(WRAPPERS)
    halves = all_wrappers[::2], all_wrappers[1::2]
    for index, (label, case) in enumerate(LOSS_CASES.items()):
        if label in LARGE_CASES:
            yield pytest.param(case, contextlib.nullcontext, halves[index % 2], id=f"{label}, small")
            # The cropped logits' speculative gradient has gaps, which hooks and checkpoints may not preserve.
            large_wrappers = all_wrappers if label == "cross_entropy" else halves[1 - index % 2]
            yield pytest.param(LARGE_CASES[label], force_large_path, large_wrappers, id=f"{label}, large")
        else:
            yield pytest.param(case, contextlib.nullcontext, all_wrappers, id=label)
    yield pytest.param(PER_TOKEN_CASE, force_large_path, all_wrappers, id="linear_cross_entropy, per token")


def check_step(case, wrapper_name, grad_output):
    tensors = case.make_tensors(ROW_COUNT)
    expected = evaluate_in_float64(case.reference_fn, tensors, grad_output=grad_output)
    try:
        assert_agree(run_wrapped_step(WRAPPERS[wrapper_name], case.loss_fn, tensors, grad_output), expected)
    except Exception as error:
        error.add_note(f"wrapper: {wrapper_name}")
        raise


def check_inference(case):
    with torch.inference_mode():
        tensors = case.make_tensors(ROW_COUNT)
        expected = tree_leaves(case.reference_fn(**cast_arguments(tensors, torch.float64)))
        for actual, expected_output in zip(tree_leaves(case.loss_fn(**tensors)), expected, strict=True):
            assert_close(actual, expected_output)


@pytest.mark.parametrize(("case", "select_path", "wrapper_names"), list(make_path_parameters()))
def test_inference_mode_then_replayed_training_under_wrappers(case, select_path, wrapper_names):
    patch_should_record = functools.partial(mock.patch.object, launch_replay._CacheEntry, "should_record")
    with select_path():
        with patch_should_record(return_value=True):  # record the first call of each launcher
            check_inference(case)
            check_step(case, RECORDING_WRAPPER, 1.0)
        # grad_output is predicted from the last two steps, so this sequence has both hits and misses.
        with patch_should_record(side_effect=AssertionError("a launcher was not replayed")):
            for name, grad_output in zip(wrapper_names, itertools.cycle((1.0, 1.0, 3.0, 3.0, 3.0, 2.0))):
                check_step(case, name, grad_output)


def test_miner_in_inference_mode_then_replayed():
    case = CASES["mine_batch_hard"]
    check_inference(case)
    for _ in range(3):
        assert_accurate(case.loss_fn, reference_fn=case.reference_fn, **case.make_tensors(ROW_COUNT))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_head_is_run_recorded_and_replayed_inside_a_checkpoint(name):
    """`z_loss` differs for each checkpoint, so that no earlier test has recorded these launchers."""
    case = make_variant(
        "linear_cross_entropy", make_head_arguments, shift=False, z_loss=0.1 + list(CHECKPOINTS).index(name)
    )
    for _ in range(3):
        check_step(case, name, 1.0)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS.values(), ids=CHECKPOINTS)
@pytest.mark.parametrize("label", ["info_nce_loss", "sigmoid_contrastive_loss"])
def test_keys_modified_before_a_checkpointed_backward_raise(checkpoint, label):
    tensors = CASES[label].make_tensors(ROW_COUNT)
    queries, keys = tensors.pop("queries"), tensors.pop("keys").detach()
    loss = checkpoint(lambda queries: CASES[label].loss_fn(queries, keys, **tensors), queries)
    keys[0] = 1
    with pytest.raises(RuntimeError, match=r"^keys changed in place"):
        loss.backward()


def test_second_backward_recomputes_a_checkpointed_head():
    tensors = make_head_arguments(ROW_COUNT)
    expected = evaluate_in_float64(fusedloss.reference.linear_cross_entropy, tensors, grad_output=3.0)
    loss = CHECKPOINTS["non-reentrant checkpoint"](fusedloss.linear_cross_entropy, *tensors.values())
    for _ in range(2):
        assert_agree(run_backward(loss, tensors, grad_output=3.0, retain_graph=True), expected)


@pytest.mark.parametrize(
    "wrapper",
    [
        CHECKPOINTS["non-reentrant checkpoint"],
        make_context_wrapper(lambda: saved_tensors_hooks(torch.detach, lambda x: x)),
    ],
    ids=["checkpoint", "hooks that alias the storage"],
)
@pytest.mark.parametrize(
    ("label", "name"), [("focal_loss", "input"), ("info_nce_loss", "keys"), ("mse_loss", "target")]
)
def test_input_modified_before_backward_raises(wrapper, label, name):
    tensors = CASES[label].make_tensors(ROW_COUNT)
    loss = wrapper(lambda: CASES[label].loss_fn(**tensors))
    tensors[name].detach().mul_(2)
    with pytest.raises(RuntimeError, match="call backward first"):
        loss.backward()


@pytest.mark.parametrize(
    "make_context", [lambda: saved_tensors_hooks(torch.clone, lambda x: x), allow_mutation_on_saved_tensors]
)
def test_input_may_be_modified_if_the_hooks_copy_it(make_context):
    case = CASES["mse_loss"]
    tensors = case.make_tensors(ROW_COUNT)
    expected = evaluate_in_float64(case.reference_fn, tensors)
    with make_context():
        loss = case.loss_fn(**tensors)
        tensors["weight"].mul_(2)
        assert_agree(run_backward(loss, tensors), expected)
