"""Tests of `MemoryBank`, and of the wrapping `ref_offset` that it passes to the losses on a labeled batch."""

import contextlib
import copy
import functools
import inspect
import itertools
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks

import fusedloss
from fusedloss import reference
from fusedloss.kernels.runtime import launch_replay
from fusedloss.kernels.runtime.tools import offline
from fusedloss.kernels.runtime.tools.shape_only_mode import ShapeOnlyMode
from fusedloss.memory_bank import MemoryBank
from tests.support.accuracy import assert_close, compile_fullgraph
from tests.support.inputs import make_leaf
from tests.support.paths import force_batch_hard_miner
from tests.support.ranks import USES_RANK_POOL, run_on_ranks
from tests.support.wrappers import CHECKPOINTS

LOSS_NAMES = [
    name
    for name, value in vars(fusedloss).items()
    if name.endswith("_loss") and inspect.isfunction(value) and "ref_offset" in inspect.signature(value).parameters
]
DIM = 5
BATCH_HARD_LOSS, ALL_PAIRS_LOSS = "batch_hard_triplet_loss", "supcon_loss"  # one loss of each family of kernels

parametrize_family = pytest.mark.parametrize("name", [BATCH_HARD_LOSS, ALL_PAIRS_LOSS])


def make_batch(row_count, class_count=3):
    return make_leaf(torch.randn(row_count, DIM)), torch.randint(class_count, (row_count,))


def compute_loss_per_anchor(name, embeddings, labels, rows, row_labels, self_indices):
    """Return the float64 sum of loss `name` without `ref_offset`: anchor `i` sees all rows but `self_indices[i]`."""
    total = 0
    for i, self_index in enumerate(self_indices):
        mask = torch.arange(len(rows)) != self_index
        references = {"ref_embeddings": rows[mask].double(), "ref_labels": row_labels[mask]}
        total += getattr(reference, name)(embeddings[[i]].double(), labels[[i]], reduction="sum", **references)
    return total


def assert_same_loss(actual, expected, inputs):
    assert_close(actual, expected)
    for actual_grad, expected_grad in zip(
        *(torch.autograd.grad(loss, inputs) for loss in (actual, expected)), strict=True
    ):
        assert_close(actual_grad, expected_grad)


@pytest.mark.parametrize("name", LOSS_NAMES)
def test_training_with_wrapping_bank_matches_list_of_recent_rows(name):
    bank, weight, history = MemoryBank(11, DIM), make_leaf(torch.eye(DIM)), []
    # The second batch wraps. The losses of one family share the code that reads `ref_offset`.
    for row_count in (4, 9, 11, 10) if name in (BATCH_HARD_LOSS, ALL_PAIRS_LOSS) else (4, 9):
        inputs, labels = make_batch(row_count)
        embeddings = inputs.detach() @ weight
        history = [*history, *zip(embeddings.detach(), labels, strict=True)][-11:]
        rows, row_labels = map(torch.stack, zip(*history, strict=True))
        self_indices = range(len(rows) - row_count, len(rows))
        expected = compute_loss_per_anchor(name, embeddings, labels, rows, row_labels, self_indices)

        references = bank(embeddings, labels)
        assert_close(getattr(reference, name)(embeddings, labels, reduction="sum", **references), expected)
        loss = getattr(fusedloss, name)(embeddings, labels, reduction="sum", **references)
        (gradient,) = torch.autograd.grad(loss, weight, retain_graph=True)
        assert_close(loss, expected)
        assert_close(gradient, torch.autograd.grad(expected, weight)[0])
        weight.data -= 0.1 * gradient / gradient.norm().clamp_min(1)


@pytest.mark.parametrize("miner", ["direct", "single pass", "sorted", "sorted in parts"])
def test_miner_excludes_self_row_at_wrapped_offset(miner):
    """The excluded rows would be the hardest: far positives for the even anchors, near negatives for the odd ones."""
    (anchors, labels), rows, row_labels = make_batch(9), torch.randn(25, DIM), torch.arange(25) % 3
    self_indices, is_even = (20 + torch.arange(9)) % 25, torch.arange(9) % 2 == 0
    rows[self_indices], row_labels[self_indices] = anchors.detach() + 50 * is_even[:, None], labels.where(is_even, 7)
    references = {"ref_embeddings": rows, "ref_labels": row_labels, "ref_offset": 20}
    with force_batch_hard_miner(miner):
        mined = torch.stack(fusedloss.mine_batch_hard(anchors, labels, **references))
    assert (mined != self_indices).all()
    assert torch.equal(mined, torch.stack(reference.mine_batch_hard(anchors, labels, **references)))


