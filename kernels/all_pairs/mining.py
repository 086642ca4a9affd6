"""Multi-similarity mining: it selects the pairs within a margin of an anchor's hardest pair of the other kind."""

from fusedloss.kernels.all_pairs.anchor_loss import Pairs, Row
from fusedloss.kernels.all_pairs.exp_sums import find_hardest_distances
from fusedloss.kernels.runtime.language import tl, triton


@triton.jit
def find_mining_thresholds(row: Row, mining_margin: tl.tensor, tile: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the distance that a selected positive exceeds, and the one that a selected negative is below."""
    farthest, nearest = find_hardest_distances(row, tile)
    return nearest - mining_margin, farthest + mining_margin


@triton.jit
def is_mined(pairs: Pairs, positive_threshold: tl.tensor, negative_threshold: tl.tensor) -> tl.tensor:
    return tl.where(pairs.positive, pairs.distance > positive_threshold, pairs.distance < negative_threshold)
