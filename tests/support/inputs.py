"""Inputs, layouts and option sets that several test files share."""

import pytest
import torch
from hypothesis import strategies as st

from fusedloss.reference import unit_rows

IGNORE_INDEX = -100
FLOAT_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
DISTANCES = ["euclidean", "squared", "cosine"]
LAYOUTS = ["contiguous", "transposed", "sliced", "cropped", "odd offset"]
LOGIT_OPTIONS = ("weight", "label_smoothing", "logit_scale", "softcap", "z_loss", "normalizer")
HEAD_OPTIONS = (*LOGIT_OPTIONS, "linear_bias", "token_weight", "shift")

# A dtype, a function that transforms standard normal rows, and the factor by which it scales their distances.
BADLY_SCALED_INPUTS = [
    pytest.param(torch.float32, lambda rows: rows[:1] + 1e-4 * rows, 1e-4, id="within 1e-4 of one point"),
    pytest.param(torch.float32, lambda rows: rows + 1000, 1, id="offset by 1000"),
    pytest.param(torch.float16, lambda rows: rows + 1000, 1, id="float16 offset by 1000"),
    pytest.param(torch.bfloat16, lambda rows: 8 * rows + 1000, 8, id="bfloat16 offset by 1000"),
    pytest.param(torch.float16, lambda rows: 300 * unit_rows(rows), 70, id="float16 of norm 300"),
    pytest.param(torch.float32, lambda rows: 1e6 * rows, 1e6, id="beyond float16's range"),
    pytest.param(torch.float32, lambda rows: 1e-9 * rows, 1e-9, id="below float16's range"),
]

parametrize_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
parametrize_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
parametrize_distance = pytest.mark.parametrize("distance", DISTANCES)
# The head computes its gradients in forward for "mean", and in backward for "none".
parametrize_mean_and_none = pytest.mark.parametrize("reduction", ["mean", "none"])
parametrize_tiny_tiles = pytest.mark.parametrize("tiles", ["tiny"], indirect=True)
LAYOUT_STRATEGY = st.sampled_from(LAYOUTS)


def parametrize_loss(*losses):
    """Parametrize the argument `loss` with the functions `losses`."""
    return pytest.mark.parametrize("loss", losses, ids=lambda loss: loss.__name__)


def make_gpu_param(*values):
    """Return a parameter set that runs only on a GPU, because it is too large for the interpreter."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def mark_int64_offsets(test):
    """Mark a GPU `test` whose offsets exceed 2**31. These run serially on one worker, so that they fit in memory."""
    return pytest.mark.gpu(pytest.mark.xdist_group("huge")(test))


def make_leaf(values, dtype=torch.float32):
    """Return `values` as a `dtype` leaf on the default device that requires a gradient."""
    return torch.as_tensor(values).detach().to(dtype).requires_grad_()


def make_targets(shape, class_count):
    """Return random class indices of `shape`, with every fourth one ignored."""
    target = torch.randint(class_count, shape)
    target.view(-1)[3::4] = IGNORE_INDEX
    return target


def make_logits_and_target(*shape, dtype=torch.float32, logit_std=2.0):
    """Return logits of `shape`, unbatched or with the classes on dimension 1, and index targets."""
    class_count, target_shape = (shape[1], shape[:1] + shape[2:]) if len(shape) > 1 else (shape[0], ())
    return make_leaf(logit_std * torch.randn(shape), dtype), make_targets(target_shape, class_count)


def make_probability_targets(logits):
    return make_leaf(torch.randn(logits.shape).softmax(min(1, logits.dim() - 1)), logits.dtype)


def make_head_inputs(token_shape=(37,), hidden_size=19, class_count=75, *, dtype=torch.float32, logit_std=2.0):
    """Return hidden states, a head's weight and targets, whose logits have the standard deviation `logit_std`."""
    hidden_states = torch.randn(*token_shape, hidden_size)
    weight = torch.randn(class_count, hidden_size) * logit_std / hidden_size**0.5
    return make_leaf(hidden_states, dtype), make_leaf(weight, dtype), make_targets(token_shape, class_count)


def make_labeled_batch(row_count=37, dim=19, class_count=5, *, dtype=torch.float32):
    """Return embeddings and shuffled labels, in classes of about equal size."""
    return make_leaf(torch.randn(row_count, dim), dtype), torch.randperm(row_count) % class_count


def make_unbalanced_batch():
    """Return the arguments `embeddings` and `labels`, for overlapping clusters of 12, 4, 3, 1 and 1 rows."""
    labels = torch.tensor([0] * 12 + [1] * 4 + [2] * 3 + [3, 4])[torch.randperm(21)]
    return {"embeddings": make_leaf(torch.randn(21, 19) + 0.6 * torch.randn(5, 19)[labels]), "labels": labels}


def make_bank(row_count=37, dim=19, class_count=5, *, dtype=torch.float32):
    """Return a labeled batch as the arguments `ref_embeddings` and `ref_labels`."""
    embeddings, labels = make_labeled_batch(row_count, dim, class_count, dtype=dtype)
    return {"ref_embeddings": embeddings, "ref_labels": labels}


def make_normal_leaves(names, *shape, dtype=torch.float32):
    return {name: make_leaf(torch.randn(shape), dtype) for name in names}


