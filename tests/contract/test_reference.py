"""If the kernels cannot run or are disabled, each loss runs its reference implementation, with the same guarantees."""

import inspect
import math
import runpy
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import fusedloss
from fusedloss import NotFusedWarning, dispatch, reference
from fusedloss.kernels.runtime import launch
from fusedloss.kernels.runtime.hardware import Hardware, override_hardware
from fusedloss.kernels.runtime.launch import intercept_launches
from tests.support.accuracy import (
    assert_accurate,
    assert_agree,
    assert_all_zero,
    assert_close,
    cast_arguments,
    compile_fullgraph,
    compute_weighted_sum,
    evaluate_in_float64,
    evaluate_loss,
    get_first_output,
    run_backward,
)
from tests.support.cases import (
    ROW_COUNT,
    accepts_group,
    get_differentiable_names,
    parametrize_all_functions,
    parametrize_all_losses,
    parametrize_cases,
)
from tests.support.inputs import make_head_inputs, make_labeled_batch, make_leaf, raises_argument_error
from tests.support.memory import MIB, measure_scratch_bytes
from tests.support.snippets import ROOT


@pytest.fixture
def _no_launches():
    with intercept_launches(lambda kernel, *_: pytest.fail(f"{kernel.__name__} was launched")):
        yield


@pytest.fixture
def _eager_mode(_no_launches):
    with fusedloss.eager():
        yield


def expect_fallback_warning(case, reason):
    return pytest.warns(NotFusedWarning, match=rf"^{case.name} .*{reason}.*fusedloss\.eager\(\)")


def make_scalar_function(case, tensors):
    """Return a scalar function of a dict of the differentiable `tensors`, and that dict, detached."""
    weights = torch.rand_like(get_first_output(case.reference_fn(**tensors)))

    def compute_scalar(inputs, loss_fn=case.loss_fn):
        return (get_first_output(loss_fn(**tensors | inputs)) * weights).sum()

    return compute_scalar, {name: tensors[name].detach() for name in get_differentiable_names(tensors)}


def make_tight_clusters(size):
    """Return a square batch of two classes, whose rows are so close that distances must come from differences."""
    labels = torch.arange(size) % 2
    return {"embeddings": make_leaf(torch.randn(2, size)[labels] + 1e-3 * torch.randn(size, size)), "labels": labels}


def move_to_meta(tensors):
    return {name: tensor.detach().to("meta").requires_grad_(tensor.requires_grad) for name, tensor in tensors.items()}


