"""The preset training-sizes has a case on each side of the dispatch thresholds."""

import pytest

from fusedloss.kernels.runtime.thresholds import Thresholds, override_thresholds
from fusedloss.perf.harness.inspection import trace_case
from fusedloss.perf.select import parsing
from fusedloss.perf.select.presets import PRESETS

# By threshold, the name of two cases: one below it, and one above it.
CASE_PAIRS = {
    "speculation_min_bytes_per_sm": "cross_entropy/1024,4096x32000/bfloat16",
    "cross_entropy_min_peeled_classes": "cross_entropy/65536x31,33/bfloat16",
    "cross_entropy_max_unsplit_elements": "cross_entropy/64x50257,128256/bfloat16",
    "cross_entropy_max_unsplit_row_bytes": "cross_entropy/2048x128256,151936/bfloat16",
    "quantized_min_tokens": "linear_cross_entropy/1008,1024x4096x128256/bfloat16/tail=8bit",
    "quantized_min_hidden_size": "linear_cross_entropy/4096x384,512x262144/bfloat16/tail=8bit",
    "quantized_min_classes": "linear_cross_entropy/4096x8192x16000,16384/bfloat16/tail=8bit",
    "quantized_min_products": "linear_cross_entropy/1024,2048x1024x151936/bfloat16/tail=8bit",
    "quantized_max_tokens_per_class": "linear_cross_entropy/32768,36864x512x16384/bfloat16/tail=8bit",
    "small_batch_max_elements": "info_nce_loss/2048,4096x384/bfloat16",
    "sort_max_compared_rows": "batch_hard_triplet_loss/8192,20480x384/float32",
    "all_pairs_max_pairs_without_descriptors": "supcon_loss/2048,4096x384/float32",
    "all_pairs_max_chunk_pairs": "supcon_loss/4096,8192x384/float32",
    "all_pairs_max_looped_candidates": "batch_all_triplet_loss/1024,2048x768/float32",
    "all_pairs_quadruple_tile_min_columns": "multi_similarity_loss/256x384/float32/references=4096,16384",
    "all_pairs_double_tile_min_columns": "supcon_loss/8192,16384x384/float32",
    "batch_hard_direct_max_products": "batch_hard_triplet_loss/512,1024x384/float32",
    "batch_hard_single_pass_max_anchors": "batch_hard_triplet_loss/64,128x512/float32/references=131072",
    "batch_hard_single_pass_max_products": "batch_hard_triplet_loss/512x512/float32/references=8192,16384",
    "batch_hard_max_part_bytes": "batch_hard_triplet_loss/512x512/float32/references=16384,131072",
    "batch_hard_symmetric_min_rows": "batch_hard_triplet_loss/2048,3072x384/float32",
    "batch_hard_symmetric_min_dim": "batch_hard_triplet_loss/4096x128,1024/float32",
}
OTHER_FIELDS = {
    "cross_entropy_span_bytes",  # a parameter of one path
    "cross_entropy_max_poll_count",  # the same
    "all_pairs_max_looped_class_size",  # compared inside a kernel
    "all_pairs_small_max_rows",  # at these widths, the other limits of all_pairs/small.py are reached first
    "linear_max_chunk_size",  # two million tokens
}


def record_launches(case, **thresholds):
    with override_thresholds(**thresholds):
        return trace_case(case, "sm_90").launches


def test_every_threshold_is_listed():
    assert CASE_PAIRS.keys() | OTHER_FIELDS == set(Thresholds._fields)


@pytest.mark.parametrize("field", CASE_PAIRS)
def test_moving_threshold_past_either_case_changes_its_launches(field):
    below, above = parsing.parse_case_name(CASE_PAIRS[field])
    assert {below.name, above.name} <= {case.name for case in PRESETS["training-sizes"].make_cases()}
    default = Thresholds._field_defaults[field]
    assert record_launches(below, **{field: default // 8}) != record_launches(below)
    assert record_launches(above, **{field: default * 8}) != record_launches(above)


def test_all_pairs_cases_take_small_and_large_paths():
    cases = [case for case in PRESETS["training-sizes"].make_cases() if case.loss == "supcon_loss"][:2]
    assert ["small" in record_launches(case)[0].variant.source.name for case in cases] == [True, False]
