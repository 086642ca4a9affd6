"""The fused LM head for TRL's trainers.

TRL computes its losses with its own chunked head. A patched trainer substitutes fusedloss's head only while one of the
trainer's methods runs, so its models, its class and TRL's modules are not modified.

_trainer_patch.py   wraps the trainer's methods, and checks the model's options against the trainer's loss
_fused_forward.py   TRL's model forward, with `linear_cross_entropy` or `linear_token_stats` as its head
_distillation.py    the loss of `DistillationTrainer`, with `linear_distillation_loss` as its divergence
_heads.py           prepares the weight and bias of a head as TRL does
_private_api.py     checks TRL's private functions, and copies them with some globals replaced
"""

from transformers import Trainer

from fusedloss.integrations.trl._trainer_patch import TrainerPatch

__all__ = ["patch_trainer"]


def patch_trainer[AnyTrainer: Trainer](trainer: AnyTrainer) -> AnyTrainer:
    """Make a TRL trainer compute its loss and metrics with fusedloss. Modify `trainer` in place and return it.

    The model need not be patched. If it is, its options are applied, or raise `ValueError` if the trainer's loss does
    not support them. A call that falls back to TRL warns once with `NotFusedWarning`. If TRL's private functions are
    not as expected, this raises `RuntimeError` and changes nothing.

    Args:
        trainer: an `SFTTrainer`, `DPOTrainer`, `KTOTrainer`, `GRPOTrainer`, `AsyncGRPOTrainer`, `RLOOTrainer` or
            `DistillationTrainer`.
    """
    if not hasattr(trainer, "_fusedloss_patch"):
        attributes = TrainerPatch(trainer).make_attributes()
        vars(trainer).update(attributes)
    return trainer
