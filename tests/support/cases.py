"""A small call of each public function, which tests/contract runs. To cover a new loss, add a row to `CASES`."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import fusedloss
from fusedloss import reference
from tests.support.inputs import (
    make_head_inputs,
    make_labeled_batch,
    make_leaf,
    make_logits_and_target,
    make_normal_leaves,
    make_options,
    make_probabilities,
    make_probability_targets,
    make_weights,
)

ROW_COUNT, CLASS_COUNT, HIDDEN_SIZE = 5, 75, 19


class Case(NamedTuple):
    """A public function with its options, a builder of its tensor arguments, and its module."""

    name: str  # in both `fusedloss` and `fusedloss.reference`
    make_tensors: Callable[[int], dict]  # returns new float32 arguments for a row count; row 0 contributes to the loss
    options: dict
    module_name: str | None = None  # in `fusedloss.nn`
    make_constructor_kwargs: Callable[[], dict] = dict  # the arguments that make the module allocate its state
    state_keys: tuple[str, ...] = ()  # of the module's state dict: "linear.weight" holds the argument `linear_weight`
    uses_atomics: bool = False  # if so, the gradient is reproducible only under deterministic algorithms

    @property
    def loss_fn(self):
        return functools.partial(getattr(fusedloss, self.name), **self.options)

    @property
    def reference_fn(self):
        return functools.partial(getattr(reference, self.name), **self.options)


def make_wide_logit_inputs(row_count):
    logits, target = make_logits_and_target(row_count, 2051)
    return {"input": logits, "target": target}


def make_soft_target_inputs(row_count):
    logits, target = make_logits_and_target(row_count, CLASS_COUNT, 2)
    constants = make_options(["weight", "normalizer"], CLASS_COUNT, target)
    return {"input": logits, "target": make_probability_targets(logits), **constants}


def make_batch_inputs(row_count):
    embeddings, labels = make_labeled_batch(row_count, HIDDEN_SIZE, class_count=2)
    return {"embeddings": embeddings, "labels": labels}


def make_bank_inputs(row_count):
    return make_batch_inputs(row_count) | {f"ref_{name}": tensor for name, tensor in make_batch_inputs(21).items()}


def make_linear_inputs(row_count, names=("linear_bias",)):
    hidden_states, weight, target = make_head_inputs((row_count, 3), HIDDEN_SIZE, CLASS_COUNT)
    return {
        "input": hidden_states,
        "linear_weight": weight,
        "target": target,
        **make_options(names, CLASS_COUNT, target),
    }


def make_linear_probability_inputs(row_count):
    return make_linear_inputs(row_count) | {"target": make_leaf(torch.randn(row_count, 3, CLASS_COUNT).softmax(-1))}


def make_sequence_inputs(row_count):
    return make_normal_leaves(["logits"], row_count, 3, CLASS_COUNT) | {
        "target": torch.randint(CLASS_COUNT, (row_count, 3))
    }


def make_token_temperature_inputs(row_count):
    return make_sequence_inputs(row_count) | {"temperature": 0.5 + torch.rand(row_count, 3)}


def make_distillation_inputs(row_count):
    logits, target = make_logits_and_target(row_count, CLASS_COUNT)
    return {"logits": logits, "teacher_logits": torch.randn(row_count, CLASS_COUNT), "target": target}


def make_linear_distillation_inputs(row_count):
    hidden_states, weight, target = make_head_inputs((row_count, 3), HIDDEN_SIZE, CLASS_COUNT)
    teacher = {"teacher_input": torch.randn(row_count, 3, 8), "teacher_head": torch.randn(CLASS_COUNT, 8)}
    return {"input": hidden_states, "head": weight, **teacher, "target": target}


def make_padded_distillation_inputs(row_count):
    return make_distillation_inputs(row_count) | make_normal_leaves(["logits"], row_count, CLASS_COUNT + 5)


def make_padded_linear_distillation_inputs(row_count):
    return make_linear_distillation_inputs(row_count) | make_normal_leaves(["head"], CLASS_COUNT + 5, HIDDEN_SIZE)


def make_class_weights():
    return {"weight": make_weights(CLASS_COUNT)}


def make_multi_label_weights():
    return make_class_weights() | {"pos_weight": make_weights(CLASS_COUNT)}


def make_weighted_logit_inputs(row_count):
    logits, target = make_logits_and_target(row_count, CLASS_COUNT)
    return {"input": logits, "target": target} | make_class_weights()


def make_multi_label_inputs(row_count):
    return (
        make_normal_leaves(["input"], row_count, CLASS_COUNT)
        | {"target": make_probabilities(row_count, CLASS_COUNT)}
        | make_multi_label_weights()
    )


def make_probability_inputs(row_count):
    return {
        "input": make_probabilities(row_count, CLASS_COUNT),
        "target": make_probabilities(row_count, CLASS_COUNT),
    } | make_class_weights()


def make_sigmoid_focal_inputs(row_count):
    return make_normal_leaves(["inputs"], row_count, 3, 5) | {"targets": make_probabilities(row_count, 3, 5)}


def make_regression_inputs(row_count):
    return make_normal_leaves(["input", "target"], row_count, HIDDEN_SIZE) | {
        "weight": make_weights(row_count, HIDDEN_SIZE)
    }


def make_triplet_inputs(row_count):
    return make_normal_leaves(["anchor", "positive", "negative"], row_count, HIDDEN_SIZE)


def make_pair_inputs(row_count):
    return make_normal_leaves(["x1", "x2"], row_count, HIDDEN_SIZE) | {"similar": torch.arange(row_count) % 2}


def make_info_nce_inputs(row_count):
    keys = make_normal_leaves(["keys"], row_count + 3, HIDDEN_SIZE)
    return make_normal_leaves(["queries"], row_count, HIDDEN_SIZE) | keys | {"temperature": make_leaf(0.2)}


def make_labeled_info_nce_inputs(row_count):
    return make_info_nce_inputs(row_count) | {"key_labels": torch.arange(row_count + 3) % 3}


def make_temperature_parameter():
    return {"temperature": torch.nn.Parameter(torch.ones(()))}


def make_margin_softmax_inputs(row_count):
    centers = make_normal_leaves(["centers"], CLASS_COUNT, HIDDEN_SIZE)
    return (
        make_normal_leaves(["embeddings"], row_count, HIDDEN_SIZE)
        | centers
        | {"labels": torch.randint(CLASS_COUNT, (row_count,))}
    )


def make_sigmoid_contrastive_inputs(row_count):
    keys = make_normal_leaves(["keys"], row_count + 3, HIDDEN_SIZE)
    return (
        make_normal_leaves(["queries"], row_count, HIDDEN_SIZE)
        | keys
        | {"logit_scale": make_leaf(4.0), "logit_bias": make_leaf(-5.0)}
    )


CASES = {
    "cross_entropy": Case("cross_entropy", make_wide_logit_inputs, {}, "CrossEntropyLoss"),
    "cross_entropy with probabilities": Case(
        "cross_entropy",
        make_soft_target_inputs,
        {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 4.0, "z_loss": 0.01},
        "CrossEntropyLoss",
        make_class_weights,
        state_keys=("weight",),
    ),
    "batch_hard_triplet_loss": Case(
        "batch_hard_triplet_loss", make_batch_inputs, {}, "BatchHardTripletLoss", uses_atomics=True
    ),
    "batch_hard_triplet_loss with a bank": Case(
        "batch_hard_triplet_loss",
        make_bank_inputs,
        {"margin": 0.5, "soft": True, "distance": "cosine", "reduction": "none", "return_stats": True},
        "BatchHardTripletLoss",
        uses_atomics=True,
    ),
    "mine_batch_hard": Case("mine_batch_hard", make_batch_inputs, {}),
    "linear_cross_entropy": Case(
        "linear_cross_entropy",
        functools.partial(make_linear_inputs, names=("linear_bias", "weight", "token_weight", "normalizer")),
        {"shift": True, "z_loss": 0.01},
        "LinearCrossEntropyLoss",
        lambda: {"in_features": HIDDEN_SIZE, "num_classes": CLASS_COUNT, "bias": True} | make_class_weights(),
        state_keys=("linear.weight", "linear.bias", "weight"),
    ),
    "linear_cross_entropy with probabilities": Case(
        "linear_cross_entropy", make_linear_probability_inputs, {"label_smoothing": 0.1}
    ),
    "linear_token_stats": Case("linear_token_stats", make_linear_inputs, {"softcap": 4.0}),
    "token_stats": Case("token_stats", make_sequence_inputs, {"temperature": 0.7, "softcap": 4.0, "shift": True}),
    "token_stats with per-token temperatures": Case("token_stats", make_token_temperature_inputs, {"softcap": 4.0}),
    "distillation_loss": Case(
        "distillation_loss", make_distillation_inputs, {"beta": 0.5, "hard_weight": 0.3}, "DistillationLoss"
    ),
    "linear_distillation_loss": Case(
        "linear_distillation_loss",
        make_linear_distillation_inputs,
        {"temperature": 2.0, "shift": True},
        "LinearDistillationLoss",
    ),
    "distillation_loss with num_classes": Case(
        "distillation_loss", make_padded_distillation_inputs, {"num_classes": CLASS_COUNT}, "DistillationLoss"
    ),
    "linear_distillation_loss with num_classes": Case(
        "linear_distillation_loss",
        make_padded_linear_distillation_inputs,
        {"num_classes": CLASS_COUNT},
        "LinearDistillationLoss",
    ),
    "focal_loss": Case(
        "focal_loss",
        make_weighted_logit_inputs,
        {"gamma": 1.5},
        "FocalLoss",
        make_class_weights,
        state_keys=("weight",),
    ),
    "binary_cross_entropy_with_logits": Case(
        "binary_cross_entropy_with_logits",
        make_multi_label_inputs,
        {},
        "BCEWithLogitsLoss",
        make_multi_label_weights,
        state_keys=("weight", "pos_weight"),
    ),
    "binary_cross_entropy": Case(
        "binary_cross_entropy",
        make_probability_inputs,
        {"reduction": "sum"},
        "BCELoss",
        make_class_weights,
        state_keys=("weight",),
    ),
    "sigmoid_focal_loss": Case(
        "sigmoid_focal_loss", make_sigmoid_focal_inputs, {"alpha": 0.4, "gamma": 1.5}, "SigmoidFocalLoss"
    ),
    "mse_loss": Case("mse_loss", make_regression_inputs, {}, "MSELoss"),
    "batch_all_triplet_loss": Case(
        "batch_all_triplet_loss",
        make_batch_inputs,
        {"margin": 0.5, "mining_margin": 0.3, "return_stats": True},
        "BatchAllTripletLoss",
    ),
    "semi_hard_triplet_loss": Case("semi_hard_triplet_loss", make_batch_inputs, {"margin": 2.0}, "SemiHardTripletLoss"),
    "batch_contrastive_loss": Case(
        "batch_contrastive_loss", make_batch_inputs, {"margin": 7.0, "mining_margin": 6.5}, "BatchContrastiveLoss"
    ),
    "supcon_loss with a bank": Case("supcon_loss", make_bank_inputs, {"temperature": 0.2}, "SupConLoss"),
    "nt_xent_loss": Case(
        "nt_xent_loss",
        lambda row_count: make_batch_inputs(row_count) | {"temperature": make_leaf(0.2)},
        {},
        "NTXentLoss",
        make_temperature_parameter,
        state_keys=("temperature",),
    ),
    "multi_similarity_loss": Case(
        "multi_similarity_loss", make_batch_inputs, {"beta": 10.0, "mining_margin": 0.1}, "MultiSimilarityLoss"
    ),
    "circle_loss with a bank": Case(
        "circle_loss", make_bank_inputs, {"gamma": 8.0, "mining_margin": 0.1}, "CircleLoss"
    ),
    "triplet_margin_loss": Case(
        "triplet_margin_loss", make_triplet_inputs, {"margin": 0.5, "swap": True}, "TripletMarginLoss"
    ),
    "contrastive_loss": Case(
        "contrastive_loss", make_pair_inputs, {"margin": 7.0, "reduction": "none"}, "ContrastiveLoss"
    ),
    "info_nce_loss": Case(
        "info_nce_loss",
        make_info_nce_inputs,
        {"symmetric": True},
        "InfoNCELoss",
        make_temperature_parameter,
        state_keys=("temperature",),
    ),
    "info_nce_loss with key_labels": Case(
        "info_nce_loss",
        make_labeled_info_nce_inputs,
        {},
        "InfoNCELoss",
        make_temperature_parameter,
        state_keys=("temperature",),
    ),
    "info_nce_loss with hard negatives": Case(
        "info_nce_loss",
        make_info_nce_inputs,
        {"symmetric": True, "false_negative_margin": -0.3, "hardness": 2.0},
        "InfoNCELoss",
        make_temperature_parameter,
        state_keys=("temperature",),
    ),
    "margin_softmax_loss": Case(
        "margin_softmax_loss",
        make_margin_softmax_inputs,
        {"scale": 16.0, "cos_margin": 0.1},
        "MarginSoftmaxLoss",
        lambda: {"in_features": HIDDEN_SIZE, "num_classes": CLASS_COUNT},
        state_keys=("centers",),
    ),
    "margin_softmax_loss with smoothing and stats": Case(
        "margin_softmax_loss",
        lambda row_count: make_margin_softmax_inputs(row_count) | {"labels": torch.arange(row_count) % 4},
        {"scale": 16.0, "ignore_index": 2, "label_smoothing": 0.1, "return_stats": True},
        "MarginSoftmaxLoss",
        lambda: {"in_features": HIDDEN_SIZE, "num_classes": CLASS_COUNT},
        state_keys=("centers",),
    ),
    "sigmoid_contrastive_loss": Case(
        "sigmoid_contrastive_loss",
        make_sigmoid_contrastive_inputs,
        {},
        "SigmoidContrastiveLoss",
        lambda: {name: torch.nn.Parameter(torch.ones(())) for name in ("logit_scale", "logit_bias")},
        state_keys=("logit_scale", "logit_bias"),
    ),
}


def parametrize_cases(predicate=lambda case: True):
    """Parametrize the argument `case` with the rows of `CASES` that satisfy `predicate`."""
    selected = {label: case for label, case in CASES.items() if predicate(case)}
    return pytest.mark.parametrize("case", list(selected.values()), ids=list(selected))


parametrize_all_functions = parametrize_cases()
parametrize_all_losses = parametrize_cases(lambda case: not case.name.startswith("mine_"))


def get_first_name(tensors):
    return next(iter(tensors))


def has_any_argument(case, *names):
    return not case.make_tensors(1).keys().isdisjoint(names)


def has_class_targets(case):
    target = case.make_tensors(1).get("target")
    return target is not None and not target.is_floating_point()


def accepts_group(case):
    return "group" in inspect.signature(case.loss_fn).parameters


def get_differentiable_names(tensors):
    return [name for name, tensor in tensors.items() if tensor.requires_grad]
