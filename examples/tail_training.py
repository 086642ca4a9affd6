"""Trains a small language model from scratch with the exact head and with `tail="8bit"`, from the same seeds.

    python examples/tail_training.py --text corpus.txt

The exit status is 1 unless the mean final validation losses differ by less than the range of the exact runs' losses.
Without a GPU the kernels run in Triton's slow interpreter, so the defaults are small.
"""

import argparse
import math
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor
from tqdm import tqdm
from transformers import LlamaConfig, LlamaForCausalLM

import fusedloss
from fusedloss.integrations.transformers import patch_causal_lm

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
TAIL_MODES = "exact", "8bit"
COLORS = {"exact": "tab:gray", "8bit": "tab:blue"}
VALIDATIONS_PER_RUN = 10


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--text", type=Path, help="a UTF-8 file (default: Python's language reference and standard modules)")
    add("--seeds", type=int, default=3)
    add("--steps", type=int, default=500 if HAS_GPU else 400)
    add("--batch-size", type=int, default=32 if HAS_GPU else 4)
    add("--length", type=int, default=512 if HAS_GPU else 64, help="tokens in each sequence")
    add("--vocabulary", type=int, default=32768 if HAS_GPU else 4096)
    add("--width", type=int, default=512 if HAS_GPU else 128, help="the hidden size")
    add("--layers", type=int, default=4 if HAS_GPU else 2)
    add("--learning-rate", type=float, default=1e-3)
    add("--plot", type=Path, default=Path("tail_training.png"))
    add("--quick", action="store_true", help="a few steps")
    if parser.parse_args().quick:
        parser.set_defaults(seeds=2, steps=2, **({} if HAS_GPU else {"length": 16, "vocabulary": 512, "width": 64}))
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error(f"--seeds is {arguments.seeds}, but must be at least 2 to measure the range of the exact runs")
    return arguments


def load_sequences(arguments: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """Return the training and validation sequences, in a byte-pair vocabulary learned from the text."""
    if arguments.text:
        texts = arguments.text.read_text("utf-8").splitlines(keepends=True)
    else:
        modules = [] if arguments.quick else sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        texts = [*topics.values(), *(module.read_text("utf-8") for module in modules)]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, arguments.vocabulary, show_progress=False)
    tokens = torch.tensor([token for encoded in tokenizer.encode_batch(texts) for token in encoded.ids])
    if len(tokens) < 20 * arguments.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, but needs 20 sequences of --length {arguments.length}")
    sequences = tokens.unfold(0, arguments.length, arguments.length)
    sequences = sequences[torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))].to(DEVICE)
    validation_count = min(len(sequences) // 20, 256)
    return sequences[validation_count:], sequences[:validation_count]


def is_quantized(token_count: int, hidden_size: int, vocab_size: int) -> bool:
    """Return whether `tail="8bit"` changes the gradient at these sizes. On a GPU, it is ignored in small calls."""
    hidden, head = (torch.randn(count, hidden_size, device=DEVICE).bfloat16() for count in (token_count, vocab_size))
    inputs = hidden.requires_grad_(), head, torch.randint(vocab_size, (token_count,), device=DEVICE)
    exact_grad, quantized_grad = (
        torch.autograd.grad(fusedloss.linear_cross_entropy(*inputs, tail=tail), hidden)[0] for tail in TAIL_MODES
    )
    return not torch.equal(exact_grad, quantized_grad)


@torch.no_grad()
def compute_validation_loss(model: LlamaForCausalLM, sequences: Tensor) -> float:
    """Return the mean loss over `sequences`, computed in float32 by eager PyTorch."""
    total = sum(F.cross_entropy(model(row[None]).logits[0, :-1], row[1:]) for row in sequences)
    return float(total) / len(sequences)


def train_model(
    arguments: argparse.Namespace, tail: str, seed: int, train_sequences: Tensor, validation_sequences: Tensor
) -> dict[int, float]:
    """Train a model initialized from `seed`, with the head mode `tail`. Return the validation loss by step."""
    torch.manual_seed(seed)
    hidden_size, steps = arguments.width, arguments.steps
    config = LlamaConfig(
        vocab_size=max(arguments.vocabulary, 256),
        hidden_size=hidden_size,
        intermediate_size=3 * hidden_size,
        num_hidden_layers=arguments.layers,
        num_attention_heads=max(1, hidden_size // 64),
        use_cache=False,
    )
    model = patch_causal_lm(LlamaForCausalLM(config).to(DEVICE), tail=tail, return_logits=False)
    optimizer = torch.optim.AdamW(model.parameters(), arguments.learning_rate, betas=(0.9, 0.95), weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(10 * (step + 1), steps - step) / steps)
    batches, losses = torch.randint(len(train_sequences), (steps, arguments.batch_size)), {}
    for step, indices in enumerate(tqdm(batches, desc=f"seed {seed}, {tail}"), 1):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(input_ids=train_sequences[indices], labels=train_sequences[indices]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if (steps - step) % math.ceil(steps / VALIDATIONS_PER_RUN) == 0:
            losses[step] = compute_validation_loss(model, validation_sequences)
    return losses


def save_plot(runs: dict[str, list[dict[int, float]]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    curve_axes, final_axes = figure.subplots(1, 2, width_ratios=(2, 1))
    for (tail, curves), linewidth, marker in zip(runs.items(), (3, 1), "ox", strict=True):
        for seed, losses in enumerate(curves):
            label = None if seed else tail
            curve_axes.plot(list(losses), list(losses.values()), color=COLORS[tail], linewidth=linewidth, label=label)
            final_axes.plot(str(seed), losses[max(losses)], marker, color=COLORS[tail])
    curve_axes.set(xlabel="step", ylabel="validation loss")
    curve_axes.legend()
    final_axes.set(xlabel="seed", ylabel="final validation loss", xmargin=0.3)
    figure.savefig(path, dpi=150)


def main() -> None:
    arguments = parse_arguments()
    if not is_quantized(arguments.batch_size * arguments.length, arguments.width, arguments.vocabulary):
        raise SystemExit(
            f"tail='8bit' is ignored at --batch-size {arguments.batch_size} --length {arguments.length} --width "
            f"{arguments.width} --vocabulary {arguments.vocabulary}: see docs/tail.md for the minimum sizes"
        )
    datasets = load_sequences(arguments)
    runs: dict[str, list[dict[int, float]]] = {tail: [] for tail in TAIL_MODES}
    for seed in range(arguments.seeds):
        for tail, curves in runs.items():
            curves.append(train_model(arguments, tail, seed, *datasets))
            print(f"seed {seed}, {tail}: validation loss {curves[-1][arguments.steps]:.4f}", flush=True)
    save_plot(runs, arguments.plot)

    exact, quantized = (torch.tensor([losses[arguments.steps] for losses in curves]) for curves in runs.values())
    mean_difference, exact_range = abs(quantized.mean() - exact.mean()), exact.max() - exact.min()
    print(f"gap between the means: {mean_difference:.4f}, range of the exact runs: {exact_range:.4f}")
    print(f"wrote {arguments.plot}")
    if not mean_difference < exact_range:
        raise SystemExit("tail='8bit' changed the mean loss by more than the range of the exact runs")


if __name__ == "__main__":
    main()