@parametrize_family
def test_ref_offset_beyond_row_count_wraps_in_both_gradients(name):
    (embeddings, labels), (rows, row_labels) = make_batch(4), make_batch(9)
    references = {"ref_embeddings": rows, "ref_labels": row_labels, "ref_offset": 9 * 2**40 + 7}
    loss = getattr(fusedloss, name)(embeddings, labels, reduction="sum", **references)
    expected = compute_loss_per_anchor(name, embeddings, labels, rows, row_labels, [7, 8, 0, 1])
    assert_same_loss(loss, expected, (embeddings, rows))


def test_compiled_loss_accepts_changing_offset_without_recompiling():
    """Eleven offsets would exceed Dynamo's limit of eight recompilations, which is an error with `fullgraph`."""
    bank, loss = MemoryBank(11, DIM), fusedloss.batch_hard_triplet_loss
    compiled = compile_fullgraph(loss)
    bank(*make_batch(11))
    for _ in range(11):
        embeddings, labels = make_batch(3)
        references = bank(embeddings.detach(), labels)
        assert torch.equal(*(function(embeddings.detach(), labels, **references) for function in (compiled, loss)))


@parametrize_family
def test_changing_offset_reuses_one_launch_recording(monkeypatch, name):
    cache_entries, entry_class = [], launch_replay._CacheEntry
    monkeypatch.setattr(launch_replay, "_CacheEntry", lambda: cache_entries.append(entry_class()) or cache_entries[-1])
    bank = MemoryBank(13, DIM)
    bank(*make_batch(13))
    for _ in range(4):
        embeddings, labels = make_batch(6)
        getattr(fusedloss, name)(embeddings, labels, **bank(embeddings, labels)).backward()
    assert len(cache_entries) == 2 and all(entry.replay for entry in cache_entries)  # one each for forward and backward


@parametrize_family
def test_filling_and_wrapping_compile_a_bounded_set_of_kernel_variants(name):
    def record_variants(step_count):
        with offline.record_launches("sm_90", lambda variant, grid: variant) as variants:
            for _ in range(step_count):
                getattr(fusedloss, name)(embeddings, labels, **bank(embeddings, labels)).backward()
        return set(variants)

    with torch.device("cpu"), ShapeOnlyMode():
        bank, embeddings, labels = MemoryBank(2001, DIM), *make_batch(50)
        assert record_variants(32) >= record_variants(20)


def test_eval_stores_nothing():
    bank = MemoryBank(8, DIM).eval()
    assert bank(*make_batch(20))["ref_embeddings"].shape == (0, DIM)
    stored, _ = embeddings, labels = make_batch(3)
    bank.train()(embeddings, labels)
    references = bank.eval()(*make_batch(2))
    assert references["ref_offset"] is None and torch.equal(references["ref_embeddings"], stored)
    assert not references["ref_embeddings"].requires_grad


def test_empty_batch_and_empty_bank_give_zero():
    embeddings, labels = make_batch(0)
    for module in fusedloss, reference:
        assert module.supcon_loss(embeddings, labels, **MemoryBank(4, DIM)(embeddings, labels)) == 0


def test_rows_take_bank_dtype_and_labels_are_stored_exactly():
    bank = MemoryBank(8, DIM)
    assert bank(torch.randn(1, DIM).half(), torch.tensor([[2**60 + 1]]))["ref_labels"].item() == 2**60 + 1
    bank(torch.randn(2, DIM), torch.tensor([0.1, 4097], dtype=torch.float64))
    embeddings, labels = torch.randn(3, DIM), torch.tensor([0.1, 4097, math.nan], dtype=torch.float64)
    references = bank.bfloat16()(embeddings, labels)
    assert references["ref_embeddings"].dtype == torch.bfloat16
    for module in fusedloss, reference:
        assert module.mine_batch_hard(embeddings, labels, **references)[0].tolist() == [1, 2, -1]


