"""The two ranking losses give the values and gradients of sentence-transformers'."""

import contextlib
import copy
import functools
import inspect
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn

from fusedloss.integrations import NotFusedWarning
from fusedloss.kernels.runtime.tools.offline import record_launches
from tests.support.accuracy import assert_close
from tests.support.inputs import make_leaf
from tests.support.memory import MIB, measure_scratch_bytes
from tests.support.paths import force_head_path
from tests.support.ranks import USES_RANK_POOL, run_on_ranks

sentence_transformers = pytest.importorskip("sentence_transformers")

from sentence_transformers.sentence_transformer import losses as originals  # noqa: E402
from sentence_transformers.util import dot_score, euclidean_sim  # noqa: E402

from fusedloss.integrations import sentence_transformers as fused  # noqa: E402

UNCACHED, CACHED = "MultipleNegativesRankingLoss", "CachedMultipleNegativesRankingLoss"
BOTH_DIRECTIONS = ("query_to_doc", "doc_to_query")
ALL_DIRECTIONS = (*BOTH_DIRECTIONS, "query_to_query", "doc_to_doc")
FOUR_DIRECTIONS = {"directions": ALL_DIRECTIONS, "hardness_mode": "hard_negatives", "hardness_strength": 5.0}
HARD_NEGATIVE_SETTINGS = {
    "query to query": {"directions": ("query_to_doc", "query_to_query"), "similarity_fct": dot_score, "scale": 0.5},
    "doc to doc": {"directions": ("query_to_doc", "doc_to_doc"), "scale": 200.0},
    "four directions": FOUR_DIRECTIONS,
    "all negatives": {"hardness_mode": "all_negatives", "hardness_strength": 2},
    "in-batch negatives": {
        "directions": BOTH_DIRECTIONS,
        "partition_mode": "per_direction",
        "hardness_mode": "in_batch_negatives",
        "hardness_strength": 9.0,
    },
}
SETTINGS = {
    "default": {},
    "dot scores": {"similarity_fct": dot_score, "scale": 0.5},
    "per direction": {"directions": BOTH_DIRECTIONS, "partition_mode": "per_direction"},
    "joint directions": {"directions": BOTH_DIRECTIONS, "scale": 5.0},
}
EMBEDDING_SIZE = 12

parametrize_losses = pytest.mark.parametrize("name", [UNCACHED, CACHED])
parametrize_paths = pytest.mark.parametrize("path", [contextlib.nullcontext, force_head_path], ids=["small", "head"])


class LookupModel(torch.nn.Module):
    """A model whose embedding of a sentence is the row of `weight` at its first token id."""

    def __init__(self, weight):
        super().__init__()
        self.weight = torch.nn.Parameter(weight)

    def forward(self, features):
        return {"sentence_embedding": self.weight[features["input_ids"][:, 0]]}


def make_model(weight):
    return sentence_transformers.SentenceTransformer(modules=[LookupModel(weight)], device=weight.device)


def make_loss(library, name, model, **settings):
    return getattr(library, name)(model, **settings, **{"mini_batch_size": 3} if name == CACHED else {})


def run_step(library, name, embeddings, *, use_matryoshka=False, **settings):
    """Return the loss without and with gradients, and the gradient of `embeddings`.

    `embeddings` has shape `(column_count, batch_size, EMBEDDING_SIZE)`.
    """
    model = make_model(embeddings.flatten(0, 1).clone())
    loss = make_loss(library, name, model, **settings)
    if use_matryoshka:
        loss = originals.MatryoshkaLoss(model, loss, [EMBEDDING_SIZE, 5], [1.0, 0.5])
    columns = [{"input_ids": ids[:, None]} for ids in torch.arange(len(model[0].weight)).view(len(embeddings), -1)]
    with torch.no_grad():
        no_grad_value = loss(columns, None)
    value = loss(columns, None)
    (3 * value).backward()
    return no_grad_value, value.detach(), model[0].weight.grad


def assert_matches_original(name, column_count=3, dtype=torch.float32, **settings):
    """Compare the fused loss `name` in `dtype` with the original in float64."""
    embeddings = torch.randn(column_count, 7, EMBEDDING_SIZE).to(dtype)
    expected_results = run_step(originals, name, embeddings.double(), **settings)
    for actual, expected in zip(run_step(fused, name, embeddings, **settings), expected_results, strict=True):
        assert_close(actual, expected, dtype)


@parametrize_losses
def test_constructor_and_model_card_entry_match_original(name):
    fused_class, original_class = getattr(fused, name), getattr(originals, name)
    model = make_model(torch.zeros(1, EMBEDDING_SIZE))
    assert inspect.signature(fused_class) == inspect.signature(original_class)
    assert fused_class(model).get_config_dict() == original_class(model).get_config_dict()


