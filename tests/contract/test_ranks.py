"""`group` on several processes, compared with one process on all the data. Shards are uneven, and one is empty."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Shard, distribute_tensor

import fusedloss
from fusedloss import reference
from tests.support.accuracy import (
    assert_agree,
    assert_close,
    cast_arguments,
    evaluate_in_float64,
    evaluate_loss,
    get_first_output,
)
from tests.support.cases import CASES
from tests.support.inputs import (
    HEAD_OPTIONS,
    LOGIT_OPTIONS,
    make_bank,
    make_head_inputs,
    make_labeled_batch,
    make_leaf,
    make_logits_and_target,
    make_normal_leaves,
    make_options,
    make_probability_targets,
)
from tests.support.ranks import USES_RANK_POOL, CollectiveRecorder, run_on_ranks
from tests.support.shards import assert_equal_to_unsharded, concatenate_gradients, shard_arguments
from tests.support.wrappers import CHECKPOINTS, make_selective_checkpoint, run_wrapped_step

pytestmark = [USES_RANK_POOL, pytest.mark.usefixtures("cpu_device")]

WORLD_SIZE = 3
CLASS_COUNTS, ROW_COUNTS = [44, 0, 31], [4, 0, 7]  # by rank
HEAD_SHARDING = {"linear_weight": (CLASS_COUNTS, 0), "linear_bias": (CLASS_COUNTS, 0)}
BATCH_SHARDING = {"embeddings": (ROW_COUNTS, 0), "labels": (ROW_COUNTS, 0)}


def evaluate_shard(name, arguments, sharding, **options):
    """Evaluate the loss `name` on this rank's shard of `arguments`."""
    arguments = shard_arguments(arguments, sharding)
    return evaluate_loss(getattr(fusedloss, name), group=dist.group.WORLD, **arguments, **options)


def make_head_arguments(token_shape, class_count=75, dtype=torch.float32):
    hidden_states, weight, target = make_head_inputs(token_shape, 19, class_count, dtype=dtype)
    return {"input": hidden_states, "linear_weight": weight, "target": target}


def make_batch_arguments():
    embeddings, labels = make_labeled_batch(sum(ROW_COUNTS), class_count=3)
    return {"embeddings": embeddings, "labels": labels}


class TestShardedClasses:
    def assert_matches_one_process(self, name, arguments, sharding, **options):
        results = run_on_ranks(WORLD_SIZE, evaluate_shard, name, arguments, sharding, grad_output=3.0, **options)
        expected = evaluate_in_float64(getattr(reference, name), arguments, grad_output=3.0)
        assert_equal_to_unsharded(results, expected, sharding, arguments["input"].dtype)

    @pytest.mark.parametrize(
        ("names", "reduction", "is_weight_sharded"),
        [((), "none", False), (LOGIT_OPTIONS, "mean", True), (["weight"], "mean", False)],
        ids=["no options", "all options, sharded weight", "full weight"],
    )
    def test_cross_entropy_on_logits(self, names, reduction, is_weight_sharded):
        logits, target = make_logits_and_target(5, 75, 3)
        arguments = {"input": logits, "target": target, "reduction": reduction} | make_options(names, 75, target)
        sharding = {"input": (CLASS_COUNTS, 1)} | ({"weight": (CLASS_COUNTS, 0)} if is_weight_sharded else {})
        self.assert_matches_one_process("cross_entropy", arguments, sharding)

    def test_probability_targets_are_sharded_with_the_logits(self):
        logits, _ = make_logits_and_target(5, 75)
        arguments = {"input": logits, "target": make_probability_targets(logits), "label_smoothing": 0.1}
        self.assert_matches_one_process(
            "cross_entropy", arguments, {"input": (CLASS_COUNTS, 1), "target": (CLASS_COUNTS, 1)}
        )

    def test_valid_class_as_ignore_index_with_inplace_backward(self):
        arguments = {"input": make_leaf(torch.randn(75, 75)), "target": torch.arange(75), "ignore_index": 2}
        self.assert_matches_one_process("cross_entropy", arguments, {"input": (CLASS_COUNTS, 1)}, inplace_backward=True)

    @pytest.mark.parametrize(
        ("name", "names", "dtype"),
        [
            ("linear_cross_entropy", (), torch.float32),
            ("linear_cross_entropy", HEAD_OPTIONS, torch.bfloat16),
            ("linear_token_stats", ("linear_bias", "shift"), torch.float32),
        ],
        ids=["no options", "all options", "token stats"],
    )
    def test_linear_head(self, name, names, dtype):
        arguments = make_head_arguments((3, 7), dtype=dtype)
        arguments |= make_options(names, 75, arguments["target"], dtype=dtype)
        self.assert_matches_one_process(name, arguments, HEAD_SHARDING)

    def test_loss_stats_with_float64_class_weights(self):
        arguments = make_head_arguments((9,)) | {"weight": torch.rand(75).double(), "return_stats": True}
        arguments["target"] = (arguments["input"] @ arguments["linear_weight"].T).argmax(1)
        self.assert_matches_one_process("linear_cross_entropy", arguments, HEAD_SHARDING)

    def test_large_component_common_to_all_weight_rows_cancels(self):
        arguments = make_head_arguments((37,), dtype=torch.bfloat16)
        arguments["linear_weight"].detach()[:, 0] = 100
        self.assert_matches_one_process("linear_cross_entropy", arguments, HEAD_SHARDING)

    def test_dtensor_head_needs_no_group(self):
        arguments = make_head_arguments((9,), class_count=74) | {"linear_bias": make_leaf(torch.randn(74))}
        expected = evaluate_in_float64(reference.linear_cross_entropy, arguments).get_named_tensors()
        for tensors in run_on_ranks(WORLD_SIZE, evaluate_with_dtensors, arguments):
            for name, expected_tensor in expected.items():
                assert_close(tensors[name], expected_tensor, name=name)

    def test_different_targets_across_ranks_raise(self):
        run_on_ranks(WORLD_SIZE, check_different_targets_raise)

    def test_different_hidden_states_across_ranks_raise(self):
        hidden_states, weight, target = make_head_inputs((WORLD_SIZE, 7))
        run_on_ranks(WORLD_SIZE, check_different_hidden_states_raise, hidden_states.detach(), weight, target[0])

    def test_fsdp_sharded_head_raises_and_the_suggested_call_is_correct(self):
        hidden_states, weight, target = make_head_inputs((WORLD_SIZE, 7))
        arguments = {"input": hidden_states.detach(), "linear_weight": weight, "target": target, "reduction": "sum"}
        expected = evaluate_in_float64(reference.linear_cross_entropy, arguments).gradients["linear_weight"]
        for gradient in run_on_ranks(
            WORLD_SIZE, compute_fsdp_gradient, hidden_states.detach(), weight.detach(), target
        ):
            assert_close(gradient, expected / WORLD_SIZE)


