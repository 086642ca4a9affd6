"""Distills GPT-2 into DistilGPT-2 on a text file twice, with and without the fused heads, and plots both runs.

    python examples/distil_language_model.py --text notes.txt

Without a GPU the kernels run in Triton's slow interpreter, so the defaults are small and nothing is timed.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import fusedloss

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--text", type=Path, help="a UTF-8 file (default: the language reference that ships with Python)")
    add("--teacher", default="openai-community/gpt2", help="a GPT-2's hub name or directory")
    add("--student", default="distilbert/distilgpt2", help="a GPT-2 with the teacher's vocabulary")
    add("--steps", type=int, default=60 if HAS_GPU else 4)
    add("--batch-size", type=int, default=8 if HAS_GPU else 1)
    add("--length", type=int, default=1024 if HAS_GPU else 32, help="tokens in each sequence")
    add("--temperature", type=float, default=2.0)
    add("--learning-rate", type=float, default=5e-5)
    add("--plot", type=Path, default=Path("distil_language_model.png"))
    add("--quick", action="store_true", help="a few steps of tiny random models on bytes, with no download")
    if parser.parse_args().quick:
        parser.set_defaults(steps=8, batch_size=2, length=16, learning_rate=1e-2)
    return parser.parse_args()


def load_models_and_tokens(arguments: argparse.Namespace) -> tuple[GPT2LMHeadModel, GPT2LMHeadModel, Tensor]:
    """Return the student, the teacher and the tokens of the text."""
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    if arguments.quick:
        config = {"vocab_size": 256, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        student = GPT2LMHeadModel(GPT2Config(n_embd=32, **config))
        teacher = GPT2LMHeadModel(GPT2Config(n_embd=48, initializer_range=0.3, **config))
        return student, teacher, torch.tensor(list(text.encode()))
    student, teacher = map(GPT2LMHeadModel.from_pretrained, (arguments.student, arguments.teacher))
    tokens = AutoTokenizer.from_pretrained(arguments.teacher)(text, verbose=False).input_ids
    return student, teacher, torch.tensor(tokens)


def compute_unfused_loss(
    hidden: Tensor, head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor, temperature: float
) -> Tensor:
    """Compute the forward KL of `fusedloss.linear_distillation_loss`, but from materialized logits."""
    student_log_probs = (F.linear(hidden, head).float() / temperature).log_softmax(-1).flatten(0, 1)
    teacher_log_probs = (F.linear(teacher_hidden, teacher_head).float() / temperature).log_softmax(-1).flatten(0, 1)
    return F.kl_div(student_log_probs, teacher_log_probs, reduction="batchmean", log_target=True)


def train_student(
    name: str,
    loss_function: Callable[..., Tensor],
    student: GPT2LMHeadModel,
    teacher: GPT2LMHeadModel,
    batches: Tensor,
    arguments: argparse.Namespace,
) -> list[float]:
    """Train a copy of `student` on `batches`, print a summary under `name`, and return each step's loss."""
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    student = copy.deepcopy(student).to(DEVICE).train()
    optimizer = torch.optim.AdamW(student.parameters(), lr=arguments.learning_rate, fused=True)
    losses, step_seconds = [], []
    for tokens in tqdm(batches.to(DEVICE), desc=name):
        start = time.perf_counter()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_GPU):
            hidden, teacher_hidden = (
                model.transformer(tokens, use_cache=False).last_hidden_state for model in (student, teacher)
            )
            operands = hidden, student.lm_head.weight, teacher_hidden, teacher.lm_head.weight
            loss = loss_function(*operands, temperature=arguments.temperature)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # synchronizes with the device, so the timing covers the step
        step_seconds.append(time.perf_counter() - start)
    print(f"{name}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    if HAS_GPU:
        step_ms, peak_gib = 1e3 * statistics.median(step_seconds), torch.cuda.max_memory_allocated() / 2**30
        print(f"  {step_ms:.1f} ms a step, peak {peak_gib:.2f} GiB")
    return losses


def save_plot(curves: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, losses), color, linewidth in zip(curves.items(), ("tab:gray", "tab:blue"), (4, 1.5), strict=True):
        axes.plot(range(1, len(losses) + 1), losses, label=name, color=color, linewidth=linewidth)
    axes.set(xlabel="step", ylabel="KL(teacher, student), nats per token")
    axes.legend()
    figure.savefig(path, dpi=150)


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(0)
    student, teacher, tokens = load_models_and_tokens(arguments)
    teacher.to(DEVICE).eval().requires_grad_(False)
    if len(tokens) < arguments.length:
        raise SystemExit(f"--length is {arguments.length}, but the text has only {len(tokens)} tokens")
    windows = tokens.unfold(0, arguments.length, 1)
    batches = windows[torch.randint(len(windows), (arguments.steps, arguments.batch_size))]

    # The two runs differ only in the loss function.
    loss_functions = {"unfused": compute_unfused_loss, "fused": fusedloss.linear_distillation_loss}
    curves = {
        name: train_student(name, loss_function, student, teacher, batches, arguments)
        for name, loss_function in loss_functions.items()
    }

    max_difference = max(abs(fused - unfused) for unfused, fused in zip(*curves.values(), strict=True))
    print(f"largest gap between the curves: {max_difference:.1e}")
    save_plot(curves, arguments.plot)
    print(f"wrote {arguments.plot}")


if __name__ == "__main__":
    main()
