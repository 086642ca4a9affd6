"""Integrations with other libraries. Each imports its library, so this package imports none of them.

transformers/              patches a Hugging Face language model to fuse its head with its loss
trl/                       patches a TRL trainer to use fusedloss's head in place of TRL's
torchtitan.py              a replacement for torchtitan's chunked loss
megatron.py                an `output_processor` for Megatron Core's `GPTModel`
verl.py                    patches verl's fused forward to use fusedloss's head
_common/                   what those five share
sentence_transformers.py   drop-in replacements for sentence-transformers' losses
pytorch_metric_learning/   drop-in replacements for pytorch-metric-learning's losses and miners
_deferral.py, _loss.py, _patched.py   only the import paths that pickles of version 0.3 refer to
"""

from fusedloss.dispatch import NotFusedWarning

__all__ = ["NotFusedWarning"]
