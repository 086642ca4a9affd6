"""The scripts in examples/ run at small sizes, print the expected results and write their plots."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.inputs import make_gpu_param

EXAMPLES_DIRECTORY = Path(__file__).resolve().parents[2] / "examples"
HAS_GPU = torch.cuda.is_available()


@pytest.fixture
def example_runner(monkeypatch, tmp_path, capsys):
    """Return a function that runs an example as a script, in an empty directory, and returns its output."""
    for library in ("matplotlib", "tqdm"):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    torch.set_default_device(None)  # undoes conftest.py's default, which users do not have

    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run_example


@pytest.fixture
def quick_runner(example_runner):
    """Return an `example_runner` that passes `--quick` and checks that the plot was written."""

    def run_quick_example(name, *arguments):
        output = example_runner(name, "--quick", *arguments)
        assert_is_png(Path(f"{name}.png"))
        return output

    return run_quick_example


def assert_is_png(path):
    assert path.read_bytes().startswith(b"\x89PNG")


def parse_number(output, prefix_pattern):
    """Return the number that follows the first match of `prefix_pattern` in `output`."""
    return float(re.search(prefix_pattern + r" (\S+)", output)[1].rstrip(","))


def parse_fused_losses(output):
    """Return the first and the last loss of the fused run."""
    return parse_number(output, r"\bfused: loss"), parse_number(output, r"\bfused: loss \S+ ->")


def test_finetune_language_model_matches_unfused_run(quick_runner):
    pytest.importorskip("transformers")
    output = quick_runner("finetune_language_model")
    first_loss, last_loss = parse_fused_losses(output)
    assert last_loss < first_loss
    # A GPU trains under autocast, where the unfused logits are rounded to bfloat16.
    tolerance = torch.finfo(torch.bfloat16).eps if HAS_GPU else 1e-5
    assert parse_number(output, "between the curves:") <= tolerance * first_loss


def test_finetune_language_model_rejects_text_shorter_than_one_sequence(quick_runner):
    pytest.importorskip("transformers")
    Path("short.txt").write_text("abc")
    with pytest.raises(SystemExit, match="3 tokens, but --length is 16"):
        quick_runner("finetune_language_model", "--text", "short.txt")


def test_distil_language_model_matches_unfused_run(quick_runner):
    pytest.importorskip("transformers")
    output = quick_runner("distil_language_model")
    first_loss, last_loss = parse_fused_losses(output)
    assert last_loss < 0.9 * first_loss
    assert parse_number(output, "between the curves:") < (2e-2 if HAS_GPU else 1e-4)


def test_embed_digits_reports_recall_above_chance(quick_runner):
    pytest.importorskip("mlxtend")
    output = quick_runner("embed_digits")
    pixel_recall, embedding_recall = parse_number(output, "raw pixels:"), parse_number(output, "the embedding:")
    assert 0.8 < pixel_recall < 1
    assert embedding_recall > 0.5  # chance is 0.1
    assert ("too few" in output) == (embedding_recall <= pixel_recall)


def test_sharded_head_reduces_loss_under_torchrun(tmp_path):
    pytest.importorskip("matplotlib")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", EXAMPLES_DIRECTORY / "sharded_head.py", "--quick"]
    output = subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, timeout=180).stdout
    assert parse_number(output, "->") < parse_number(output, "loss")
    assert_is_png(tmp_path / "sharded_head.png")


def test_tail_training_changes_loss_less_than_seeds_do(quick_runner, monkeypatch):
    pytest.importorskip("transformers")
    if not HAS_GPU:  # tokenizing and validating on the full default text would take most of the time
        text = (EXAMPLES_DIRECTORY / "data" / "python-reference.txt").read_text("utf-8")
        monkeypatch.setattr("pydoc_data.topics.topics", {"reference": text[:10_000]})
    output = quick_runner("tail_training")
    assert parse_number(output, "between the means:") < parse_number(output, "exact runs:")


@pytest.mark.download
@pytest.mark.parametrize(
    "arguments",
    [
        # The interpreter takes several seconds for each 1024 classes.
        pytest.param(
            "--model openai-community/gpt2 --sequences 1 --length 128 --classes 4096",
            marks=pytest.mark.skipif(HAS_GPU, reason="a GPU does not quantize at this size"),
        ),
        make_gpu_param("--model openai-community/gpt2"),
        make_gpu_param("--model HuggingFaceTB/SmolLM2-135M-Instruct"),
        make_gpu_param("--model openai-community/gpt2 --untrained"),
    ],
)
def test_8bit_errors_are_within_limits_on_real_models(example_runner, arguments):
    pytest.importorskip("transformers")
    try:
        output = example_runner("tail_errors", *arguments.split())
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    columns = "loss", "hidden_percent", "head_percent", "median_row_percent", "flushed_row_count"
    errors = {
        name: {column: float(value.rstrip("%")) for column, value in zip(columns, values, strict=True)}
        for name, *values in map(str.split, output.splitlines()[1:])
    }
    quantized, eager = errors["8bit"], errors["eager"]
    assert quantized["loss"] <= 1e-3, output
    assert quantized["hidden_percent"] <= max(eager["hidden_percent"], 0.8), output
    assert quantized["head_percent"] <= max(eager["head_percent"], 0.8), output
    assert quantized["median_row_percent"] < 6, output
    assert quantized["flushed_row_count"] == 0, output
