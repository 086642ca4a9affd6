"""Trains an LM head whose vocabulary is sharded across processes. No process holds the full head, or any logits.

    torchrun --standalone --nproc-per-node 2 examples/sharded_head.py

Each process takes a GPU if there are enough of them, and otherwise all run on the CPU in Triton's interpreter. The task
is to recover each word from a noisy copy of its embedding.
"""

import argparse
import os

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from tqdm import trange

import fusedloss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a few small steps")
    parser.add_argument("--plot", default="sharded_head.png", help="the output path of the loss curve")
    args = parser.parse_args()

    use_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if use_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if use_gpu else "gloo", device_id=device if use_gpu else None)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    step_count, token_count, hidden_size, vocab_size = (200, 8192, 1024, 50_257) if use_gpu else (40, 128, 32, 501)
    if args.quick:
        step_count, token_count, hidden_size, vocab_size = 6, 64, 16, 21

    torch.manual_seed(0)  # every process must draw the same batches
    embeddings = torch.randn(vocab_size, hidden_size, device=device)
    local_vocab_size = len(embeddings.tensor_split(world_size)[rank])
    head = torch.zeros(local_vocab_size, hidden_size, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([head], lr=1 / hidden_size)

    losses = []
    for _ in trange(step_count, disable=rank > 0):
        target = torch.randint(vocab_size, (token_count,), device=device)
        hidden = embeddings[target] + torch.randn(token_count, hidden_size, device=device) / 2
        with torch.autocast(device.type, torch.bfloat16):
            loss = fusedloss.linear_cross_entropy(hidden, head, target, group=dist.group.WORLD)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    if rank == 0:
        print(f"{vocab_size} words on {world_size} processes: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
        plt.plot(losses)
        plt.gca().set(xlabel="step", ylabel="cross-entropy", title=f"{vocab_size:,} words on {world_size} processes")
        plt.savefig(args.plot)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
