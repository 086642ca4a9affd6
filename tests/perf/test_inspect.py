"""The `inspect` command, which compiles a case's kernels at any size without running them."""

import pytest
import torch
import triton
import triton.language as tl

from fusedloss.kernels.runtime.hardware import TARGETS
from fusedloss.kernels.runtime.launch import launch
from fusedloss.kernels.runtime.tools.offline import Launch, record_launches
from fusedloss.kernels.runtime.tools.shape_only_mode import ShapeOnlyMode
from fusedloss.perf import cli
from fusedloss.perf.harness import inspection, variations
from fusedloss.perf.harness.forward_backward import ForwardBackward
from fusedloss.perf.report.kernel_table import format_kernel_table
from fusedloss.perf.select import parsing
from tests.support.perf import CPU, make_toy_case


@pytest.fixture(autouse=True)
def _cpu_default_device():
    with CPU:
        yield


@pytest.mark.parametrize("name", ["cross_entropy/9x101/float16/strided=rows", "supcon_loss/24x20/float32"])
def test_traced_launches_match_launches_on_real_tensors(name):
    (case,) = parsing.parse_case_name(name)
    problem = variations.build_problem(case, CPU)
    with record_launches("sm_90", Launch) as expected_launches:
        ForwardBackward(problem.contenders["fusedloss"], problem).compute_result()
    assert expected_launches and inspection.trace_case(case, "sm_90").launches == expected_launches


def test_shape_only_tensors_may_exceed_physical_memory():
    with ShapeOnlyMode() as mode:
        huge = torch.randn(2**18, 2**18).T.mul_(3)[:, 1:]
        result = huge.bfloat16().contiguous()
    assert huge.stride() == (1, 2**18) and huge.storage_offset() == 2**18
    assert result.is_cpu and result.is_contiguous() and result[-1, -1] == 0
    assert mode.operators == ["randn", "mul_", "_to_copy", "clone"]


@triton.jit
def _matmul_kernel(a_ptr, b_ptr, output_ptr):
    offsets = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(output_ptr + offsets, tl.dot(tl.load(a_ptr + offsets), tl.load(b_ptr + offsets)))


@pytest.mark.parametrize(
    ("target", "instruction"), [("sm_80", "mma.m16n8k16"), ("sm_90", "wgmma.m64"), ("gfx942", "v_mfma")]
)
def test_kernel_table_lists_resources_and_tensor_core_instructions(target, instruction):
    """Uses a minimal matmul, because the losses' tensor-core kernels take many seconds to compile."""
    operand, output = torch.zeros(64, 64, dtype=torch.bfloat16), torch.zeros(64, 64)
    with record_launches(target, Launch) as launches:
        for program_count in 3, 5:
            launch(_matmul_kernel, (program_count,), output, operand, operand, output, num_warps=4)
    trace = inspection.CaseTrace(make_toy_case(), target, launches, operators=[])
    _, _, line = format_kernel_table(trace, from_ir=True).splitlines()
    name, launch_count, program_count, num_warps, registers, _, shared_kib, _, _, mnemonic = line.split()[:10]
    assert (name, launch_count, program_count, num_warps) == ("_matmul_kernel", "2", "5", "4")
    assert 16 < int(registers) <= 512 and float(shared_kib) >= 8 and mnemonic.startswith(instruction)


def test_inspect_prints_a_row_for_each_launched_kernel(capsys):
    (case,) = parsing.parse_case_name("mse_loss/3x16/float32")
    assert cli.main(["inspect", case.name]) == 0
    heading, table, _ = capsys.readouterr().out.split("\n\n")
    title, _, *rows, operators = table.splitlines()
    assert heading.startswith("sm_90, with 132 SMs") and title == case.name and "PyTorch operators" in operators
    assert len(rows) == len({recorded.variant for recorded in inspection.trace_case(case, "sm_90").launches}) > 0


def test_inspect_prints_a_digest_for_each_case_and_target(capsys):
    names = ["mse_loss/9x16/float32", "mse_loss/9x16/float16"]
    assert cli.main(["inspect", *names, "--digest", "--ir", "--target", "all"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[1:] for line in lines] == [[target, name] for target in TARGETS for name in names]
    assert len({line[0] for line in lines}) == len(lines)


def test_target_without_supported_cases_is_skipped(capsys):
    case_name = "linear_cross_entropy/64x64x512/bfloat16/tail=8bit"
    assert cli.main(["inspect", case_name, "--digest", "--ir", "--target", "sm_80", "sm_89"]) == 0
    assert capsys.readouterr().out.split()[1:] == ["sm_89", case_name]
