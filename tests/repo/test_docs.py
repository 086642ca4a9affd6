"""The docs' snippets run, and the custom `PairLoss` that they define is correct."""

import functools
import re
import sys
import types

import pytest
import torch
import triton
import triton.language as tl

from fusedloss.kernels.runtime.tools.offline import compile_launches
from fusedloss.pair_loss import PairLoss, load_pairs
from tests.support.accuracy import assert_accurate, assert_agree, assert_identical, evaluate_loss
from tests.support.inputs import make_bank, make_labeled_batch, raises_argument_error
from tests.support.snippets import ROOT, run_snippets

PAIR_LOSS_PAGE = "docs/pair-loss.md"


@pytest.mark.parametrize("page", ["README.md", "docs/losses.md", "docs/platforms.md", "docs/tail.md"])
def test_snippets_compute_head_gradient(page, tmp_path):
    assert run_snippets(page, tmp_path)["head"].grad.any()


@pytest.fixture(scope="module")
def snippets(tmp_path_factory):
    """Yield the globals of `PAIR_LOSS_PAGE`, registered as a module: torch.compile imports a function's by name."""
    namespace = run_snippets(PAIR_LOSS_PAGE, tmp_path_factory.mktemp("pair_loss"))
    module = sys.modules["snippets"] = types.ModuleType("snippets")
    vars(module).update(namespace)
    yield namespace
    del sys.modules["snippets"]


@triton.jit
def _return_three_sums(row, parameters, options: tl.constexpr, tile: tl.constexpr):
    return parameters.margin, 1.0, 1.0


class TestCustomPairLoss:
    @pytest.fixture
    def batch(self):
        return make_labeled_batch(9, dim=5, class_count=3)

    @staticmethod
    def compute_reference_loss(embeddings, labels, squared=False, ref_embeddings=None, ref_labels=None):
        if ref_embeddings is None:
            distances, is_same_class = torch.cdist(embeddings, embeddings), labels[:, None] == labels
            is_positive = is_same_class & ~torch.eye(len(labels), dtype=torch.bool)
        else:
            distances, is_same_class = torch.cdist(embeddings, ref_embeddings), labels[:, None] == ref_labels
            is_positive = is_same_class
        is_valid = is_positive.any(1) & ~is_same_class.all(1)
        positives = distances.where(is_positive, -torch.inf)[is_valid].logsumexp(1)
        negatives = (1 - distances).where(~is_same_class, -torch.inf)[is_valid].logsumexp(1)
        return (positives + negatives).relu().pow(2 if squared else 1).mean()

    def test_imports_only_public_pair_loss_module(self):
        text = (ROOT / PAIR_LOSS_PAGE).read_text(encoding="utf-8")
        assert set(re.findall(r"(?m)^(?:from|import) (fusedloss\S*)", text)) == {"fusedloss.pair_loss"}

    def test_matches_reference_with_lone_anchor(self, snippets, batch):
        embeddings, labels = batch
        labels[0] = 99
        assert_accurate(snippets["lifted_structure_loss"], embeddings, labels, reference_fn=self.compute_reference_loss)

    def test_accepts_options_and_ref_embeddings(self, snippets, batch):
        loss = snippets["lifted_structure_loss"]
        assert_accurate(loss, *batch, reference_fn=self.compute_reference_loss, squared=True, **make_bank(12, 5, 3))

    def test_replayed_and_compiled_calls_agree(self, snippets, batch):
        loss = functools.partial(snippets["lifted_structure_loss"], margin=2)
        first, _, replayed = (evaluate_loss(loss, *batch) for _ in range(3))
        assert_identical(replayed, first)
        assert_agree(evaluate_loss(torch.compile(loss, backend="aot_eager", fullgraph=True), *batch), first)

    def test_compiles_for_sm_90(self, snippets, batch):
        with compile_launches("sm_90") as compiled:
            evaluate_loss(snippets["lifted_structure_loss"], *batch)
            evaluate_loss(snippets["lifted_structure_loss"], *batch, **make_bank(2000, 5, 3))
        expected_names = {"all_pairs_small_forward_kernel", "all_pairs_sums_kernel", "all_pairs_coefficients_kernel"}
        assert expected_names <= {kernel.name for kernel in compiled}

    def test_rule_that_returns_too_many_sums_raises(self, snippets, batch):
        with pytest.raises(AssertionError, match="must return the record of sums"):
            PairLoss(_return_three_sums, snippets["Parameters"])(*batch, snippets["Parameters"](1.0))

    def test_errors_name_the_invalid_argument(self, snippets, batch):
        with raises_argument_error("margin"):
            snippets["lifted_structure_loss"](*batch, margin="wide")
        with raises_argument_error("options"):
            snippets["lifted"](*batch, snippets["Parameters"](1.0))
        with raises_argument_error("parameters.squared"):
            PairLoss(snippets["lifted_rule"], snippets["Options"])
        with raises_argument_error("rule"):
            PairLoss(print, snippets["Parameters"])
        with raises_argument_error("four arguments"):
            PairLoss(load_pairs, snippets["Parameters"])
