"""Patched encoder-decoder and masked models, in which position t predicts label t, match the unpatched models."""

import copy

import pytest
import torch

from fusedloss.integrations import NotFusedWarning
from tests.support.accuracy import assert_close
from tests.support.memory import measure_peak_bytes
from tests.support.transformers_models import (
    LOSS_OPTIONS,
    MASKED_FAMILIES,
    SEQ2SEQ_FAMILIES,
    VOCAB_SIZE,
    apply_patch,
    assert_same_step,
    compute_reference_loss,
    copy_by_pickling,
    get_gradients,
    is_lazy,
    make_batch,
    make_model,
    make_model_pair,
)


@pytest.mark.parametrize("family", SEQ2SEQ_FAMILIES | MASKED_FAMILIES)
def test_family_matches_unpatched_model_and_applies_options(family):
    (unpatched, patched), inputs = make_model_pair(family), make_batch()
    if family == "whisper":
        inputs = {"input_features": torch.linspace(-2, 2, 48).view(2, 4, 6).sin(), "labels": inputs["labels"]}
    assert_same_step(unpatched, patched, inputs)
    with torch.no_grad():
        expected = compute_reference_loss(unpatched.eval()(**inputs).logits, inputs["labels"], **LOSS_OPTIONS)
        outputs = apply_patch(patched.eval(), return_logits=False, **LOSS_OPTIONS)(**inputs)
    assert outputs.logits is None
    assert_close(outputs.loss, expected)


def test_sparse_prediction_with_num_items_in_batch():
    assert_same_step(*make_model_pair("modernbert", sparse_prediction=True), make_batch() | {"num_items_in_batch": 23})


def test_final_logits_bias_is_added_to_head_bias_and_gets_a_gradient():
    unpatched = make_model("bart")
    unpatched.final_logits_bias = torch.nn.Parameter(unpatched.final_logits_bias)
    unpatched.lm_head.bias = torch.nn.Parameter(torch.randn(VOCAB_SIZE))
    patched = apply_patch(copy.deepcopy(unpatched))
    assert_same_step(unpatched, patched)
    assert "final_logits_bias" in get_gradients(patched)
    assert_same_step(unpatched, patched, objective=lambda outputs: outputs.logits.square().mean(), expect_lazy=False)


def test_float32_bias_promotes_logits_under_autocast():
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        expected, actual = (model.eval()(**make_batch()) for model in make_model_pair("bart"))
    assert is_lazy(actual.logits) and actual.logits.dtype == torch.float32
    assert torch.equal(actual.logits, expected.logits)
    assert_close(actual.loss, expected.loss, torch.bfloat16)


def test_loss_options_are_applied_when_head_has_hooks():
    (unpatched, patched), inputs = make_model_pair("bart", LOSS_OPTIONS), make_batch()
    for model in (unpatched, patched):
        model.eval().lm_head.register_forward_hook(lambda head, args, logits: logits.sin())
    with pytest.warns(NotFusedWarning, match="its head has hooks"):
        outputs = patched(**inputs)
    assert torch.equal(outputs.logits, unpatched(**inputs).logits)
    assert_close(outputs.loss, compute_reference_loss(outputs.logits, inputs["labels"], **LOSS_OPTIONS))


@pytest.mark.parametrize(
    ("modify_parent", "reason"),
    [
        (lambda parent: parent.register_forward_hook(lambda _, args, z: z.sin()), "contains its head has hooks"),
        (lambda parent: setattr(parent, "forward", lambda x: parent.predictions(x).sin()), "operation to its logits"),
    ],
    ids=["hook on parent", "unsupported operation"],
)
def test_undetected_cross_entropy_raises_with_options_and_warns_without(modify_parent, reason):
    unpatched, patched = make_model_pair("bert")
    modify_parent(unpatched.cls), modify_parent(patched.cls)
    with pytest.warns(NotFusedWarning, match=reason):
        assert_same_step(unpatched, patched, expect_lazy=False)
    with pytest.raises(ValueError, match=f"z_loss must be 0 .* {reason}"):
        apply_patch(patched, **LOSS_OPTIONS)(**make_batch())


