"""Fine-tunes a language model on a text file twice, with and without the fused head, and plots both runs.

    python examples/finetune_language_model.py --text notes.txt

Without a GPU the kernels run in Triton's slow interpreter, so the defaults are small and nothing is timed.
"""

import argparse
import copy
import gc
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedModel

from fusedloss.integrations.transformers import patch_causal_lm

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
COLORS = {"unfused": "tab:gray", "fused": "tab:blue"}


class TrainingRun(NamedTuple):
    losses: list[float]
    step_ms: float  # the median, which excludes compilation
    peak_gib: float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--text", type=Path, help="a UTF-8 file (default: the language reference that ships with Python)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a directory")
    add("--steps", type=int, default=60 if HAS_GPU else 8)
    add("--batch-size", type=int, default=4 if HAS_GPU else 1)
    add("--length", type=int, default=1024 if HAS_GPU else 64, help="tokens in each sequence")
    add("--learning-rate", type=float, default=5e-5)
    add("--plot", type=Path, default=Path("finetune_language_model.png"))
    add("--quick", action="store_true", help="a few steps of a tiny random model on bytes, with no download")
    if parser.parse_args().quick:
        parser.set_defaults(steps=12, batch_size=4, length=16, learning_rate=1e-2)
    return parser.parse_args()


def load_model_and_tokens(arguments: argparse.Namespace) -> tuple[PreTrainedModel, torch.Tensor]:
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    if arguments.quick:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, tie_word_embeddings=True, **sizes))
        return model, torch.tensor(list(text.encode()))
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32), torch.tensor(tokens)


def train_model(name: str, model: PreTrainedModel, batches: torch.Tensor, learning_rate: float) -> TrainingRun:
    """Train `model` for one step on each of `batches`. `name` labels the progress bar."""
    if HAS_GPU:
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    model.to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate, fused=True)
    losses, step_seconds = [], []
    for tokens in (progress := tqdm(batches.to(DEVICE), desc=name)):
        start = time.perf_counter()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_GPU):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # synchronizes with the device, so the timing covers the step
        step_seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}")
    peak_gib = torch.cuda.max_memory_allocated() / 2**30 if HAS_GPU else 0.0
    return TrainingRun(losses, 1e3 * statistics.median(step_seconds), peak_gib)


def save_plot(runs: dict[str, TrainingRun], title: str, path: Path) -> None:
    figure = Figure(figsize=(11 if HAS_GPU else 6, 3.6), layout="constrained")
    loss_axes, *bar_axes = figure.subplots(1, 3, width_ratios=(3, 1, 1)) if HAS_GPU else [figure.subplots()]
    for (name, run), linewidth in zip(runs.items(), (4, 1.5), strict=True):
        loss_axes.plot(range(1, len(run.losses) + 1), run.losses, label=name, color=COLORS[name], linewidth=linewidth)
    loss_axes.set(xlabel="step", ylabel="training loss", title=title)
    loss_axes.xaxis.get_major_locator().set_params(integer=True)
    loss_axes.legend()
    for axes, field, label in zip(
        bar_axes, ("step_ms", "peak_gib"), ("step time, ms", "peak memory, GiB"), strict=False
    ):
        heights = [getattr(run, field) for run in runs.values()]
        axes.bar_label(axes.bar(list(runs), heights, color=[COLORS[name] for name in runs]), fmt="%.1f")
        axes.set(title=label)
    figure.savefig(path, dpi=150)


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    model, tokens = load_model_and_tokens(arguments)
    if len(tokens) < arguments.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, but --length is {arguments.length}")
    windows = tokens.unfold(0, arguments.length, 1)
    batches = windows[torch.randint(len(windows), (arguments.steps, arguments.batch_size))]

    # The two runs differ only in `patch_causal_lm`.
    runs = {
        "unfused": train_model("unfused", copy.deepcopy(model), batches, arguments.learning_rate),
        "fused": train_model("fused", patch_causal_lm(model), batches, arguments.learning_rate),
    }

    for name, run in runs.items():
        cost = f", {run.step_ms:.1f} ms a step, peak {run.peak_gib:.2f} GiB" if HAS_GPU else ""
        print(f"{name}: loss {run.losses[0]:.4f} -> {run.losses[-1]:.4f}{cost}")
    loss_pairs = zip(runs["fused"].losses, runs["unfused"].losses, strict=True)
    max_difference = max(abs(fused - unfused) for fused, unfused in loss_pairs)
    print(f"largest gap between the curves: {max_difference:.1e}")
    save_plot(runs, "a tiny random Llama" if arguments.quick else arguments.model, arguments.plot)
    print(f"wrote {arguments.plot}")


if __name__ == "__main__":
    main()
