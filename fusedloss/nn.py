"""Each loss as a `torch.nn.Module`: options go to the constructor, tensors to `forward`."""

import inspect
import math
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from fusedloss.flags import check_flag
from fusedloss.functional.all_pairs import (
    batch_all_triplet_loss,
    batch_contrastive_loss,
    make_batch_all_arguments,
    make_contrastive_arguments,
    make_semi_hard_arguments,
    semi_hard_triplet_loss,
    supcon_loss,
)
from fusedloss.functional.batch_hard import batch_hard_triplet_loss, make_batch_hard_options
from fusedloss.functional.checks import (
    check_choice,
    check_distance_options,
    check_temperature,
    check_vocab_range,
    check_workspace_mib,
)
from fusedloss.functional.cross_entropy import check_class_weight, cross_entropy, focal_loss, make_softmax_options
from fusedloss.functional.distillation import (
    check_num_classes,
    distillation_loss,
    linear_distillation_loss,
    make_divergence_options,
)
from fusedloss.functional.elementwise import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    make_focal_options,
    mse_loss,
    sigmoid_focal_loss,
)
from fusedloss.functional.given_pairs import contrastive_loss, make_given_pairs_options, triplet_margin_loss
from fusedloss.functional.head import linear_cross_entropy
from fusedloss.functional.head_checks import check_out_features, check_torch_options
from fusedloss.functional.info_nce import info_nce_loss, make_negative_options
from fusedloss.functional.margin_softmax import check_margin_options, margin_softmax_loss
from fusedloss.functional.sharded_head import make_shard_options
from fusedloss.functional.sigmoid_contrastive import check_scale_or_bias, sigmoid_contrastive_loss
from fusedloss.functional.similarity import (
    circle_loss,
    make_circle_arguments,
    make_multi_similarity_arguments,
    multi_similarity_loss,
    nt_xent_loss,
)
from fusedloss.memory_bank import MemoryBank as MemoryBank
from fusedloss.shift import check_shift
from fusedloss.types import (
    ANCHOR_REDUCTIONS,
    REDUCTIONS,
    TAILS,
    AnchorReduction,
    ContrastiveReduction,
    Distance,
    LinearHead,
    LoneAnchors,
    PairReduction,
    Reduction,
    Tail,
    Triplets,
)

# Constructor arguments that are not passed to a module's function. They describe the parameters that it owns.
_LAYER_ARGUMENTS = ("out_features", "bias", "device", "dtype")


@dataclass
class _SharedGroup:
    """Wraps a process group in a module's state, so that copies share the live connection and pickling raises."""

    group: ProcessGroup

    def __deepcopy__(self, memo: dict[int, Any]) -> "_SharedGroup":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a loss with a group cannot be pickled, because a process group is valid only in its own processes: "
            "save its state_dict(), or set its group to None first"
        )


