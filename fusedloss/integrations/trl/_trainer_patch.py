"""Wraps the methods of a TRL trainer so that its models use the fused head while those methods run."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import trl

from fusedloss.integrations._common.fallback import warn_unfused
from fusedloss.integrations._common.forward import replace_forward
from fusedloss.integrations._common.models import find_language_model
from fusedloss.integrations._common.options import get_patch_options
from fusedloss.integrations._common.trainer import get_trainer_loss_override
from fusedloss.integrations.trl._distillation import make_fused_compute_loss
from fusedloss.integrations.trl._fused_forward import make_fused_forward
from fusedloss.integrations.trl._private_api import raise_incompatible_trl

# For each trainer class, the methods that compute log-probabilities.
_WRAPPED_METHODS = {
    "SFTTrainer": ("compute_loss",),
    "DPOTrainer": ("compute_loss", "compute_ref_log_probs"),
    "KTOTrainer": ("compute_loss", "compute_ref_log_probs"),
    "GRPOTrainer": ("compute_loss", "_get_per_token_logps_and_entropies"),
    "AsyncGRPOTrainer": ("compute_loss",),
    "RLOOTrainer": ("compute_loss", "_get_per_token_logps_and_entropies"),
    "DistillationTrainer": ("compute_loss",),
}


class TrainerPatch:
    """The state of one patched trainer."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.class_name = trainer, _get_trl_class_name(trainer)
        trl_compute_loss = getattr(trl, self.class_name).compute_loss
        self.overrides_compute_loss = getattr(trainer.compute_loss, "__func__", None) is not trl_compute_loss
        self.forward_cache: dict[Any, Callable[..., Any]] = {}
        self.is_active = self.was_head_called = False

    def make_attributes(self) -> dict[str, Any]:
        """Return the instance attributes of the patched trainer. Raise any error that is detectable before training."""
        attributes: dict[str, Any] = {"_fusedloss_patch": self}
        for name in _WRAPPED_METHODS[self.class_name]:
            if not hasattr(self.trainer, name):
                raise_incompatible_trl(f"{self.class_name} has no {name}")
            attributes[name] = self._wrap_method(getattr(self.trainer, name))
        if self.class_name == "DistillationTrainer":
            attributes["_compute_loss"] = make_fused_compute_loss(self.trainer, self._record_head_call)
        self._prepare_forwards()
        return attributes

    def _wrap_method(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call_with_fused_head(*args: Any, **kwargs: Any) -> Any:
            if self.is_active:  # the caller is another wrapped method
                return method(*args, **kwargs)
            with contextlib.ExitStack() as stack:
                for model, forward in self._prepare_forwards().items():
                    stack.enter_context(replace_forward(model, forward, attribute="forward"))
                self.is_active = True
                stack.callback(setattr, self, "is_active", False)
                result = method(*args, **kwargs)
            if not self.was_head_called:
                warn_unfused(self.trainer, "its loss does not come from TRL's head")
            return result

        return call_with_fused_head

    def _record_head_call(self) -> None:
        self.was_head_called = True

    def _prepare_forwards(self) -> dict[Any, Callable[..., Any]]:
        """Check the policy's options, and return the fused `forward` of the policy and of the reference model.

        This runs on every call, because the models may be wrapped or patched after the trainer is.
        """
        trainer, policy = self.trainer, find_language_model(self.trainer.model)
        custom_loss = self._describe_custom_loss()
        _check_options(policy, custom_loss)
        if self.class_name == "DistillationTrainer":
            return {}
        if self.class_name == "SFTTrainer" and (setting := get_trainer_loss_override(trainer)):
            warn_unfused(policy, f"SFTTrainer computes the loss from logits when it has a {setting}")
        ref_model = getattr(trainer, "ref_model", None)
        models = [policy] if ref_model is None else [policy, find_language_model(ref_model)]
        return {model: self._get_fused_forward(model, is_sum_reduced=custom_loss is None) for model in models}

    def _get_fused_forward(self, model: Any, *, is_sum_reduced: bool) -> Callable[..., Any]:
        """Return a cached `make_fused_forward`, since a new function would make torch.compile recompile."""
        key = model.forward, is_sum_reduced
        if key not in self.forward_cache:
            self.forward_cache[key] = make_fused_forward(
                model, self.trainer.accelerator, self._record_head_call, is_sum_reduced=is_sum_reduced
            )
        return self.forward_cache[key]

    def _describe_custom_loss(self) -> str | None:
        """Return the class or setting that makes the loss differ from SFT's summed cross-entropy, or None."""
        if self.class_name != "SFTTrainer":
            return self.class_name
        if self.overrides_compute_loss:
            return "a compute_loss other than SFTTrainer's"
        if self.trainer.args.loss_type != "nll":
            return f"loss_type={self.trainer.args.loss_type!r}"
        return get_trainer_loss_override(self.trainer)


def _get_trl_class_name(trainer: Any) -> str:
    """Return the name of the supported TRL class of which `trainer` is an instance."""
    for base in type(trainer).__mro__:
        if base.__name__ in _WRAPPED_METHODS and base.__module__.startswith("trl.trainer."):
            return base.__name__
    raise TypeError(f"trainer is a {type(trainer).__name__}, but must be one of TRL's {', '.join(_WRAPPED_METHODS)}")


def _check_options(model: Any, custom_loss: str | None) -> None:
    options = get_patch_options(model)
    if custom_loss is not None and (options.modifies_loss or options.tail != "exact"):
        raise ValueError(
            f"label_smoothing and z_loss must be 0, and tail 'exact', with {custom_loss}: "
            "they apply only to SFTTrainer's default loss"
        )