@pytest.mark.parametrize("labels", [torch.arange(4097, 4101), torch.arange(4, dtype=torch.float64) / 1e9 + 1])
def test_type_converts_the_embeddings_and_keeps_the_labels(labels):
    bank = MemoryBank(4, DIM)
    bank(torch.randn(4, DIM), labels.to(bank.labels.device))
    bank.type(torch.float16)
    assert bank.embeddings.dtype == torch.float16
    assert bank.labels.dtype == labels.dtype and bank.labels.tolist() == labels.tolist()


@pytest.mark.parametrize(
    "prepare",
    [
        lambda bank: bank.to(bank.embeddings.device),
        lambda bank: bank.half().float(),
        lambda bank: MemoryBank(8, DIM),
        copy.deepcopy,
        lambda bank: (bank.load_state_dict(copy.deepcopy(bank.state_dict()), assign=True), bank)[1],
        lambda bank: (bank(torch.randn(2, DIM), torch.rand(2)), bank)[1],
    ],
    ids=["to", "cast", "construct", "copy", "load", "store floating labels"],
)
def test_training_works_after_inference_mode(prepare):
    bank = MemoryBank(8, DIM)
    with torch.inference_mode():
        bank = prepare(bank)
    embeddings, labels = make_batch(5, class_count=2)
    references = bank(embeddings, labels)
    expected = reference.supcon_loss(embeddings.double(), labels, **references)
    assert_same_loss(fusedloss.supcon_loss(embeddings, labels, **references), expected, (embeddings,))


@pytest.mark.parametrize(
    ("name", "stored_count", "invalid_rows"),
    [
        pytest.param(BATCH_HARD_LOSS, 0, slice(0, 1), id="empty, one row"),
        pytest.param(BATCH_HARD_LOSS, 0, slice(None), id="empty, all rows, batch-hard"),
        pytest.param(ALL_PAIRS_LOSS, 0, slice(None), id="empty, all rows, all-pairs"),
        pytest.param(ALL_PAIRS_LOSS, 4, slice(0, 1), id="filling, one row"),
        pytest.param(BATCH_HARD_LOSS, 4, slice(None), id="filling, all rows"),
        pytest.param(BATCH_HARD_LOSS, 11, slice(0, 1), id="full, one row"),
        pytest.param(ALL_PAIRS_LOSS, 11, slice(None), id="full, all rows"),
    ],
)
def test_overflow_gives_nan_only_in_the_same_step(name, stored_count, invalid_rows):
    bank, loss, labels = MemoryBank(11, DIM), getattr(fusedloss, name), torch.arange(4) % 2
    bank(torch.randn(stored_count, DIM), torch.arange(stored_count) % 2)
    embeddings = torch.randn(4, DIM)
    embeddings[invalid_rows, 0] = math.inf
    overflowed_loss = loss(embeddings, labels, **bank(embeddings, labels))
    assert overflowed_loss.isnan()

    embeddings = make_leaf(torch.randn(4, DIM))
    references = bank(embeddings, labels)
    assert references["ref_embeddings"].isfinite().all()
    expected = getattr(reference, name)(embeddings.double(), labels, **references)
    assert_same_loss(loss(embeddings, labels, **references), expected, (embeddings,))


def test_slot_of_non_finite_row_holds_older_row_and_label():
    bank = MemoryBank(5, 1).half()
    bank(torch.tensor([[math.nan], [1.0], [2.0]]), torch.tensor([10, 11, 12]))
    bank(torch.tensor([[math.inf]]), torch.tensor([13]))
    bank(torch.tensor([[4.0], [5.0], [1e5]]), torch.tensor([14, 15, 16]))  # the last overflows the bank's dtype
    assert bank.embeddings.flatten().tolist() == [5, 1, 2, 1, 4]
    assert bank.labels.tolist() == [15, 11, 12, 11, 14]


