"""Named groups of cases: the shapes of real models, size series for plots, and the sweep."""

import dataclasses
from typing import NamedTuple

from fusedloss.perf.cases import list_case_names
from fusedloss.perf.harness.case import COMPILED, FUSEDLOSS, MODULE, Case
from fusedloss.perf.select import parsing


class Preset(NamedTuple):
    summary: str
    case_names: list[str]
    contenders: tuple[str, ...] = ()  # see `Case.contenders`

    def make_cases(self) -> list[Case]:
        return [
            dataclasses.replace(case, contenders=self.contenders) for case in parsing.parse_case_names(self.case_names)
        ]


def _make_language_model_preset(
    token_count: int, hidden_size: int, vocabulary_size: int, softcap: float | None = None
) -> Preset:
    head_shape = f"{token_count}x{hidden_size}x{vocabulary_size}/bfloat16"
    head_case = f"linear_cross_entropy/{head_shape}" + (f"/softcap={softcap}" if softcap else "")
    names = [
        f"cross_entropy/{token_count}x{vocabulary_size}/bfloat16",
        head_case,
        f"{head_case}/ignored=0.6",
        f"{head_case}/tail=8bit",
        f"linear_token_stats/{head_shape}",
    ]
    return Preset(f"the model's logits and LM head, {token_count} tokens x {hidden_size} x {vocabulary_size}", names)


_TRIPLET_LOSSES = "batch_hard_triplet_loss", "batch_all_triplet_loss", "semi_hard_triplet_loss"
_TOKEN_COUNTS, _VOCABULARY_SIZES = "1024,2048,4096,8192,16384,32768", "16384,32768,65536,131072,262144"
_SWEEP_CONTENDERS = FUSEDLOSS, MODULE, COMPILED, "eager", "eager-best", "torch.compile", "torch.compile-best"

# Each comment names the fields of kernels/runtime/thresholds.py that the cases below it lie on both sides of.
_TRAINING_SIZES = [
    "linear_cross_entropy/1024,2048,4096x4096x128256/bfloat16",
    "linear_cross_entropy/1024,2048,4096x1024x151936/bfloat16",
    # quantized_min_products; quantized_min_tokens; quantized_min_hidden_size; quantized_min_classes
    "linear_cross_entropy/1024,2048x1024x151936/bfloat16/tail=8bit",
    "linear_cross_entropy/1008,1024x4096x128256/bfloat16/tail=8bit",
    "linear_cross_entropy/4096x384,512x262144/bfloat16/tail=8bit",
    "linear_cross_entropy/4096x8192x16000,16384/bfloat16/tail=8bit",
    # speculation_min_bytes_per_sm; cross_entropy_max_unsplit_row_bytes
    "cross_entropy/1024,4096x32000/bfloat16",
    "cross_entropy/2048x128256,151936/bfloat16",
    # small_batch_max_elements
    "info_nce_loss/512,2048,4096x384/bfloat16",
    "info_nce_loss/1024,2048,8192x1024/bfloat16",
    "sigmoid_contrastive_loss/1024,2048x768/bfloat16",
    "margin_softmax_loss/512x512x2048,4096/bfloat16",
    # the limits of all_pairs/small.py; all_pairs_max_pairs_without_descriptors; all_pairs_max_chunk_pairs
    "supcon_loss/512,1024,2048,4096,8192x384/float32",
    # all_pairs_quadruple_tile_min_columns
    "multi_similarity_loss/256x384/float32/references=4096,16384",
    # all_pairs_max_looped_candidates; all_pairs_max_looped_class_size
    "batch_all_triplet_loss/1024,2048x768/float32",
    "batch_all_triplet_loss/2048x768/float32/classes=8",
    # batch_hard_direct_max_products; batch_hard_symmetric_min_rows
    "batch_hard_triplet_loss/512,1024,2048,3072,8192x384/float32",
    "batch_hard_triplet_loss/512,4096x1024/float32",
    # batch_hard_single_pass_max_products; batch_hard_max_part_bytes
    "batch_hard_triplet_loss/512x512/float32/references=8192,16384,131072",
    # The remaining thresholds lie outside those sizes. In order: quantized_max_tokens_per_class,
    # cross_entropy_min_peeled_classes, cross_entropy_max_unsplit_elements, all_pairs_double_tile_min_columns,
    # sort_max_compared_rows, batch_hard_symmetric_min_dim and batch_hard_single_pass_max_anchors.
    "linear_cross_entropy/32768,36864x512x16384/bfloat16/tail=8bit",
    "cross_entropy/65536x31,33/bfloat16",
    "cross_entropy/64x50257,128256/bfloat16",
    "supcon_loss/16384x384/float32",
    "batch_hard_triplet_loss/20480x384/float32",
    "batch_hard_triplet_loss/4096x128/float32",
    "batch_hard_triplet_loss/64,128x512/float32/references=131072",
]

PRESETS = {
    "llama-3-8b": _make_language_model_preset(8192, 4096, 128256),
    "qwen3-0.6b": _make_language_model_preset(16384, 1024, 151936),
    "gemma-2-2b": _make_language_model_preset(8192, 2304, 256000, softcap=30.0),
    "gpt-2": _make_language_model_preset(16384, 768, 50257),
    "re-identification": Preset(
        "triplet losses on 16 or 64 identities of 4 images, in 2048 dimensions",
        [
            f"{loss}/{4 * identity_count}x2048/float32/classes={identity_count}"
            for loss in _TRIPLET_LOSSES
            for identity_count in (16, 64)
        ],
    ),
    "memory-bank": Preset(
        "batch-hard against 55000 stored embeddings",
        [f"{loss}/64,1024x512/float32/references=55000" for loss in ("batch_hard_triplet_loss", "mine_batch_hard")],
    ),
    "by-tokens": Preset(
        "Llama 3 8B's logits and head, from 1024 to 32768 tokens",
        [
            f"cross_entropy/{_TOKEN_COUNTS}x128256/bfloat16",
            f"linear_cross_entropy/{_TOKEN_COUNTS}x4096x128256/bfloat16",
        ],
    ),
    "by-vocabulary": Preset(
        "logits and a head for 8192 tokens, from 16384 to 262144 classes",
        [
            f"cross_entropy/8192x{_VOCABULARY_SIZES}/bfloat16",
            f"linear_cross_entropy/8192x2048x{_VOCABULARY_SIZES}/bfloat16",
        ],
    ),
    "by-batch": Preset(
        "batch-hard, batch-all, SupCon and InfoNCE, from 256 to 65536 rows",
        [
            *(f"{loss}/256,1024,4096,16384,65536x512/float32" for loss in (*_TRIPLET_LOSSES[:2], "supcon_loss")),
            "info_nce_loss/256,1024,4096,16384,65536x768/bfloat16",
        ],
    ),
    "by-bank": Preset(
        "batch-hard for 256 anchors, from 4096 to 1048576 references",
        ["batch_hard_triplet_loss/256x512/float32/references=4096,16384,65536,262144,1048576"],
    ),
    "training-sizes": Preset(
        "heads of 1024 to 4096 tokens and batches of 512 to 8192 rows, around the dispatch thresholds", _TRAINING_SIZES
    ),
    "small-calls": Preset("every loss on 256 rows, where host time dominates", list_case_names("small_calls")),
    "sweep": Preset("every loss on shapes that it was not tuned for", list_case_names("sweep"), _SWEEP_CONTENDERS),
}
