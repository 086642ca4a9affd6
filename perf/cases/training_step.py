"""A case for the forward and backward pass of a complete Qwen3 model, patched and unpatched."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusedloss import reference
from fusedloss.perf.cases.family import Family
from fusedloss.perf.harness.accuracy import compute_expected_in_chunks
from fusedloss.perf.harness.case import FUSEDLOSS, BenchmarkProblem, Contender, LossAndGradients, LowerBound

FINAL_NORM = "model.norm.weight"

FAMILY = Family(
    axes=("tokens", "hidden size", "vocabulary"),
    standard=["16384x1024x151936/bfloat16/layers=28/sequence=1024"],  # Qwen3-0.6B
    cpu=["12x16x100/float32/layers=1/sequence=6"],
)


@FAMILY.add()
def training_step(shape: tuple[int, ...], dtype: torch.dtype, *, layers: int, sequence: int) -> BenchmarkProblem:
    from transformers import AutoModelForCausalLM, Qwen3Config

    from fusedloss.integrations.transformers import patch_causal_lm

    token_count, hidden_size, vocabulary_size = shape
    if sequence < 2 or token_count % sequence or hidden_size % 16:
        raise ValueError(
            f"sequence ({sequence}) must be 2 or more and divide the token count ({token_count}), "
            f"and the hidden size ({hidden_size}) must be a multiple of 16"
        )
    config = Qwen3Config(
        vocab_size=vocabulary_size,
        hidden_size=hidden_size,
        intermediate_size=3 * hidden_size,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=hidden_size // 8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    unpatched_model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    patched_model = patch_causal_lm(copy.copy(unpatched_model))
    input_ids = torch.randint(vocabulary_size, (token_count // sequence, sequence))
    weights = dict(unpatched_model.named_parameters())

    def compute_loss(model: Any, *leaves: Tensor) -> Tensor:
        parameters = dict(zip(weights, leaves, strict=True))
        return torch.func.functional_call(model, parameters, kwargs={"input_ids": input_ids, "labels": input_ids}).loss

    def run_backbone() -> None:
        hidden = unpatched_model.model(input_ids).last_hidden_state
        torch.autograd.grad(hidden, list(weights.values()), hidden.detach())

    def compute_expected() -> LossAndGradients:
        """Return the loss and the gradient with respect to the final norm's weight.

        That weight is all ones, so its gradient is the sum over tokens of `grad_hidden * hidden`.
        """
        hidden = unpatched_model.model(input_ids).last_hidden_state.detach()[:, :-1].flatten(0, 1)
        head_inputs = {"hidden": hidden.requires_grad_(), "head": unpatched_model.lm_head.weight.detach()}
        head_result = compute_expected_in_chunks(
            lambda hidden, head, target: reference.cross_entropy(hidden @ head.T, target, reduction="none"),
            head_inputs | {"target": input_ids[:, 1:].flatten()},
            vocabulary_size,
            divisor=len(hidden),
            unbatched_inputs=("head",),
        )
        return {"loss": head_result["loss"], FINAL_NORM: (head_result["hidden"].double() * hidden.detach()).sum(0)}

    return BenchmarkProblem(
        weights,
        {
            FUSEDLOSS: Contender(partial(compute_loss, patched_model)),
            "eager": Contender(partial(compute_loss, unpatched_model)),
        },
        LowerBound("the same step without its head and loss", lambda *_: run_backbone),
        compute_expected,
        note="Random weights, no gradient checkpointing, no optimizer. Errors exclude those of the backbone.",
        unbatched_inputs=tuple(weights),
    )
