"""A class index out of range raises `IndexError`, in the kernels and in the reference implementations."""

import pytest
import torch

import fusedloss
from fusedloss import reference
from tests.support.cases import CASES, CLASS_COUNT, has_any_argument, has_class_targets, parametrize_cases

pytestmark = pytest.mark.usefixtures("cpu_device")  # a failed device-side assertion would destroy the CUDA context

parametrize_namespace = pytest.mark.parametrize("namespace", [fusedloss, reference], ids=["kernel", "reference"])


@parametrize_namespace
@parametrize_cases(lambda case: has_class_targets(case) or has_any_argument(case, "centers"))
def test_class_index_out_of_range_raises(case, namespace):
    tensors = case.make_tensors(2)
    name = "target" if "target" in tensors else "labels"
    class_count = tensors["input"].shape[1] if case.name == "cross_entropy" else CLASS_COUNT
    message = "(?i)target" if namespace is fusedloss and name == "target" else None
    for index in (-1, class_count, 2**32 + 1):  # the low 32 bits of the last are a valid index
        tensors[name].view(-1)[-1] = index
        with pytest.raises(IndexError, match=message):
            getattr(namespace, case.name)(**tensors, **case.options)


@parametrize_namespace
def test_score_id_out_of_range_raises(namespace):
    tensors = CASES["linear_token_stats"].make_tensors(2)
    with pytest.raises(IndexError):
        namespace.linear_token_stats(**tensors, score_ids=torch.full((*tensors["target"].shape, 2), CLASS_COUNT))
