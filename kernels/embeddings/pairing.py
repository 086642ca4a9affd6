"""The two sides of a loss on a labeled batch: the anchors, and the candidates that each anchor is compared with."""

from typing import NamedTuple

from torch import Tensor

from fusedloss.kernels.embeddings.embedding_matrix import EmbeddingMatrix, compute_inverse_norms, make_embedding_matrix
from fusedloss.kernels.runtime.language import tl, triton
from fusedloss.kernels.runtime.launch import Pointer


class LabeledBatch(NamedTuple):
    """A call's validated inputs. If `ref_embeddings` is None, the anchors are the candidates and `self_offset` is 0."""

    embeddings: Tensor  # (B, D): the anchors
    labels: Tensor  # (B,), contiguous int64
    ref_embeddings: Tensor | None  # (R, D): the candidates
    ref_labels: Tensor | None  # (R,), contiguous int64
    fixed_offset: int | None  # the `self_offset` of all anchors
    distance: str  # "euclidean", "squared" or "cosine"
    normalize: bool  # always True for "cosine"
    anchor_offsets: Tensor | None = None  # (B,), int32: the `self_offset` of each anchor; overrides `fixed_offset`

    @property
    def self_offset(self) -> int | Tensor | None:
        """Anchor `i` is candidate `i + self_offset`, and is not compared with it. None excludes no candidate.

        A tensor holds one offset for each anchor, so that the anchors may wrap around the end of a ring buffer. Kernels
        read either form with `load_self_offset`.
        """
        return self.fixed_offset if self.anchor_offsets is None else self.anchor_offsets


class InverseNorms(NamedTuple):
    """The float32 inverse norm of each row of a `LabeledBatch`; None unless `normalize` is True."""

    embeddings: Tensor | None  # (B,)
    ref_embeddings: Tensor | None  # (R,)


class Labels(NamedTuple):
    """The labels of both sides, as a kernel argument."""

    anchors: Pointer  # (B,), int64
    candidates: Pointer  # (R,), int64; the same tensor as `anchors` if there are no `ref_embeddings`
    self_offset: int | Pointer | None  # see `LabeledBatch.self_offset`


@triton.jit
def load_self_offset(self_offset: tl.tensor, anchor_index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the offset from `anchor_index` to the same row's candidate index. `self_offset` must not be None."""
    if isinstance(self_offset, tl.tensor) and self_offset.dtype.is_ptr():
        self_offset = tl.load(self_offset + anchor_index, mask, 0)
    return self_offset


def compute_batch_inverse_norms(batch: LabeledBatch, allocate_only: bool = False) -> InverseNorms:
    """Return the inverse norms of `batch`. `allocate_only` leaves them uninitialized, for an operator's `fake_impl`."""
    return InverseNorms(
        *compute_inverse_norms((batch.embeddings, batch.ref_embeddings), batch.normalize, allocate_only)
    )


def get_labels(batch: LabeledBatch) -> Labels:
    return Labels(batch.labels, batch.labels if batch.ref_embeddings is None else batch.ref_labels, batch.self_offset)


def make_anchors_and_candidates(
    batch: LabeledBatch, norms: InverseNorms
) -> tuple[EmbeddingMatrix, EmbeddingMatrix, Labels]:
    """Return the anchors, candidates and labels of `batch`. Without `ref_embeddings`, `anchors is candidates`."""
    anchors = make_embedding_matrix(batch.embeddings, norms.embeddings)
    candidates = (
        anchors if batch.ref_embeddings is None else make_embedding_matrix(batch.ref_embeddings, norms.ref_embeddings)
    )
    return anchors, candidates, get_labels(batch)