@pytest.mark.usefixtures("_eager_mode")
class TestEagerMode:
    @parametrize_all_functions
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
    def test_results_have_the_same_dtypes_and_tolerance_as_the_kernels(self, case, tensors, dtype):
        tensors |= cast_arguments({name: tensors[name] for name in get_differentiable_names(tensors)}, dtype)
        result = assert_accurate(case.loss_fn, reference_fn=case.reference_fn, **tensors)
        assert_close(result.loss, evaluate_in_float64(case.reference_fn, tensors).loss)

    @parametrize_all_functions
    def test_autocast_rounds_only_matmul_operands(self, case, tensors):
        assert_accurate(case.loss_fn, reference_fn=case.reference_fn, autocast=torch.bfloat16, **tensors)

    @parametrize_all_losses
    def test_empty_batch_gives_zero(self, case):
        assert_all_zero(evaluate_loss(case.loss_fn, **case.make_tensors(0)))

    @parametrize_all_losses
    def test_nan_in_a_non_ignored_row_gives_a_nan_loss(self, case, tensors):
        next(iter(tensors.values())).detach().view(-1)[0] = math.nan
        assert evaluate_loss(case.loss_fn, **tensors).loss.isnan().any()

    @parametrize_all_losses
    def test_second_derivatives_match_finite_differences(self, case, tensors):
        if case.name == "circle_loss":
            pytest.skip("its pair weights are detached by definition, so finite differences do not match")
        function, inputs = make_scalar_function(case, cast_arguments(tensors, torch.float64))
        name, values = next(iter(inputs.items()))
        assert torch.autograd.gradgradcheck(
            lambda x: function({name: x}), make_leaf(values, values.dtype), fast_mode=True
        )

    @parametrize_cases(accepts_group)
    def test_group_raises(self, case, tensors):
        with pytest.raises(ValueError, match=r"group.*needs the kernels"):
            case.loss_fn(**tensors, group=mock.Mock(torch.distributed.ProcessGroup))

    def test_arguments_are_still_checked(self):
        with raises_argument_error("reduction"):
            fusedloss.supcon_loss(*make_labeled_batch(), reduction="maen")

    def test_memory_and_approximation_options_have_no_effect(self):
        hidden_states, weight, target = make_head_inputs()
        loss = fusedloss.linear_cross_entropy(
            hidden_states, weight, target, workspace_mib=1e-3, tail="8bit", reduction="none"
        )
        assert torch.equal(loss, fusedloss.linear_cross_entropy(hidden_states, weight, target, reduction="none"))
        logits = hidden_states @ weight.T
        before = logits.detach().clone()
        fusedloss.cross_entropy(logits, target, inplace_backward=True).backward()
        assert torch.equal(logits, before)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    @pytest.mark.parametrize("outlier_value", [0.0, 1e6])
    @pytest.mark.parametrize("name", ["batch_hard_triplet_loss", "semi_hard_triplet_loss", "batch_all_triplet_loss"])
    def test_mining_is_exact_in_a_tight_cluster_with_an_outlier(self, name, outlier_value, dtype):
        rows = 1 + (1e-3 if dtype == torch.float32 else 0.03) * torch.randn(40, 128)
        bank = {"ref_embeddings": rows[8:].to(dtype), "ref_labels": torch.arange(32) % 4}
        bank["ref_embeddings"][0], bank["ref_labels"][0] = outlier_value, -1
        assert_accurate(getattr(fusedloss, name), make_leaf(rows[:8], dtype), torch.arange(8) % 4, **bank)

    @parametrize_cases(lambda case: case.make_tensors(ROW_COUNT).keys() == {"embeddings", "labels"})
    def test_row_blocks_bound_the_memory(self, case, monkeypatch):
        """A quarter of the next test's rows and columns, with the block size and the limit divided by 4**3."""
        monkeypatch.setattr(reference.common, "_BLOCK_ELEMENTS", reference.common._BLOCK_ELEMENTS // 64)
        assert measure_scratch_bytes(case.loss_fn, **make_tight_clusters(128)) < 16 * MIB

    def test_512_by_512_batch_takes_under_1_gib(self):
        assert measure_scratch_bytes(fusedloss.batch_contrastive_loss, **make_tight_clusters(512)) < 1024 * MIB


@parametrize_all_functions
def test_reference_has_the_signature_and_result_types_of_its_loss(case, tensors):
    def get_parameters(function):
        return [(value.name, value.kind, value.default) for value in inspect.signature(function).parameters.values()]

    public_parameters = get_parameters(getattr(fusedloss, case.name))
    assert get_parameters(getattr(reference, case.name))[: len(public_parameters)] == public_parameters
    actual, expected = case.reference_fn(**tensors), case.loss_fn(**move_to_meta(tensors))
    assert type(actual) is type(expected)
    assert torch.is_tensor(actual) or type(actual[-1]) is type(expected[-1])


def test_eager_context_nests_and_is_restored_after_an_exception():
    def is_fused():
        return "Elementwise" in fusedloss.mse_loss(make_leaf([1.0]), torch.zeros(1)).grad_fn.name()

    with pytest.raises(KeyError), fusedloss.eager():
        with fusedloss.eager():
            assert not is_fused()
        assert not is_fused()
        raise KeyError
    assert is_fused()


def test_compiled_function_follows_eager_mode():
    compiled, batch, launches = compile_fullgraph(fusedloss.batch_all_triplet_loss), make_labeled_batch(), []
    with fusedloss.eager(), intercept_launches(lambda *launch: launches.append(launch)):
        assert_accurate(compiled, *batch, reference_fn=reference.batch_all_triplet_loss)
    assert not launches
    with intercept_launches(lambda *launch: launches.append(launch)):
        compiled(*batch)
    assert launches


def test_double_backward_error_suggests_eager_mode():
    x = make_leaf([1.0])
    (gradient,) = torch.autograd.grad(fusedloss.mse_loss(x, torch.zeros(1)), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"double backward.*fusedloss\.eager\(\)"):
        gradient.backward()


@pytest.mark.usefixtures("_no_launches")
class TestAutomaticFallback:
    @parametrize_all_functions
    def test_float64_warns_once_and_computes_in_float64(self, case, tensors):
        with expect_fallback_warning(case, "float64") as warning_records:
            results = [evaluate_loss(case.loss_fn, **cast_arguments(tensors, torch.float64)) for _ in range(3)]
        assert len(warning_records) == 1 and "fusedloss/" not in warning_records[0].filename
        expected = evaluate_in_float64(case.reference_fn, tensors).get_named_tensors()
        torch.testing.assert_close(results[-1].get_named_tensors(), expected, rtol=1e-12, atol=1e-12)

    def test_float64_under_torch_compile_warns_without_a_graph_break(self):
        with pytest.warns(NotFusedWarning, match="float64"):
            assert compile_fullgraph(fusedloss.mse_loss)(*torch.eye(2).double()) == 1

    def test_unsupported_device_warns(self):
        class MockMpsTensor(torch.Tensor):
            is_cpu = is_cuda = False
            device = torch.device("mps")

        with pytest.warns(NotFusedWarning, match="mps devices"):
            assert fusedloss.mse_loss(*torch.eye(2).as_subclass(MockMpsTensor)).item() == 1

    @parametrize_all_losses
    def test_func_grad_under_vmap(self, case, tensors):
        function, inputs = make_scalar_function(case, tensors)
        batched_inputs = {
            name: torch.stack([value, value.flip(0) if value.dim() else value]) for name, value in inputs.items()
        }
        with expect_fallback_warning(case, r"torch\.func"):
            gradients = torch.func.grad(function)(inputs)
            batched_gradients = torch.func.vmap(torch.func.grad(function))(batched_inputs)
        leaves = {name: make_leaf(value, torch.float64) for name, value in inputs.items()}
        for name, expected in run_backward(function(leaves, case.reference_fn), leaves).gradients.items():
            assert_close(gradients[name], expected, name=name)
            assert_close(batched_gradients[name][0], expected, name=name)

    @parametrize_all_losses
    def test_forward_mode_differentiation(self, case, tensors):
        function, inputs = make_scalar_function(case, tensors)
        leaves = {name: make_leaf(value, torch.float64) for name, value in inputs.items()}
        gradients = run_backward(function(leaves, case.reference_fn), leaves).gradients
        with expect_fallback_warning(case, "forward-mode"), forward_ad.dual_level():
            duals = {name: forward_ad.make_dual(value, gradients[name].float()) for name, value in inputs.items()}
            tangent = forward_ad.unpack_dual(function(duals)).tangent
        assert_close(tangent, sum(gradient.square().sum() for gradient in gradients.values()))

    @parametrize_all_functions
    def test_exported_program_is_differentiable_on_new_inputs(self, case, tensors, strict=False):
        class Model(torch.nn.Module):
            def forward(self, tensors):
                return tree_leaves(getattr(fusedloss, case.name)(**tensors, **case.options))

        with expect_fallback_warning(case, r"torch\.export"):
            program = torch.export.export(Model(), (tensors,), strict=strict).module()
        new_tensors = case.make_tensors(ROW_COUNT)
        assert_agree(
            evaluate_loss(lambda **tensors: program(tensors), **new_tensors),
            evaluate_in_float64(case.reference_fn, new_tensors),
        )

    @parametrize_cases(lambda case: case.name in ("info_nce_loss", "semi_hard_triplet_loss"))
    def test_strict_export(self, case, tensors):
        self.test_exported_program_is_differentiable_on_new_inputs(case, tensors, strict=True)


def get_shapes_and_dtypes(result):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in result.get_named_tensors().items()}


