"""Measures the errors of `tail="8bit"` on a language model's hidden states and head.

    python examples/tail_errors.py --model openai-community/gpt2

Errors are relative L2 errors against float64 on the same bfloat16 inputs; the loss's is absolute. Rare rows are the
rows of the head's gradient for classes that are not a target in the batch.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import fusedloss
from fusedloss.reference import relative_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEFAULT_TEXT = Path(__file__).parent / "data" / "python-reference.txt"  # data/README.md has its credit


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a directory")
    add("--untrained", action="store_true", help="the same model at its random initialization")
    add("--text", type=Path, default=DEFAULT_TEXT, help="a UTF-8 file (default: Python 3.12's language reference)")
    add("--sequences", type=int, default=32 if DEVICE == "cuda" else 4, help="a GPU does not quantize small batches")
    add("--length", type=int, default=512, help="tokens in each sequence")
    add("--classes", type=int, help="a smaller vocabulary size: the targets, then the lowest token ids")
    return parser.parse_args()


@torch.no_grad()
def compute_head_inputs(arguments: argparse.Namespace) -> tuple[Tensor, Tensor, Tensor]:
    """Return the bfloat16 hidden states of random windows of the text, the bfloat16 head, and the targets."""
    text = arguments.text.read_text("utf-8")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids)
    if len(tokens) <= arguments.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, but must have more than --length {arguments.length}")
    torch.manual_seed(0)
    windows = tokens.unfold(0, arguments.length + 1, 1)
    batch = windows[torch.randint(len(windows), (arguments.sequences,))].to(DEVICE)
    if arguments.untrained:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(arguments.model), dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    hidden = model.to(DEVICE).eval().base_model(batch[:, :-1]).last_hidden_state
    return hidden.flatten(0, 1).bfloat16(), model.get_output_embeddings().weight.bfloat16(), batch[:, 1:].flatten()


def truncate_vocabulary(head: Tensor, target: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Return `class_count` rows of `head` that include every target's, and `target` as indices into those rows."""
    is_target = torch.isin(torch.arange(len(head), device=DEVICE), target)
    if class_count <= (target_count := int(is_target.sum())):
        raise SystemExit(f"--classes is {class_count}, but must exceed the {target_count} distinct targets")
    class_indices = (~is_target).argsort(stable=True)[:class_count].sort().values
    return head[class_indices], torch.searchsorted(class_indices, target)


def compute_eager_loss(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, head).to(torch.promote_types(head.dtype, torch.float32)), target)


def compute_loss_and_gradients(
    loss_function: Callable[..., Tensor], hidden: Tensor, head: Tensor, target: Tensor
) -> list[Tensor]:
    """Return the loss and its gradients with respect to `hidden` and `head`, converted to float64."""
    leaves = hidden.detach().requires_grad_(), head.detach().requires_grad_()
    loss = loss_function(*leaves, target)
    return [result.double() for result in (loss.detach(), *torch.autograd.grad(loss, leaves))]


def main() -> None:
    arguments = parse_arguments()
    hidden, head, target = compute_head_inputs(arguments)
    if arguments.classes is not None:
        head, target = truncate_vocabulary(head, target, arguments.classes)
    expected_loss, expected_grad_hidden, expected_grad_head = compute_loss_and_gradients(
        compute_eager_loss, hidden.double(), head.double(), target
    )
    is_rare = ~torch.isin(torch.arange(len(head), device=DEVICE), target)
    row_norms = expected_grad_head.norm(dim=1)
    loss_functions = {
        "eager": compute_eager_loss,
        "8bit": functools.partial(fusedloss.linear_cross_entropy, tail="8bit"),
    }

    print(f"{'':8}{'loss':>9}{'hidden':>9}{'head':>9}{'median rare row':>17}{'rows flushed to zero':>22}")
    for name, loss_function in loss_functions.items():
        loss, grad_hidden, grad_head = compute_loss_and_gradients(loss_function, hidden, head, target)
        median_row_error = ((grad_head - expected_grad_head).norm(dim=1) / row_norms)[is_rare].nanmedian()
        flushed_row_count = (~grad_head.any(1) & (row_norms > 1e-6 * row_norms.median())).sum()
        print(
            f"{name:8}{abs(loss - expected_loss):9.1e}{relative_error(grad_hidden, expected_grad_hidden):9.2%}"
            f"{relative_error(grad_head, expected_grad_head):9.2%}{median_row_error:17.2%}{flushed_row_count:22}",
            flush=True,
        )


if __name__ == "__main__":
    main()
