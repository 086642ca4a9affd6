"""The code of docs/scaling/fsdp.md matches an unfused loop under FSDP2, and its example runs."""

import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

from tests.support.ranks import USES_RANK_POOL
from tests.support.snippets import ROOT, run_snippets
from tests.support.training_runs import (
    MICROBATCH_COUNT,
    STEP_COUNT,
    WORLD_SIZE,
    TrainingRun,
    assert_fused_run_matches,
    run_fused_and_unfused,
)

VOCAB_SIZE, HIDDEN_SIZE = 101, 16


class LanguageModel(nn.Module):
    def __init__(self, head, is_tied):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE), head
        if is_tied:
            head.weight = self.embedding.weight

    def forward(self, tokens, labels, is_fused):
        hidden = self.embedding(tokens).tanh()
        return self.head.compute_loss(hidden, labels) if is_fused else F.cross_entropy(self.head(hidden), labels)


def train_model(directory, is_tied, is_fused):
    (directory := directory / f"{dist.get_rank()}-{is_fused}").mkdir()
    snippets, run = run_snippets("docs/scaling/fsdp.md", directory), TrainingRun()
    model = LanguageModel(snippets["Head"](HIDDEN_SIZE, VOCAB_SIZE), is_tied)
    fsdp_options = {"mesh": init_device_mesh("cpu", (WORLD_SIZE,)), "reshard_after_forward": True}
    if not is_tied:
        snippets["shard_head"](model.head, **fsdp_options)
    fully_shard(model, **fsdp_options)
    torch.manual_seed(dist.get_rank())
    for _ in range(STEP_COUNT):
        for microbatch in range(MICROBATCH_COUNT):
            model.set_requires_gradient_sync(microbatch == MICROBATCH_COUNT - 1)
            with run.monitor(VOCAB_SIZE, HIDDEN_SIZE):
                loss = model(*torch.randint(VOCAB_SIZE, (2, 10)), is_fused)
                (loss / MICROBATCH_COUNT).backward()
            run.record("loss", loss)
        run.apply_sgd_step(model)
    return run


@USES_RANK_POOL
@pytest.mark.parametrize("is_tied", [False, True])
def test_training_matches_unfused_loop(tmp_path, is_tied):
    for fused, unfused in run_fused_and_unfused(train_model, tmp_path, is_tied):
        assert_fused_run_matches(fused, unfused)


def test_sharded_vocabulary_example_reduces_loss_and_reports_peak_memory(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", ROOT / "examples" / "fsdp_sharded_vocabulary.py", "--quick"]
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, timeout=180).stdout
    first_loss, last_loss = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert last_loss < 0.9 * first_loss
    assert int(re.search(r"peak memory of rank 0: (\d+) MiB", output)[1]) > 0