def evaluate_with_dtensors(arguments):
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    placements = {"linear_weight": Shard(0), "linear_bias": Shard(0)}
    arguments |= {name: distribute_tensor(arguments[name], mesh, [value]) for name, value in placements.items()}
    tensors = evaluate_loss(fusedloss.linear_cross_entropy, **arguments).get_named_tensors()
    return {name: tensor.full_tensor() if name in placements else tensor for name, tensor in tensors.items()}


def check_different_targets_raise():
    hidden_states, weight, target = make_head_inputs()
    with pytest.raises(ValueError, match="target must be the same"):
        fusedloss.linear_cross_entropy(hidden_states, weight, target.roll(dist.get_rank()), group=dist.group.WORLD)


def check_different_hidden_states_raise(hidden_states, weight, target):
    # Differences in rounding, or in the rows of ignored tokens, are allowed.
    rounded = hidden_states[0].to([torch.float32, torch.bfloat16, torch.float16][dist.get_rank()]).float()
    rounded[target < 0] = dist.get_rank()
    assert fusedloss.linear_cross_entropy(rounded, weight, target, group=dist.group.WORLD).isfinite()
    with pytest.raises(ValueError, match=r"input must be the same.*FSDP"):
        fusedloss.linear_cross_entropy(hidden_states[dist.get_rank()], weight, target, group=dist.group.WORLD)


def compute_fsdp_gradient(hidden_states, weight, target):
    """Check the error for an FSDP-sharded head, and return the gradient from the call that the error suggests."""
    linear = torch.nn.Linear(19, 75, bias=False)
    linear.weight.data = weight.clone()
    fully_shard(linear, mesh=init_device_mesh("cpu", (WORLD_SIZE,)))
    hidden_states, target = hidden_states[dist.get_rank()], target[dist.get_rank()]
    with pytest.raises(RuntimeError, match=r"FSDP.*full_tensor\(grad_placements=\[Partial\('avg'\)\] \* .*ndim\)"):
        fusedloss.linear_cross_entropy(hidden_states, linear.weight, target)
    full_weight = linear.weight.full_tensor(grad_placements=[Partial("avg")])
    fusedloss.linear_cross_entropy(hidden_states, full_weight, target, reduction="sum").backward()
    return linear.weight.grad.full_tensor()