class _Loss(torch.nn.Module):
    """A loss that stores its options as attributes, which may be changed between calls.

    A tensor option is a buffer, or a parameter if it is passed as one. Each constructor runs its function's option
    checks, and the function repeats them in every call.
    """

    _option_defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Read the options and their defaults from the constructor's signature. A user's subclass inherits them."""
        super().__init_subclass__(**kwargs)
        if cls.__module__ == __name__:
            parameters = inspect.signature(cls.__init__).parameters
            cls._option_defaults = {
                name: parameter.default
                for name, parameter in parameters.items()
                if parameter.default is not parameter.empty and name not in _LAYER_ARGUMENTS
            }

    def __init__(self, arguments: dict[str, Any]) -> None:
        """Store the options among `arguments`, which is the subclass constructor's `locals()`."""
        super().__init__()
        for name in self._option_defaults:
            self._set_option(name, arguments[name])

    def _set_option(self, name: str, value: Any) -> None:
        """Store the option `name`. A tensor weight is a buffer even if None, so that one assigned later is state."""
        value = value.item() if isinstance(value, np.generic) else value  # torch.compile traces it as an array
        may_be_tensor = name.endswith("weight") and name != "hard_weight"
        if (may_be_tensor or torch.is_tensor(value)) and not isinstance(value, torch.nn.Parameter):
            self.register_buffer(name, value)
        else:
            setattr(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state if state.get("group") is None else state | {"group": _SharedGroup(state["group"])}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the state. Options added since it was pickled get their defaults."""
        shared_group = state.get("group")
        super().__setstate__(state if shared_group is None else state | {"group": shared_group.group})
        vars(self).pop("_names", None)  # up to 0.3.0, each module stored the names of its options
        for name, default in self._option_defaults.items():
            if not hasattr(self, name):
                self._set_option(name, default)

    def _get_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_defaults}

    def extra_repr(self) -> str:
        options = self._get_options()
        return ", ".join(f"{name}={value!r}" for name, value in options.items() if not torch.is_tensor(value))


class CrossEntropyLoss(_Loss):
    """See `fusedloss.cross_entropy`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        inplace_backward: bool = False,
        group: ProcessGroup | None = None,
        vocab_range: tuple[int, int] | None = None,
    ) -> None:
        make_softmax_options(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
        check_flag("inplace_backward", inplace_backward)
        check_vocab_range(vocab_range, group)
        super().__init__(locals())

    def forward(self, input: Tensor, target: Tensor, normalizer: float | Tensor | None = None) -> Tensor:
        return cross_entropy(input, target, normalizer=normalizer, **self._get_options())


class FocalLoss(_Loss):
    """See `fusedloss.focal_loss`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        gamma: float = 2.0,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
    ) -> None:
        make_softmax_options(ignore_index, reduction, focal_gamma=gamma)
        super().__init__(locals())

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return focal_loss(input, target, **self._get_options())


class LinearCrossEntropyLoss(_Loss):
    """An LM head, `linear`, with its loss. See `fusedloss.linear_cross_entropy`.

    As in `torch.nn.LinearCrossEntropyLoss`, `linear` holds a `(num_classes, *out_features, in_features)` weight as a
    matrix.
    """

    out_features: tuple[int, ...] = ()  # also for a module that was pickled without this attribute

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        shift: int = False,
        workspace_mib: float | None = None,
        tail: Tail = "exact",
        group: ProcessGroup | None = None,
        vocab_range: tuple[int, int] | None = None,
        reduce_input_grad: bool = True,
        options: "torch.nn.LinearCrossEntropyOptions | None" = None,
        return_stats: bool = False,
    ) -> None:
        check_torch_options(options)
        make_softmax_options(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
        check_shift(shift)
        check_workspace_mib(workspace_mib)
        check_choice("tail", tail, TAILS)
        make_shard_options(group, vocab_range, reduce_input_grad)
        check_flag("return_stats", return_stats)
        if weight is not None and group is None:  # with a group, it may cover all classes or this rank's
            check_class_weight(weight, weight, num_classes)
        super().__init__(locals())
        self.out_features = check_out_features(out_features)
        self.linear = torch.nn.Linear(in_features, num_classes * math.prod(out_features), bias, device, dtype)

    @property
    def num_classes(self) -> int:
        return self.linear.out_features // math.prod(self.out_features)

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        token_weight: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Any:
        linear_weight: Tensor = self.linear.weight
        linear_bias: Tensor | None = self.linear.bias
        if self.out_features:
            shape = self.num_classes, *self.out_features
            linear_weight = linear_weight.unflatten(0, shape)
            linear_bias = None if linear_bias is None else linear_bias.unflatten(0, shape)
        return linear_cross_entropy(
            input,
            linear_weight,
            target,
            linear_bias=linear_bias,
            token_weight=token_weight,
            normalizer=normalizer,
            **self._get_options(),
        )


class BCEWithLogitsLoss(_Loss):
    """See `fusedloss.binary_cross_entropy_with_logits`."""

    def __init__(
        self, weight: Tensor | None = None, *, pos_weight: Tensor | None = None, reduction: Reduction = "mean"
    ) -> None:
        check_choice("reduction", reduction, REDUCTIONS)
        super().__init__(locals())

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(input, target, **self._get_options())


class BCELoss(_Loss):
    """See `fusedloss.binary_cross_entropy`."""

    def __init__(self, weight: Tensor | None = None, *, reduction: Reduction = "mean") -> None:
        check_choice("reduction", reduction, REDUCTIONS)
        super().__init__(locals())

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return binary_cross_entropy(input, target, **self._get_options())


class SigmoidFocalLoss(_Loss):
    """See `fusedloss.sigmoid_focal_loss`."""

    def __init__(self, alpha: float = 0.25, gamma: float = 2.0, reduction: Reduction = "none") -> None:
        make_focal_options(alpha, gamma, reduction)
        super().__init__(locals())

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return sigmoid_focal_loss(inputs, targets, **self._get_options())


class MSELoss(_Loss):
    """See `fusedloss.mse_loss`."""

    def __init__(self, *, reduction: Reduction = "mean") -> None:
        check_choice("reduction", reduction, REDUCTIONS)
        super().__init__(locals())

    def forward(self, input: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        return mse_loss(input, target, weight=weight, **self._get_options())


class _BatchLoss(_Loss):
    """A loss over a labeled batch. Each subclass sets `_function` to its public function."""

    _function: Any

    def forward(
        self,
        embeddings: Tensor,
        labels: Tensor,
        ref_embeddings: Tensor | None = None,
        ref_labels: Tensor | None = None,
        ref_offset: int | None = None,
    ) -> Any:
        ref_kwargs = {"ref_embeddings": ref_embeddings, "ref_labels": ref_labels, "ref_offset": ref_offset}
        return self._function(embeddings, labels, **ref_kwargs, **self._get_options())


class BatchHardTripletLoss(_BatchLoss):
    """See `fusedloss.batch_hard_triplet_loss`."""

    _function = staticmethod(batch_hard_triplet_loss)

    def __init__(
        self,
        *,
        margin: float = 0.3,
        soft: bool = False,
        lone_anchors: LoneAnchors = "skip",
        reduction: AnchorReduction = "mean",
        return_stats: bool = False,
        distance: Distance = "euclidean",
        normalize: bool = False,
        group: ProcessGroup | None = None,
    ) -> None:
        make_batch_hard_options(margin, soft, lone_anchors, reduction)
        check_flag("return_stats", return_stats)
        check_distance_options(distance, normalize)
        super().__init__(locals())


class BatchAllTripletLoss(_BatchLoss):
    """See `fusedloss.batch_all_triplet_loss`."""

    _function = staticmethod(batch_all_triplet_loss)

    def __init__(
        self,
        *,
        margin: float = 0.3,
        triplets: Triplets = "all",
        mining_margin: float | None = None,
        reduction: PairReduction = "mean_nonzero",
        return_stats: bool = False,
        distance: Distance = "euclidean",
        normalize: bool = False,
        group: ProcessGroup | None = None,
    ) -> None:
        make_batch_all_arguments(margin, triplets, mining_margin, reduction, return_stats)
        check_distance_options(distance, normalize)
        super().__init__(locals())


class SemiHardTripletLoss(_BatchLoss):
    """See `fusedloss.semi_hard_triplet_loss`."""

    _function = staticmethod(semi_hard_triplet_loss)

    def __init__(
        self,
        *,
        margin: float = 0.3,
        reduction: PairReduction = "mean",
        distance: Distance = "euclidean",
        normalize: bool = False,
        group: ProcessGroup | None = None,
    ) -> None:
        make_semi_hard_arguments(margin, reduction)
        check_distance_options(distance, normalize)
        super().__init__(locals())


class BatchContrastiveLoss(_BatchLoss):
    """See `fusedloss.batch_contrastive_loss`."""

    _function = staticmethod(batch_contrastive_loss)

    def __init__(
        self,
        *,
        margin: float = 1.0,
        positive_margin: float = 0.0,
        mining_margin: float | None = None,
        positive_mining_margin: float | None = None,
        squared: bool = True,
        reduction: ContrastiveReduction = "balanced",
        distance: Distance = "euclidean",
        normalize: bool = False,
        group: ProcessGroup | None = None,
    ) -> None:
        make_contrastive_arguments(margin, positive_margin, mining_margin, positive_mining_margin, squared, reduction)
        check_distance_options(distance, normalize)
        super().__init__(locals())


class SupConLoss(_BatchLoss):
    """See `fusedloss.supcon_loss`."""

    _function = staticmethod(supcon_loss)

    def __init__(
        self,
        *,
        temperature: float | Tensor = 0.1,
        reduction: AnchorReduction = "mean",
        group: ProcessGroup | None = None,
    ) -> None:
        check_temperature(temperature)
        check_choice("reduction", reduction, ANCHOR_REDUCTIONS)
        super().__init__(locals())


class NTXentLoss(_BatchLoss):
    """See `fusedloss.nt_xent_loss`."""

    _function = staticmethod(nt_xent_loss)

    def __init__(
        self, *, temperature: float | Tensor = 0.07, reduction: Reduction = "mean", group: ProcessGroup | None = None
    ) -> None:
        check_temperature(temperature)
        check_choice("reduction", reduction, REDUCTIONS)
        super().__init__(locals())


class MultiSimilarityLoss(_BatchLoss):
    """See `fusedloss.multi_similarity_loss`."""

    _function = staticmethod(multi_similarity_loss)

    def __init__(
        self,
        *,
        alpha: float = 2.0,
        beta: float = 50.0,
        base: float = 0.5,
        mining_margin: float | None = None,
        reduction: AnchorReduction = "mean",
        group: ProcessGroup | None = None,
    ) -> None:
        make_multi_similarity_arguments(alpha, beta, base, mining_margin, reduction)
        super().__init__(locals())


class CircleLoss(_BatchLoss):
    """See `fusedloss.circle_loss`."""

    _function = staticmethod(circle_loss)

    def __init__(
        self,
        *,
        margin: float = 0.4,
        gamma: float = 80.0,
        mining_margin: float | None = None,
        reduction: AnchorReduction = "mean_nonzero",
        group: ProcessGroup | None = None,
    ) -> None:
        make_circle_arguments(margin, gamma, mining_margin, reduction)
        super().__init__(locals())


class TripletMarginLoss(_Loss):
    """See `fusedloss.triplet_margin_loss`."""

    def __init__(
        self,
        margin: float = 1.0,
        *,
        distance: Distance = "euclidean",
        swap: bool = False,
        reduction: Reduction = "mean",
    ) -> None:
        make_given_pairs_options(margin, distance, reduction, swap=swap)
        super().__init__(locals())

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return triplet_margin_loss(anchor, positive, negative, **self._get_options())


class ContrastiveLoss(_Loss):
    """See `fusedloss.contrastive_loss`."""

    def __init__(
        self,
        *,
        margin: float = 1.0,
        squared: bool = True,
        distance: Distance = "euclidean",
        reduction: Reduction = "mean",
    ) -> None:
        make_given_pairs_options(margin, distance, reduction, squared=squared)
        super().__init__(locals())

    def forward(self, x1: Tensor, x2: Tensor, similar: Tensor) -> Tensor:
        return contrastive_loss(x1, x2, similar, **self._get_options())


class InfoNCELoss(_Loss):
    """See `fusedloss.info_nce_loss`."""

    def __init__(
        self,
        *,
        temperature: float | Tensor = 0.05,
        normalize: bool = True,
        symmetric: bool = False,
        false_negative_margin: float | None = None,
        hardness: float = 0.0,
        reduction: Reduction = "mean",
        group: ProcessGroup | None = None,
    ) -> None:
        check_temperature(temperature)
        check_flag("normalize", normalize)
        check_flag("symmetric", symmetric)
        make_negative_options(false_negative_margin, hardness)
        check_choice("reduction", reduction, REDUCTIONS)
        super().__init__(locals())

    def forward(self, queries: Tensor, keys: Tensor, key_labels: Tensor | None = None) -> Tensor:
        return info_nce_loss(queries, keys, key_labels=key_labels, **self._get_options())


class MarginSoftmaxLoss(_Loss):
    """The class `centers`, which need an optimizer, with their loss. See `fusedloss.margin_softmax_loss`.

    With `group`, `num_classes` is the size of this rank's shard. Then keep the module outside DDP, and give each rank a
    different seed, so that the shards do not start with equal centers.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        scale: float = 64.0,
        arc_margin: float = 0.5,
        cos_margin: float = 0.0,
        ignore_index: int | None = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        workspace_mib: float | None = None,
        group: ProcessGroup | None = None,
        return_stats: bool = False,
    ) -> None:
        check_margin_options(scale, arc_margin, cos_margin)
        make_softmax_options(ignore_index, reduction, label_smoothing)
        check_flag("return_stats", return_stats)
        check_workspace_mib(workspace_mib)
        super().__init__(locals())
        self.centers = torch.nn.Parameter(torch.empty(num_classes, in_features, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.normal_(self.centers, std=0.01)

    def forward(self, embeddings: Tensor, labels: Tensor) -> Any:
        return margin_softmax_loss(embeddings, self.centers, labels, **self._get_options())


class SigmoidContrastiveLoss(_Loss):
    """See `fusedloss.sigmoid_contrastive_loss`."""

    def __init__(
        self,
        *,
        logit_scale: float | Tensor = 10.0,
        logit_bias: float | Tensor = -10.0,
        normalize: bool = True,
        reduction: Reduction = "mean",
        group: ProcessGroup | None = None,
    ) -> None:
        check_scale_or_bias("logit_scale", logit_scale)
        check_scale_or_bias("logit_bias", logit_bias)
        check_flag("normalize", normalize)
        check_choice("reduction", reduction, REDUCTIONS)
        super().__init__(locals())

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        return sigmoid_contrastive_loss(queries, keys, **self._get_options())


class DistillationLoss(_Loss):
    """See `fusedloss.distillation_loss`."""

    def __init__(
        self,
        *,
        beta: float = 0.0,
        temperature: float = 1.0,
        hard_weight: float = 0.0,
        num_classes: int | None = None,
        ignore_index: int | None = -100,
        reduction: Reduction = "mean",
    ) -> None:
        make_softmax_options(ignore_index, reduction)
        make_divergence_options(beta, temperature, hard_weight)
        check_num_classes(num_classes)
        super().__init__(locals())

    def forward(
        self,
        logits: Tensor,
        teacher_logits: Tensor,
        target: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Tensor:
        return distillation_loss(logits, teacher_logits, target, normalizer=normalizer, **self._get_options())


class LinearDistillationLoss(_Loss):
    """See `fusedloss.linear_distillation_loss`. It owns neither head."""

    def __init__(
        self,
        *,
        beta: float = 0.0,
        temperature: float = 1.0,
        hard_weight: float = 0.0,
        num_classes: int | None = None,
        ignore_index: int | None = -100,
        reduction: Reduction = "mean",
        shift: int = False,
        workspace_mib: float | None = None,
        return_stats: bool = False,
    ) -> None:
        make_softmax_options(ignore_index, reduction)
        make_divergence_options(beta, temperature, hard_weight)
        check_num_classes(num_classes)
        check_shift(shift)
        check_workspace_mib(workspace_mib)
        check_flag("return_stats", return_stats)
        super().__init__(locals())

    def forward(
        self,
        input: Tensor,
        head: Tensor | LinearHead,
        teacher_input: Tensor,
        teacher_head: Tensor | LinearHead,
        target: Tensor | None = None,
        normalizer: float | Tensor | None = None,
    ) -> Any:
        operands = input, head, teacher_input, teacher_head
        return linear_distillation_loss(*operands, target, normalizer=normalizer, **self._get_options())
