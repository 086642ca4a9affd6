"""InfoNCE in several directions with named tensor arguments, and its definition in eager PyTorch."""

import torch
import torch.nn.functional as F

from fusedloss.functional.info_nce_directions import compute_multi_direction_loss

ALL_DIRECTIONS = ("query_to_doc", "doc_to_query", "query_to_query", "doc_to_doc")


def compute_fused_directions(columns, temperature=0.1, *, directions=ALL_DIRECTIONS, is_joint=True, **options):
    """`columns` is (column count, N, D): the queries, the positives, and any hard negatives."""
    options = {"directions": directions, "is_joint": is_joint, "temperature": temperature, "normalize": True} | options
    return compute_multi_direction_loss(*columns, **options)


def compute_eager_directions(
    columns, temperature=0.1, *, directions=ALL_DIRECTIONS, is_joint=True, hardness=0.0, own_hardness=0.0
):
    columns = F.normalize(columns, dim=2)
    queries, positives, documents = columns[0], columns[1], columns[1:].flatten(0, 1)
    is_self = torch.eye(len(queries), dtype=torch.bool)
    is_own, similarities = is_self.repeat(1, len(columns) - 1), queries @ documents.T
    penalties = torch.where(is_own, own_hardness * similarities, hardness * similarities).detach()
    logits = {
        "query_to_doc": similarities / temperature + penalties.diagonal_scatter(penalties.new_zeros(len(queries))),
        "doc_to_query": positives @ queries.T / temperature,
        "query_to_query": (queries @ queries.T / temperature).masked_fill(is_self, -torch.inf),
        "doc_to_doc": (positives @ documents.T / temperature).masked_fill(is_own, -torch.inf),
    }
    matrices, target_logit = [logits[direction] for direction in directions], logits["query_to_doc"].diagonal()
    partitions = [torch.cat(matrices, 1)] if is_joint else matrices
    return torch.stack([matrix.logsumexp(1) - target_logit for matrix in partitions]).mean()
