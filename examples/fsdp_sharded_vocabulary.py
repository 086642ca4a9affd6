"""Trains a small language model whose backbone is sharded by FSDP2, and whose head is sharded by vocabulary.

    torchrun --standalone --nproc-per-node 2 examples/fsdp_sharded_vocabulary.py

Each process runs the backbone on its own batch. The processes then exchange their hidden states, and each scores all
tokens against its own rows of the head. The head is never gathered, and its gradient is never reduced.

Each process takes a GPU if there are enough of them, and otherwise all run on the CPU in Triton's interpreter. The task
is to continue a sequence in which each token determines the next.
"""

import argparse
import os
import resource

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Shard, init_device_mesh, zeros

import fusedloss


class Backbone(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int, layer_count: int) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(vocab_size, hidden_size), nn.RMSNorm(hidden_size)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(hidden_size, 4, 4 * hidden_size, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layer_count)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens)
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], hidden.device, hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.norm(hidden)


def gather_batch(local_batch: Tensor, mesh: DeviceMesh) -> Tensor:
    """Concatenate the batches of all processes. Backward returns each process the gradient of its own rows."""
    return DTensor.from_local(local_batch, mesh, [Shard(0)]).full_tensor()


def describe_peak_memory(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.max_memory_allocated(device) / 2**20:.0f} MiB of GPU memory"
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10:.0f} MiB resident, including PyTorch itself"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a few small steps")
    args = parser.parse_args()

    use_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if use_gpu else torch.device("cpu")
    dist.init_process_group("nccl" if use_gpu else "gloo", device_id=device if use_gpu else None)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    step_count, length, hidden_size, vocab_size = (200, 1024, 512, 128_256) if use_gpu else (30, 16, 32, 251)
    if args.quick:
        step_count, length, hidden_size, vocab_size = 5, 8, 16, 21

    torch.manual_seed(0)
    backbone = Backbone(vocab_size, hidden_size, layer_count=2).to(device)
    for module in (*backbone.layers, backbone):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        # Every process has the mean loss of all tokens, so the backbone's gradients are summed, not averaged.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    head = nn.Parameter(zeros(vocab_size, hidden_size, device_mesh=mesh, placements=[Shard(0)]))
    optimizer = torch.optim.AdamW([*backbone.parameters(), head], lr=0.5 / hidden_size)

    torch.manual_seed(1 + dist.get_rank())
    losses = []
    for _ in range(step_count):
        first_tokens = torch.randint(vocab_size, (4, 1), device=device)
        tokens = (first_tokens + 5 * torch.arange(length, device=device)) % vocab_size
        hidden = backbone(tokens)
        with torch.autocast(device.type, torch.bfloat16):
            loss = fusedloss.linear_cross_entropy(
                gather_batch(hidden, mesh), head, gather_batch(tokens, mesh), shift=True
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    if dist.get_rank() == 0:
        print(f"{vocab_size} words on {mesh.size()} processes: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
        print(f"peak memory of rank 0: {describe_peak_memory(device)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