@parametrize_all_functions
@pytest.mark.parametrize("kind", ["meta", "fake", "C++ fake"])
def test_meta_and_fake_tensors_give_correct_shapes_and_dtypes(case, tensors, kind):
    make_mode = getattr(fake_tensor, "CppFakeTensorMode", None) if kind == "C++ fake" else fake_tensor.FakeTensorMode
    if make_mode is None:
        pytest.skip("this PyTorch has no C++ fake tensors")
    expected, mode = evaluate_loss(case.reference_fn, **tensors), make_mode()
    with intercept_launches(lambda *_: pytest.fail("a kernel was launched")), warnings.catch_warnings():
        warnings.simplefilter("error")
        if kind == "meta":
            result = evaluate_loss(case.loss_fn, **move_to_meta(tensors))
        else:
            fake_tensors = {name: mode.from_tensor(tensor) for name, tensor in tensors.items()}
            with mode:
                result = evaluate_loss(case.loss_fn, **fake_tensors)
    assert get_shapes_and_dtypes(result) == get_shapes_and_dtypes(expected)


@parametrize_cases(lambda case: case.name in ("focal_loss", "info_nce_loss", "linear_cross_entropy"))
def test_make_fx_graph_contains_the_kernels(case, tensors):
    def compute_gradients(tensors):
        loss = compute_weighted_sum(case.loss_fn(**tensors))
        return torch.autograd.grad(loss, [tensors[name] for name in get_differentiable_names(tensors)])

    new_tensors = case.make_tensors(ROW_COUNT)
    expected = evaluate_in_float64(case.reference_fn, new_tensors).gradients.values()
    for gradient, expected_gradient in zip(make_fx(compute_gradients)(tensors)(new_tensors), expected, strict=True):
        assert_close(gradient, expected_gradient)


