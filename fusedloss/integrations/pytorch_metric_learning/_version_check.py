"""Raises on import if pytorch-metric-learning is older than version 3, whose modules and formulas differ from 2's."""

from fusedloss.integrations._common.versions import require_version

require_version("pytorch-metric-learning", (3,))