@pytest.mark.parametrize(
    ("name", "settings_name"), [*((UNCACHED, name) for name in SETTINGS), (CACHED, "joint directions")]
)
def test_settings_with_two_columns_of_hard_negatives(name, settings_name):
    assert_matches_original(name, column_count=4, **SETTINGS[settings_name])


@parametrize_paths
@pytest.mark.parametrize("settings_name", HARD_NEGATIVE_SETTINGS)
def test_directions_and_hardness_with_learned_scale(settings_name, path):
    settings, embeddings = HARD_NEGATIVE_SETTINGS[settings_name], torch.randn(4, 7, EMBEDDING_SIZE)

    def compute_loss(library, columns, scale):
        loss = make_loss(library, UNCACHED, None, **settings | {"scale": scale})
        return loss.compute_loss_from_embeddings(list(columns), None)

    scale = settings.get("scale", 20.0)
    columns, learned_scale, exact_columns = (
        make_leaf(embeddings),
        make_leaf(scale),
        make_leaf(embeddings, torch.float64),
    )
    with path():
        actual, expected = compute_loss(fused, columns, learned_scale), compute_loss(originals, exact_columns, scale)
        (actual + expected).backward()
    assert_close(actual, expected)
    assert_close(columns.grad, exact_columns.grad)
    # The original's gradient for the scale is NaN if a direction masks an entry, so this is a central difference.
    upper, lower = (compute_loss(originals, exact_columns, scale + step) for step in (1e-6, -1e-6))
    assert_close(learned_scale.grad, (upper - lower) / 2e-6)


@pytest.mark.parametrize(("column_count", "dtype"), [(2, torch.float16), (3, torch.bfloat16)], ids=str)
def test_cached_loss_with_four_directions(column_count, dtype):
    assert_matches_original(CACHED, column_count, dtype, **FOUR_DIRECTIONS)


@parametrize_paths
def test_one_pair_has_no_negatives(path):
    embeddings = torch.randn(2, 1, EMBEDDING_SIZE, requires_grad=True)
    loss = make_loss(fused, UNCACHED, None, directions=("query_to_doc", "query_to_query", "doc_to_doc"))
    with path():
        value = loss.compute_loss_from_embeddings(list(embeddings), None)
        value.backward()
    assert value == 0
    assert not embeddings.grad.any()


def test_four_directions_allocate_no_similarity_matrix(monkeypatch):
    monkeypatch.undo()  # filling new buffers with NaN would write gigabytes
    columns = [torch.empty(65_536, 16, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    loss = make_loss(fused, UNCACHED, None, **FOUR_DIRECTIONS)
    with record_launches("sm_90", lambda *_: None):
        scratch_bytes = measure_scratch_bytes(
            lambda *columns: loss.compute_loss_from_embeddings(columns, None), *columns
        )
    assert scratch_bytes < 768 * MIB  # one matrix of the queries and the positives has 8 GiB


@parametrize_losses
def test_bfloat16_pairs_match_original(name):
    assert_matches_original(name, column_count=2, dtype=torch.bfloat16)


@parametrize_losses
def test_inside_matryoshka_loss(name):
    assert_matches_original(name, use_matryoshka=True)


@parametrize_losses
def test_gather_across_devices_without_process_group(name):
    assert_matches_original(name, gather_across_devices=True)


@parametrize_losses
def test_learned_scale_gradient_matches_original(name):
    embeddings = torch.randn(2, 7, EMBEDDING_SIZE)
    actual_scale, expected_scale = (torch.nn.Parameter(torch.tensor(4.0)) for _ in range(2))
    run_step(fused, name, embeddings, scale=actual_scale)
    run_step(originals, name, embeddings.double(), scale=expected_scale)
    assert_close(actual_scale.grad, expected_scale.grad)


@parametrize_losses
def test_one_column_raises_as_in_original(name):
    with pytest.raises(ValueError, match="at least 2"):
        run_step(fused, name, torch.randn(1, 7, EMBEDDING_SIZE))


@parametrize_losses
@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"similarity_fct": euclidean_sim, "scale": 1.0}, "similarity_fct"),
        ({"hardness_mode": "hard_negatives", "hardness_strength": torch.tensor(2.0)}, "hardness_strength"),
        ({"dtype": torch.float64}, "float64"),
    ],
    ids=["similarity", "hardness", "dtype"],
)
def test_unsupported_setting_falls_back_and_warns_once(name, settings, reason):
    with pytest.warns(NotFusedWarning, match=reason) as caught:
        assert_matches_original(name, **settings)
    assert [warning.category for warning in caught].count(NotFusedWarning) == 1


