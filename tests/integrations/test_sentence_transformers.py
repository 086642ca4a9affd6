"""The four batch triplet losses give the values and gradients of sentence-transformers'."""

import functools
import inspect

import pytest
import torch

from fusedloss.integrations import NotFusedWarning
from tests.support.accuracy import assert_close

sentence_transformers = pytest.importorskip("sentence_transformers")

import tokenizers  # noqa: E402
from sentence_transformers.sentence_transformer import losses as originals  # noqa: E402
from sentence_transformers.sentence_transformer.modules import StaticEmbedding  # noqa: E402

from fusedloss.integrations import sentence_transformers as fused  # noqa: E402

LOSSES = ["BatchHardTripletLoss", "BatchHardSoftMarginTripletLoss", "BatchSemiHardTripletLoss", "BatchAllTripletLoss"]
DISTANCES = originals.BatchHardTripletLossDistanceFunction
LABELS = [0, 1, 0, 2, 1, 0, 3, 1, 2]  # class 3 has a lone anchor

parametrize_losses = pytest.mark.parametrize("name", LOSSES)


def compute_loss_and_gradient(loss, embeddings, labels):
    embeddings = embeddings.clone().requires_grad_()
    value = loss([{"sentence_embedding": embeddings}], labels)
    return value.detach(), torch.autograd.grad(value, embeddings)[0]


def assert_matches_original(name, labels=LABELS, dtype=torch.float32, **settings):
    """Compare the fused loss `name` in `dtype` with the original in float64, and return the fused module."""
    labels, model = torch.tensor(labels), torch.nn.Identity()
    embeddings, loss = torch.randn(len(labels), 5).to(dtype), getattr(fused, name)(model, **settings)
    expected_results = compute_loss_and_gradient(
        getattr(originals, name)(model, **settings), embeddings.double(), labels
    )
    for actual, expected in zip(compute_loss_and_gradient(loss, embeddings, labels), expected_results, strict=True):
        assert_close(actual, expected, dtype)
    return loss


@parametrize_losses
def test_constructor_and_model_card_entry_match_original(name):
    fused_class, original_class = getattr(fused, name), getattr(originals, name)
    assert inspect.signature(fused_class) == inspect.signature(original_class)
    assert fused_class(None).get_config_dict() == original_class(None).get_config_dict()


@pytest.mark.parametrize(
    "metric",
    [
        DISTANCES.eucledian_distance,
        DISTANCES.cosine_distance,
        functools.partial(DISTANCES.euclidean_distance, squared=True),
    ],
    ids=["euclidean", "cosine", "squared"],
)
@parametrize_losses
def test_distance_and_margin_match_original(name, metric):
    assert_matches_original(name, distance_metric=metric, **{} if "Soft" in name else {"margin": 0.25})


@pytest.mark.parametrize(
    "labels",
    [[0.5, 0.25, 0.5, -0.0, 0.0, 0.25], [True, False, True, False], [0, 1, 2, 3], [4, 4, 4], [4]],
    ids=["floats", "booleans", "no positives", "no negatives", "one row"],
)
@parametrize_losses
def test_label_dtypes_and_degenerate_batches_match_original(name, labels):
    assert_matches_original(name, labels)


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        *((name, DISTANCES.euclidean_distance) for name in LOSSES),
        ("BatchSemiHardTripletLoss", DISTANCES.cosine_distance),
    ],
)
def test_one_class_does_not_call_the_original(name, metric, monkeypatch):
    margin = -0.9 if "SemiHard" in name else 0.25  # semi-hard's loss is not 0, and this margin clips some terms
    settings = {"distance_metric": metric} | ({} if "Soft" in name else {"margin": margin})
    loss = assert_matches_original(name, [4] * 5, **settings)
    monkeypatch.delattr(getattr(originals, name), "compute_loss_from_embeddings")
    value, _ = compute_loss_and_gradient(loss, torch.randn(5, 5), torch.full((5,), 4))
    assert (value > 0) == ("SemiHard" in name)


@parametrize_losses
def test_wrong_label_count_raises(name):
    with pytest.raises(ValueError, match="labels"):
        compute_loss_and_gradient(getattr(fused, name)(torch.nn.Identity()), torch.randn(4, 5), torch.zeros(3))


@parametrize_losses
def test_bfloat16_embeddings_match_original(name):
    assert_matches_original(name, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"distance_metric": lambda x: torch.cdist(x, x, p=1)}, "distance_metric"), ({"dtype": torch.float64}, "float64")],
    ids=["distance", "dtype"],
)
@parametrize_losses
def test_unsupported_setting_falls_back_and_warns_once(name, settings, reason):
    with pytest.warns(NotFusedWarning, match=reason) as caught:
        loss = assert_matches_original(name, **settings)
        compute_loss_and_gradient(loss, torch.randn(3, 5, dtype=settings.get("dtype")), torch.tensor([0, 0, 1]))
    assert [warning.category for warning in caught].count(NotFusedWarning) == 1


def test_trainer_updates_match_original(tmp_path):
    """Train with one of the four losses, which share their `compute_loss_from_embeddings`."""
    datasets = pytest.importorskip("datasets")
    pytest.importorskip("accelerate")
    torch.set_default_device(None)  # for the data loader; the trainer moves each batch itself
    words = "abcdefghi"
    sentences = datasets.Dataset.from_dict({"text": [f"{word} a" for word in words], "label": list(map(float, LABELS))})

    def train_model(library):
        """Return the training loss and the change in the weight."""
        torch.manual_seed(0)
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "a"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        model = sentence_transformers.SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=8)])
        initial_weight = next(model.parameters()).detach().clone()
        arguments = sentence_transformers.SentenceTransformerTrainingArguments(
            str(tmp_path),
            num_train_epochs=2,
            per_device_train_batch_size=len(words),
            optim="sgd",
            learning_rate=1.0,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        loss = library.BatchSemiHardTripletLoss(model)
        result = sentence_transformers.SentenceTransformerTrainer(model, arguments, sentences, loss=loss).train()
        return torch.tensor(result.training_loss), next(model.parameters()).detach() - initial_weight

    for actual, expected in zip(train_model(fused), train_model(originals), strict=True):
        assert expected.any()
        assert_close(actual, expected)