@pytest.mark.parametrize(
    ("loss_kwargs", "is_fused"),
    [
        pytest.param({"reduction": "sum", "ignore_index": 7}, True, id="reduction and ignore_index"),
        pytest.param({"label_smoothing": 0.3}, False, id="label_smoothing"),
        pytest.param({"weight": torch.linspace(1, 2, VOCAB_SIZE)}, False, id="weight"),
    ],
)
@pytest.mark.filterwarnings("ignore::fusedloss.NotFusedWarning")
def test_arguments_of_model_cross_entropy_are_applied(loss_kwargs, is_fused, monkeypatch):
    monkeypatch.setattr(
        "transformers.models.bert.modeling_bert.CrossEntropyLoss", lambda: torch.nn.CrossEntropyLoss(**loss_kwargs)
    )
    inputs = make_batch()
    inputs["labels"][inputs["labels"] < 0] = loss_kwargs.get("ignore_index", -100)
    assert_same_step(*make_model_pair("bert"), inputs, expect_lazy=is_fused)


@pytest.mark.parametrize("copy_model", [copy.deepcopy, copy_by_pickling])
def test_copy_of_model_with_nested_head_is_patched_and_shares_no_state(copy_model):
    unpatched, original = make_model_pair("bert")
    copied = copy_model(original)
    torch.nn.init.zeros_(original.get_output_embeddings().weight)
    assert_same_step(unpatched, copied)
    assert not get_gradients(original)


@pytest.mark.parametrize("patch_first", [True, False])
def test_head_parent_in_peft_modules_to_save_is_fused(patch_first):
    peft = pytest.importorskip("peft")

    def apply_peft(model):
        torch.manual_seed(3)
        config = peft.LoraConfig(r=2, target_modules=["query"], modules_to_save=["lm_head"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    model = make_model("xlm-roberta")
    patched = apply_peft(apply_patch(model)) if patch_first else apply_patch(apply_peft(model))
    assert_same_step(apply_peft(make_model("xlm-roberta")), patched)


def test_peak_memory_is_below_the_logits():
    vocab_size, workspace_mib = (1 << 17, 32) if torch.cuda.is_available() else (2048, 1)
    model = apply_patch(make_model("bart", vocab_size=vocab_size), workspace_mib=workspace_mib)
    inputs = make_batch(batch_size=64, length=8)
    inputs["labels"][2:] = -100  # this shortens the interpreter's run, and changes no allocation
    model(**make_batch()).loss.backward()  # allocates the gradients and the libraries' workspaces
    assert measure_peak_bytes(lambda: model(**inputs).loss.backward())[0] < 4 * vocab_size * inputs["labels"].numel()


@pytest.mark.skipif(torch.cuda.is_available(), reason="counts the interpreter's multiplications")
def test_masked_model_matmuls_cover_only_labeled_positions(monkeypatch):
    from fusedloss.kernels.runtime import interpreter

    product_counts, patches = [], interpreter._get_patches()

    def count_and_run_dot(builder, left, right, *args):
        product_counts.append(left.data.size * right.data.shape[-1])
        return interpreter._create_dot(builder, left, right, *args)

    patches = [(owner, name, count_and_run_dot if name == "create_dot" else value) for owner, name, value in patches]
    monkeypatch.setattr(interpreter, "_get_patches", lambda: patches)
    model, input_ids = apply_patch(make_model("bert")), torch.randint(3, VOCAB_SIZE, (53, 16))

    def count_products(labeled_fraction):
        product_counts.clear()
        is_labeled = torch.randperm(input_ids.numel()).view_as(input_ids) < labeled_fraction * input_ids.numel()
        model(input_ids, labels=input_ids.where(is_labeled, -100)).loss.backward()
        return sum(product_counts)

    assert 0 < count_products(0.15) <= 0.15 * count_products(1.0)  # 128 of 848 positions: one row tile of seven