def get_typical_distance(distance, dim):
    """Return the approximate `distance` between two standard normal rows."""
    return {"euclidean": (2 * dim) ** 0.5, "squared": 2.0 * dim, "cosine": 1.0}[distance]


def make_probabilities(*shape, dtype=torch.float32):
    """Return probabilities that no dtype rounds to 0 or 1."""
    return make_leaf(0.02 + 0.96 * torch.rand(shape), dtype)


def make_weights(*shape):
    return torch.rand(shape) + 0.5


def make_options(names, class_count, target, *, dtype=torch.float32, reduction="mean"):
    """Return keyword arguments that set each option in `names` to a value that changes the result.

    `normalizer` is omitted unless `reduction` is "mean".
    """
    values = {
        "weight": make_weights(class_count),
        "label_smoothing": 0.1,
        "logit_scale": 0.7,
        "softcap": 4.0,
        "z_loss": 0.01,
        "normalizer": torch.tensor(11),
        "linear_bias": make_leaf(torch.randn(class_count), dtype),
        "token_weight": make_weights(*target.shape),
        "shift": True,
    }
    return {name: values[name] for name in names if name != "normalizer" or reduction == "mean"}


def parametrize_option_sets(names):
    """Parametrize `names` with no option, each alone, all, and halves that cover every pair's on/off combinations."""
    halves = [
        tuple(name for index, name in enumerate(names) if index >> bit & 1 == side)
        for bit in range((len(names) - 1).bit_length())
        for side in (0, 1)
    ]
    option_sets = dict.fromkeys([(), *((name,) for name in names), *halves, tuple(names)])
    return pytest.mark.parametrize("names", list(option_sets), ids=lambda subset: "+".join(subset) or "no options")


def make_subset_strategy(names):
    """Return a Hypothesis strategy for the subsets of `names`, as tuples."""
    return st.tuples(*(st.sampled_from([(), (name,)]) for name in names)).map(lambda subsets: sum(subsets, ()))


def apply_layout(tensor, layout):
    """Return a copy of `tensor` with the strides of `layout`.

    The gaps between its elements hold NaN or the largest integer, so that reading one corrupts the result.
    """
    if not torch.is_tensor(tensor) or tensor.dim() == 0 or layout == "contiguous":
        return tensor

    def make_buffer(*shape):
        if tensor.dtype == torch.bool:
            return tensor.new_ones(shape)
        return tensor.new_full(shape, torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max)

    match layout:
        case "transposed":
            view = make_buffer(*reversed(tensor.shape)).permute(*reversed(range(tensor.dim())))
        case "sliced":
            view = make_buffer(*(2 * size for size in tensor.shape))[(slice(1, None, 2),) * tensor.dim()]
        case "cropped":
            view = make_buffer(*(size + 3 for size in tensor.shape))[(slice(1, -2),) * tensor.dim()]
        case "odd offset":
            view = make_buffer(tensor.numel() + 2)[1:-1].view(tensor.shape)
    return view.copy_(tensor.detach()).detach().requires_grad_(tensor.requires_grad)


def parametrize_invalid_arguments(table):
    """Parametrize `name` and `change` from `table`.

    `table` maps "<argument name>: <description>" to a function that returns the invalid arguments.
    """
    cases = [pytest.param(description.split(":")[0], change, id=description) for description, change in table.items()]
    return pytest.mark.parametrize(("name", "change"), cases)


def raises_argument_error(name):
    """Return a context that expects a `ValueError` or `TypeError` whose message contains the argument `name`."""
    return pytest.raises((ValueError, TypeError), match=rf"\b{name}\b")


def make_invalid_logit_options(class_count):
    """Return a table for `parametrize_invalid_arguments`, for any loss with cross-entropy's options."""
    return {
        "weight: too short": lambda: {"weight": torch.ones(class_count - 1)},
        "weight: a matrix": lambda: {"weight": torch.ones(class_count, 2)},
        "reduction: unknown": lambda: {"reduction": "average"},
        "label_smoothing: negative": lambda: {"label_smoothing": -0.1},
        "label_smoothing: above 1": lambda: {"label_smoothing": 1.5},
        "softcap: zero": lambda: {"softcap": 0.0},
        "softcap: negative": lambda: {"softcap": -30.0},
        "normalizer: with a sum": lambda: {"normalizer": 8, "reduction": "sum"},
        "normalizer: with no reduction": lambda: {"normalizer": 8, "reduction": "none"},
        "normalizer: not a scalar": lambda: {"normalizer": torch.ones(2)},
    }


def make_invalid_head_arguments():
    """Return a table for `parametrize_invalid_arguments`, for the default shapes of `make_head_inputs`."""
    return {
        "linear_weight: wrong hidden size": lambda: {"linear_weight": torch.randn(75, 18)},
        "linear_weight: K-dimensional": lambda: {"linear_weight": torch.randn(75, 2, 19)},
        "linear_weight: wrong dtype": lambda: {"linear_weight": torch.randn(75, 19).bfloat16()},
        "linear_bias: too short": lambda: {"linear_bias": torch.randn(74)},
        "target: too short": lambda: {"target": make_targets((36,), 75)},
        "target: probabilities": lambda: {"target": torch.rand(37, 75)},
        "workspace_mib: negative": lambda: {"workspace_mib": -1},
    }
