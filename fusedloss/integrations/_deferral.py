"""Stored pickles of version 0.3 refer to `_new_holder` at this path. Nothing else imports this module."""

from fusedloss.integrations.transformers._head_deferral import allocate_head_parent

_new_holder = allocate_head_parent