parametrize_checkpoint = pytest.mark.parametrize("checkpoint", CHECKPOINTS.values(), ids=CHECKPOINTS)
# Each kind of checkpoint, with the two losses alternating.
parametrize_checkpoint_and_loss = pytest.mark.parametrize(
    ("checkpoint", "name"),
    list(zip(CHECKPOINTS.values(), itertools.cycle([BATCH_HARD_LOSS, ALL_PAIRS_LOSS]))),
    ids=CHECKPOINTS,
)
parametrize_implementation = pytest.mark.parametrize(
    "select_implementation", [contextlib.nullcontext, fusedloss.eager], ids=["kernels", "reference"]
)


def make_full_bank():
    bank = MemoryBank(11, DIM)
    bank(*make_batch(11))
    return bank


@parametrize_checkpoint_and_loss
def test_checkpointed_bank_stores_each_batch_once(checkpoint, name):
    bank = MemoryBank(7, DIM)
    expected_bank = copy.deepcopy(bank)
    for _ in range(3):
        embeddings, labels = make_batch(4, class_count=2)
        expected = getattr(reference, name)(embeddings.double(), labels, **expected_bank(embeddings, labels))
        loss = checkpoint(lambda x, y: getattr(fusedloss, name)(x, y, **bank(x, y)), embeddings, labels)
        loss.backward()
        assert_close(loss, expected)
        assert_close(embeddings.grad, *torch.autograd.grad(expected, embeddings))
        torch.testing.assert_close(bank.state_dict(), expected_bank.state_dict(), rtol=0, atol=0)


@parametrize_checkpoint
@parametrize_implementation
@pytest.mark.parametrize("second_call", ["in another checkpoint", "in the same checkpoint", "outside"])
def test_calling_checkpointed_bank_again_before_backward_raises(checkpoint, select_implementation, second_call):
    bank = make_full_bank()

    def compute_loss(embeddings, labels):
        loss = fusedloss.batch_hard_triplet_loss(embeddings, labels, **bank(embeddings, labels))
        if second_call == "in the same checkpoint":
            bank(-embeddings, labels)
        return loss

    with select_implementation():
        loss = checkpoint(compute_loss, *make_batch(4))
        if second_call == "in another checkpoint":
            checkpoint(compute_loss, *make_batch(4))
        elif second_call == "outside":
            bank(*make_batch(4))
        with pytest.raises(RuntimeError, match="call backward first and then update the bank"):
            loss.backward()


@parametrize_checkpoint_and_loss
@parametrize_implementation
def test_updating_the_bank_before_a_checkpointed_backward_raises(checkpoint, select_implementation, name):
    bank, losses = make_full_bank(), []
    with select_implementation():
        for _ in range(2):
            embeddings, labels = make_batch(4)
            loss = functools.partial(getattr(fusedloss, name), labels=labels, **bank(embeddings, labels))
            losses.append(checkpoint(loss, embeddings))
        with pytest.raises(RuntimeError, match=r"^ref_embeddings changed .* backward first"):
            losses[0].backward()
        losses[1].backward()


@parametrize_implementation
@parametrize_family
@pytest.mark.parametrize("hooks", ["save_on_cpu", "detach", "clone"])
def test_updating_the_bank_before_backward_under_hooks_is_correct_or_raises(select_implementation, name, hooks):
    bank, (embeddings, labels) = make_full_bank(), make_batch(4)
    references = bank(embeddings, labels)
    expected = getattr(reference, name)(embeddings.double(), labels, **copy.deepcopy(references))
    with (
        select_implementation(),
        save_on_cpu() if hooks == "save_on_cpu" else saved_tensors_hooks(getattr(torch, hooks), lambda x: x),
    ):
        loss = getattr(fusedloss, name)(embeddings, labels, **references)
    bank(*make_batch(11))
    hooks_make_copies = hooks == "clone" or (hooks == "save_on_cpu" and embeddings.is_cuda)
    if hooks_make_copies or name == BATCH_HARD_LOSS or select_implementation is fusedloss.eager:
        assert_same_loss(loss, expected, (embeddings,))
    else:
        with pytest.raises(RuntimeError, match="call backward first"):
            loss.backward()


def test_pickle_round_trip_omits_process_local_state():
    bank = make_full_bank()
    state = bank.__getstate__()
    assert state.keys() - vars(torch.nn.Module()).keys() == {"size", "dim", "embeddings", "labels", "cursor", "filled"}
    next_batch = make_batch(2)
    torch.testing.assert_close(pickle.loads(pickle.dumps(bank))(*next_batch), bank(*next_batch), rtol=0, atol=0)


