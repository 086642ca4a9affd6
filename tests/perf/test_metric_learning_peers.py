"""The benchmark's pytorch-metric-learning contender computes the same loss and gradients as fusedloss."""

import pytest

from fusedloss.perf.select import parsing
from tests.support.perf import run_contenders

pytest.importorskip("pytorch_metric_learning")

PEER = "pytorch-metric-learning"


def assert_within_error_limits(case_name, contenders):
    (case,) = parsing.parse_case_name(case_name)
    rows = run_contenders(case, contenders=contenders)
    for row in (rows[name] for name in contenders):
        assert row["status"] == "ok", row
        assert row["errors"]
        assert all(error["value"] <= error["limit"] for error in row["errors"].values()), row["errors"]


@pytest.mark.xdist_group(PEER)
@pytest.mark.parametrize(
    "case_name",
    [
        "batch_all_triplet_loss/32x20/float32",
        "batch_all_triplet_loss/32x20/float32/triplets=semihard",
        "supcon_loss/32x20/float32",
        "batch_hard_triplet_loss/24x20/float32",
        "batch_hard_triplet_loss/8x20/float32/references=40",
        "mine_batch_hard/24x20/float32",
        "mine_batch_hard/8x20/float32/references=40",
        "multi_similarity_loss/32x20/float32",
        "multi_similarity_loss/32x512/float32/classes=16/mined",  # some anchors have no mined pair
        "multi_similarity_loss/8x20/float32/mined/references=24",
        "circle_loss/32x20/float32",
        "circle_loss/8x20/float32/references=24",
        "nt_xent_loss/32x20/float32",
        "nt_xent_loss/8x20/float32/references=24",
        "info_nce_loss/16x32/float32",
        "info_nce_loss/8x32/float32/keys=20",
        "margin_softmax_loss/8x32x50/float32",
        "margin_softmax_loss/8x32x50/float32/no_margin",
    ],
)
def test_peer_is_within_the_error_limit(case_name):
    assert_within_error_limits(case_name, [PEER])


@pytest.mark.xdist_group(PEER)
@pytest.mark.parametrize(
    "case_name",
    [
        "batch_all_triplet_loss/12x20/float32/mined/triplets=semihard",
        "batch_contrastive_loss/12x20/float32/mined",
        "circle_loss/8x64/float32/mined/references=24",
    ],
)
def test_recipe_contenders_are_within_the_error_limit(case_name):
    assert_within_error_limits(case_name, ["fusedloss", "fusedloss-drop-in", "eager", PEER])
