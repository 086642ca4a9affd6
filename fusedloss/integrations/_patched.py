"""Stored pickles of version 0.3 refer to `new_patched` and `run_forward` at this path. Nothing else imports them."""

from fusedloss.integrations.transformers._patched_model import allocate_patched_model as new_patched
from fusedloss.integrations.transformers._patched_model import run_forward

__all__ = ["new_patched", "run_forward"]
