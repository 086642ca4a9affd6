"""Stored pickles of version 0.3 refer to `Options` at this path. Nothing else imports this module."""

from fusedloss.integrations._common.options import PatchOptions

Options = PatchOptions
