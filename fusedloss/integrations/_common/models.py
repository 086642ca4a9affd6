"""Finds the transformers model inside wrappers, and detects DeepSpeed ZeRO-3."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel


def find_language_model(model: nn.Module) -> Any:
    """Return the transformers model that `model` is, or that it wraps as PEFT, DDP and torch.compile do."""
    language_model = None
    if isinstance(model, nn.Module) and not isinstance(model, nn.DataParallel):
        language_model = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if language_model is None:
        raise TypeError(f"model is a {type(model).__name__}, but must be a transformers, PEFT or DDP model")
    if language_model.get_output_embeddings() is None:
        raise TypeError(f"model is a {type(language_model).__name__}, but must have a language modeling head")
    return language_model


def is_zero3_partitioned(module_or_parameter: Any) -> bool:
    """Return True if DeepSpeed ZeRO-3 manages `module_or_parameter`, whether or not it is gathered now."""
    return hasattr(module_or_parameter, "ds_id")