class TestSharedNegatives:
    def assert_matches_one_process(self, name, arguments, sharding):
        """Compare the loss and gradients after DDP's averaging over the ranks, and the statistics of each rank."""
        results = run_on_ranks(WORLD_SIZE, evaluate_shard, name, arguments, sharding, objective=get_first_output)
        expected = evaluate_in_float64(getattr(reference, name), arguments, objective=get_first_output)
        assert_close(sum(result.loss for result in results) / WORLD_SIZE, expected.loss)
        for key, expected_gradient in expected.gradients.items():
            if key in sharding:
                gradient = concatenate_gradients(results, key)
            else:
                gradient = sum(result.gradients[key] for result in results)
            assert_close(gradient / WORLD_SIZE, expected_gradient, name=key)
        for result in results:
            for statistic, expected_statistic in zip(result.outputs[1:], expected.outputs[1:], strict=True):
                assert_close(statistic, expected_statistic)

    @pytest.mark.parametrize(
        ("name", "options"),
        [
            ("batch_hard_triplet_loss", {"return_stats": True}),
            ("batch_all_triplet_loss", {"return_stats": True}),
            ("semi_hard_triplet_loss", {"distance": "cosine"}),
            ("batch_contrastive_loss", {"margin": 6.0, "reduction": "balanced_nonzero"}),
            ("nt_xent_loss", {"temperature": torch.tensor(0.2, device="cpu", requires_grad=True)}),
        ],
    )
    def test_labeled_batch(self, name, options):
        self.assert_matches_one_process(name, make_batch_arguments() | options, BATCH_SHARDING)

    def test_nan_labels_on_different_ranks_are_distinct(self):
        arguments = make_batch_arguments()
        arguments["labels"] = arguments["labels"] / 2
        arguments["labels"][[0, ROW_COUNTS[0]]] = torch.nan  # both have local index 0
        self.assert_matches_one_process("supcon_loss", arguments, BATCH_SHARDING)

    def test_each_rank_may_pass_a_memory_bank(self):
        sharding = BATCH_SHARDING | dict.fromkeys(["ref_embeddings", "ref_labels"], ([0, 7, 5], 0))
        self.assert_matches_one_process("batch_hard_triplet_loss", make_batch_arguments() | make_bank(12), sharding)

    def test_mined_indices_number_the_rows_in_rank_order(self):
        arguments = make_batch_arguments()
        results = run_on_ranks(WORLD_SIZE, evaluate_shard, "mine_batch_hard", arguments, BATCH_SHARDING)
        for index, expected in enumerate(evaluate_in_float64(reference.mine_batch_hard, arguments).outputs):
            assert_close(torch.cat([result.outputs[index] for result in results]), expected)

    @pytest.mark.parametrize("symmetric", [False, True])
    def test_info_nce_with_a_learned_temperature(self, symmetric):
        arguments = make_normal_leaves(["queries", "keys"], sum(ROW_COUNTS), 19)
        arguments |= {"temperature": make_leaf(0.2), "symmetric": symmetric}
        sharding = {"queries": (ROW_COUNTS, 0), "keys": (ROW_COUNTS, 0)}
        self.assert_matches_one_process("info_nce_loss", arguments, sharding)


def record_backward_collectives(name, arguments, sharding):
    loss = getattr(fusedloss, name)(**shard_arguments(arguments, sharding), group=dist.group.WORLD)
    with CollectiveRecorder() as recorder:
        loss.backward()
    return recorder.calls


@pytest.mark.parametrize("name", ["supcon_loss", "info_nce_loss"])
def test_gathered_rows_gradient_takes_one_unpadded_reduce_scatter(name):
    arguments, sharding = make_batch_arguments(), BATCH_SHARDING
    if name == "info_nce_loss":
        arguments = make_normal_leaves(["queries", "keys"], sum(ROW_COUNTS), 19)
        sharding = dict.fromkeys(arguments, (ROW_COUNTS, 0))
    calls = run_on_ranks(WORLD_SIZE, record_backward_collectives, name, arguments, sharding)
    assert calls == [[("reducescatter", 4 * sum(ROW_COUNTS) * 19)]] * WORLD_SIZE


def test_group_must_be_a_process_group():
    with pytest.raises(TypeError, match="group"):
        fusedloss.batch_hard_triplet_loss(*make_labeled_batch(), group="world")


def compare_checkpointed_steps(label):
    """Compare checkpointed steps with an ordinary one on this rank. All ranks may use the same batch for this."""
    case = CASES[label]
    loss, tensors = functools.partial(case.loss_fn, group=dist.group.WORLD), case.make_tensors(3)
    expected = evaluate_loss(loss, **tensors)
    recompute_collectives = make_selective_checkpoint(lambda operator: operator.namespace != "c10d")
    for checkpoint in CHECKPOINTS["selective checkpoint that saves by default"], recompute_collectives:
        assert_agree(run_wrapped_step(checkpoint, loss, cast_arguments(tensors, torch.float32)), expected)


@pytest.mark.parametrize(
    "label",
    ["cross_entropy", "token_stats", "linear_token_stats", "margin_softmax_loss", "nt_xent_loss", "info_nce_loss"],
)
def test_group_under_selective_checkpointing(label):
    run_on_ranks(2, compare_checkpointed_steps, label)