@pytest.mark.parametrize(("value", "expected"), [("1", True), ("0", False), ("", False)])
def test_environment_variable_forces_eager_mode_at_import(value, expected, monkeypatch):
    monkeypatch.setenv("FUSEDLOSS_EAGER", value)
    assert runpy.run_path(dispatch.__file__)["is_eager_forced"]() is expected


def test_without_triton_every_loss_warns_and_trains():
    script = """
import sys
sys.modules["triton"] = None  # importing it now raises
import pytest, torch, fusedloss
from tests.support.accuracy import assert_accurate
from tests.support.cases import CASES, ROW_COUNT

torch.manual_seed(0)
for case in CASES.values():
    with pytest.warns(fusedloss.NotFusedWarning, match="Triton is not installed"):
        assert_accurate(case.loss_fn, reference_fn=case.reference_fn, **case.make_tensors(ROW_COUNT))

torch.manual_seed(0)
head, states = fusedloss.nn.LinearCrossEntropyLoss(8, 4), torch.randn(4, 8)
optimizer = torch.optim.SGD(head.parameters(), 1.0)
with fusedloss.eager():
    for step in range(30):
        optimizer.zero_grad()
        loss = head(states, torch.arange(4))
        loss.backward()
        optimizer.step()
print(loss.item())
"""
    command = [sys.executable, "-W", "error::UserWarning:__main__", "-c", script]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert float(process.stdout) < 0.1


def test_before_sm_80_only_matmul_losses_warn_and_all_launch_kernels():
    launches, turing = [], Hardware("cuda", 75, 40, 64 << 10)
    with override_hardware(turing), intercept_launches(lambda *launch: launches.append(launch)):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            fusedloss.cross_entropy(torch.ones(2, 3), torch.arange(2))
        with pytest.warns(UserWarning, match=r"no tensor cores.*sm_75.*fusedloss\.eager\(\)") as warning_records:
            fusedloss.linear_cross_entropy(*make_head_inputs())
            fusedloss.supcon_loss(*make_labeled_batch())
    assert len(warning_records) == 1 and len(launches) > 10


UNCHECKED_RUN_ON_CPU = launch.run_on_cpu  # conftest.py replaces it with the checked interpreter


@pytest.mark.parametrize(
    "run_loss",
    [
        lambda row_count: fusedloss.cross_entropy(
            torch.empty(row_count, 8000), torch.zeros(row_count, dtype=torch.int64)
        ),
        lambda row_count: fusedloss.supcon_loss(*make_labeled_batch(row_count, 64)),
        lambda row_count: fusedloss.batch_hard_triplet_loss(*make_labeled_batch(2 * row_count, 64)),
        lambda row_count: fusedloss.linear_cross_entropy(*make_head_inputs((row_count,), 64, 8000)),
    ],
    ids=["cross-entropy", "all pairs", "batch-hard", "head"],
)
def test_only_a_large_interpreted_call_warns_and_suggests_eager_mode(run_loss, monkeypatch):
    monkeypatch.setattr(launch, "run_on_cpu", UNCHECKED_RUN_ON_CPU)
    monkeypatch.setattr(launch, "interpret", lambda *launch: None)
    with torch.device("cpu"), pytest.warns(UserWarning, match=r"many seconds.*fusedloss\.eager\(\)") as warning_records:
        run_loss(64)
        assert not warning_records
        run_loss(2048)
        run_loss(2048)
    assert len(warning_records) == 1