def test_columns_of_different_lengths_fall_back_only_if_rows_are_grouped_by_query():
    columns = [torch.randn(row_count, EMBEDDING_SIZE) for row_count in (4, 4, 7)]

    def compute_losses(**settings):
        losses = (make_loss(library, UNCACHED, None, **settings) for library in (fused, originals))
        return [loss.compute_loss_from_embeddings(columns, None) for loss in losses]

    assert_close(*compute_losses(**SETTINGS["per direction"]))
    with pytest.warns(NotFusedWarning, match="differ in length"):
        assert_close(*compute_losses(**SETTINGS["joint directions"]))


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.bfloat16, torch.float32)])
def test_columns_of_different_dtypes_are_multiplied_in_float32(dtypes):
    columns = [torch.randn(5, EMBEDDING_SIZE).to(dtype) for dtype in dtypes]
    actual = make_loss(fused, UNCACHED, None).compute_loss_from_embeddings(columns, None)
    exact_columns = [column.double() for column in columns]
    assert_close(actual, make_loss(originals, UNCACHED, None).compute_loss_from_embeddings(exact_columns, None))


def compare_losses_on_rank(embeddings):
    """Compare the losses that gather across devices with the originals, on this rank's entry of `embeddings`."""
    embeddings, calls = embeddings[dist.get_rank()], [(UNCACHED, settings) for settings in SETTINGS.values()]
    # The default `group` of `all_gather` is bound at import, and an earlier test may have replaced that group.
    gather = functools.partial(torch.distributed.nn.all_gather, group=dist.group.WORLD)
    calls += [(UNCACHED, settings) for settings in HARD_NEGATIVE_SETTINGS.values()]
    for name, settings in [*calls, (CACHED, {"use_matryoshka": True})]:
        with mock.patch("torch.distributed.nn.all_gather", gather):
            expected_results = run_step(originals, name, embeddings.double(), gather_across_devices=True, **settings)
        for actual, expected in zip(
            run_step(fused, name, embeddings, gather_across_devices=True, **settings), expected_results, strict=True
        ):
            assert_close(actual, expected)
    with pytest.raises(ValueError, match="number of documents"):
        run_step(fused, UNCACHED, embeddings[dist.get_rank() :], gather_across_devices=True, **FOUR_DIRECTIONS)


@USES_RANK_POOL
def test_gather_across_devices_matches_original():
    run_on_ranks(2, compare_losses_on_rank, torch.randn(2, 3, 4, EMBEDDING_SIZE))


@pytest.fixture(scope="module")
def minilm():
    return sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "use_matryoshka", "settings"),
    [
        (UNCACHED, False, {}),
        (CACHED, True, {}),
        (UNCACHED, False, HARD_NEGATIVE_SETTINGS["in-batch negatives"]),
        (CACHED, False, FOUR_DIRECTIONS),
    ],
    ids=["default", "cached Matryoshka", "hardness", "cached with four directions"],
)
def test_trainer_step_on_minilm_matches_original(name, use_matryoshka, settings, minilm, tmp_path):
    datasets = pytest.importorskip("datasets")
    pytest.importorskip("accelerate")
    torch.set_default_device(None)  # for the data loader; the trainer moves each batch itself
    sentences = {
        "anchor": ["A pet sleeps.", "A pet eats.", "It rains.", "It is cold."],
        "positive": ["The cat naps.", "The dog has dinner.", "Bad weather today.", "Winter has come."],
        "negative": ["A pet wakes.", "A pet drinks.", "It is sunny.", "It is warm."],
    }

    def train_model(library):
        """Return the training loss and the change in one weight."""
        model = copy.deepcopy(minilm)
        weight = model.get_parameter(next(key for key, _ in model.named_parameters() if "0.output.dense.weight" in key))
        initial_weight, loss = weight.detach().clone(), make_loss(library, name, model, **settings)
        arguments = sentence_transformers.SentenceTransformerTrainingArguments(
            str(tmp_path),
            max_steps=1,
            optim="sgd",
            learning_rate=100.0,  # so that the update is large against the weights' rounding error
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        loss = originals.MatryoshkaLoss(model, loss, [384, 64]) if use_matryoshka else loss
        dataset = datasets.Dataset.from_dict(sentences)
        result = sentence_transformers.SentenceTransformerTrainer(model, arguments, dataset, loss=loss).train()
        return torch.tensor(result.training_loss), weight.detach() - initial_weight

    for actual, expected in zip(train_model(fused), train_model(originals), strict=True):
        assert expected.any()
        assert_close(actual, expected)