@pytest.mark.gpu
def test_storing_during_cuda_graph_capture_raises():
    bank, (embeddings, labels) = MemoryBank(8, DIM), make_batch(4)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        captured = embeddings.detach() + 1
        with pytest.raises(RuntimeError, match="CUDA graph"):
            bank(captured, labels)
    assert bank.filled == 0


def test_no_value_is_read_on_the_host():
    bank = MemoryBank(8, DIM).to("meta")
    for _ in range(2):
        embeddings, labels = (tensor.to("meta") for tensor in make_batch(5))
        assert fusedloss.supcon_loss(embeddings, labels, **bank(embeddings, labels)).is_meta


@pytest.mark.parametrize("row_counts", [(3,), (5, 5)])
@pytest.mark.parametrize("assign", [False, True])
def test_loaded_state_dict_resumes_at_the_same_cursor(row_counts, assign):
    saved, loaded = (torch.nn.Sequential(MemoryBank(8, DIM)) for _ in range(2))
    for row_count in row_counts:
        saved[0](torch.randn(row_count, DIM), torch.rand(row_count))
    loaded.load_state_dict(copy.deepcopy(saved.state_dict()), assign=assign)
    next_batch = make_batch(2)
    torch.testing.assert_close(loaded[0](*next_batch), saved[0](*next_batch), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda bank: bank(*make_batch(9)), "9 rows, but the bank has size=8"),
        (lambda bank: bank(torch.zeros(2, 1), torch.zeros(2)), "as many dimensions as the bank"),
        (lambda bank: bank(torch.zeros(2, DIM), torch.zeros(1)), "one label for each row"),
        (lambda bank: bank.to("meta")(*make_batch(2)), "the bank is on meta"),
        (lambda bank: MemoryBank(0, DIM), "size"),
        (lambda bank: bank.load_state_dict(MemoryBank(9, DIM).state_dict()), "size mismatch for embeddings"),
        (lambda bank: bank.load_state_dict({}), "Missing key.*cursor"),
    ],
)
def test_invalid_call_raises_and_stores_nothing(call, message):
    bank = MemoryBank(8, DIM)
    with pytest.raises((ValueError, RuntimeError), match=message):
        call(bank)
    assert bank.filled == 0


class ModelWithBank(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(DIM, DIM), torch.nn.BatchNorm1d(DIM))  # gives DDP buffers
        self.bank = MemoryBank(size, DIM)

    def forward(self, inputs, labels):
        embeddings = self.layers(inputs)
        return embeddings, self.bank(embeddings, labels)


def train_with_ddp():
    """Train on one rank, with a bank size that differs between ranks, and return the final cursor."""
    rank, sizes = dist.get_rank(), [7, 9]
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(ModelWithBank(sizes[rank]))
    expected_rows = torch.zeros(sizes[rank], DIM)
    for step in range(3):
        inputs, labels = make_batch(4)
        embeddings, references = model(inputs, labels)
        self_indices = (4 * step + torch.arange(4)) % sizes[rank]
        expected_rows[self_indices] = embeddings.detach()
        assert torch.equal(references["ref_embeddings"], expected_rows[: 4 * step + 4])

        banks = [None, None]
        dist.all_gather_object(banks, (references["ref_embeddings"], references["ref_labels"]))
        rows, row_labels = map(torch.cat, zip(*banks, strict=True))
        self_indices += rank * len(banks[0][0])
        total = 0
        for name in BATCH_HARD_LOSS, ALL_PAIRS_LOSS:
            loss = getattr(fusedloss, name)(embeddings, labels, reduction="sum", group=dist.group.WORLD, **references)
            assert_close(loss, compute_loss_per_anchor(name, embeddings, labels, rows, row_labels, self_indices))
            total += loss
        total.backward()
    return model.module.bank.cursor


@USES_RANK_POOL
def test_ddp_ranks_have_separate_banks_and_offsets_wrap_per_rank():
    assert run_on_ranks(2, train_with_ddp) == [5, 3]
