"""The default command: exit statuses, argument errors, and the durability of the result file."""

import pytest
import torch

from fusedloss import reference
from fusedloss.perf import cli, results
from fusedloss.perf.commands.run import run_benchmark
from fusedloss.perf.harness import run_file, runner
from fusedloss.perf.select import selection
from fusedloss.perf.select.selection import CPU_CASES
from tests.support.perf import CPU, make_raising_function, make_toy_case, mock_gpu, sum_squares


@pytest.fixture
def run_cli(monkeypatch, tmp_path):
    """A function that runs the command line with `cases` as the CPU cases, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run_with_cases(cases, *args, **options):
        monkeypatch.setattr(selection, "CPU_CASES", cases)
        return cli.main(["--device", "cpu", *args], **options)

    return run_with_cases


def read_row_counts(path):
    return [result["shape"][0] for result in results.read(path)["cases"]]


def test_peer_failures_are_recorded_as_row_statuses(run_cli, tmp_path, capsys):
    case = make_toy_case(
        oom_peer=make_raising_function(torch.OutOfMemoryError()),
        missing_peer=make_raising_function(ModuleNotFoundError()),
        failing_peer=make_raising_function(RuntimeError(f"see {tmp_path}")),
        inaccurate_peer=lambda x: 2 * sum_squares(x),
        fusedloss=sum_squares,
    )
    assert run_cli([case], "--contenders", "*", "--output", "run.json") == 0
    rows = results.read(tmp_path / "run.json")["cases"][0]["rows"]
    assert [row["status"] for row in rows] == ["out_of_memory", "missing", "failed", "ok", "ok"]
    assert rows[3]["errors"]["x"]["value"] == pytest.approx(1)
    assert "failed: RuntimeError" in capsys.readouterr().out
    assert str(tmp_path) not in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize(
    ("loss", "status"),
    [
        (sum_squares, 0),
        (make_raising_function(torch.OutOfMemoryError()), 0),
        (make_raising_function(ImportError()), 1),
        (lambda x: sum_squares(x) + 0.01, 1),
        (lambda x: sum_squares(x) + 1e-4 * (x - x.detach()).sum(), 1),
        (lambda x: sum_squares(x) * torch.nan, 1),
        (lambda x: sum_squares(x.detach().requires_grad_()), 1),
    ],
    ids=["correct", "out of memory", "raises", "wrong loss", "wrong gradient", "nan", "no gradient"],
)
def test_exit_status_reflects_fusedloss_result(run_cli, loss, status):
    assert run_cli([make_toy_case(fusedloss=loss)]) == status


def test_no_check_skips_reference(run_cli, monkeypatch):
    monkeypatch.setattr(reference, "cross_entropy", make_raising_function(AssertionError()))
    assert run_cli(CPU_CASES[:1], "--no-check") == 0
    assert run_cli(CPU_CASES[:1]) == 1


def test_cpu_run_prints_errors_without_timing_and_writes_distinct_files(run_cli, tmp_path, capsys):
    for _ in range(2):
        assert run_cli([make_toy_case(fusedloss=sum_squares, eager=sum_squares, peer=sum_squares)]) == 0
    printed = capsys.readouterr().out
    assert "Nothing was timed" in printed and "0.0e+00" in printed and "peer" not in printed
    first, second = map(results.read, tmp_path.iterdir())
    assert first["cases"] == second["cases"] and first["finished"] and first["rounds"] == 0
    assert first["environment"]["gpu"] is None and "triton" in first["environment"]["versions"]


def test_each_case_is_on_disk_before_the_next_starts(run_cli, tmp_path):
    saved_row_counts = []

    def loss(x):
        saved_row_counts.append(read_row_counts(tmp_path / "run.json"))
        return sum_squares(x)

    assert run_cli([make_toy_case((rows, 3), fusedloss=loss) for rows in (1, 2, 3)], "--output", "run.json") == 0
    assert saved_row_counts == [[], [1], [1, 2]]


def test_interrupt_saves_completed_cases_and_resume_runs_remaining_cases(run_cli, tmp_path, capsys):
    path, fail_if_called = tmp_path / "run.json", make_raising_function(AssertionError("it ran twice"))
    cases = [
        make_toy_case((1, 3), fusedloss=sum_squares),
        make_toy_case((2, 3), fusedloss=make_raising_function(KeyboardInterrupt())),
    ]
    assert run_cli(cases, "--output", "run.json") == 130
    assert read_row_counts(path) == [1] and results.read(path)["finished"] is None
    assert "--output run.json --resume" in capsys.readouterr().out

    cases = [make_toy_case((1, 3), fusedloss=fail_if_called), make_toy_case((2, 3), fusedloss=sum_squares)]
    with pytest.raises(SystemExit, match="2"):
        run_cli(cases, "--output", "run.json", "--resume", "--commit", "another")
    assert "against another" in capsys.readouterr().err
    assert run_cli(cases, "--output", "run.json", "--resume") == 0
    assert read_row_counts(path) == [1, 2] and results.read(path)["finished"] and list(tmp_path.iterdir()) == [path]


def test_existing_output_file_is_renamed_to_backup(run_cli, tmp_path, capsys):
    for rows in 1, 2, 3:
        assert run_cli([make_toy_case((rows, 3), fusedloss=sum_squares)], "--output", "run.json") == 0
    assert [read_row_counts(tmp_path / name) for name in ("run.1.json", "run.2.json", "run.json")] == [[1], [2], [3]]
    assert "run.json existed, and was renamed to run.2.json" in capsys.readouterr().err


def test_fatal_gpu_error_is_recorded_and_aborts_run(run_cli, monkeypatch, tmp_path):
    def crashing_loss(x):
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "synchronize", make_raising_function(RuntimeError("illegal memory access")))
        torch.cuda.synchronize()

    cases = [
        make_toy_case((rows, 3), fusedloss=sum_squares, crashing_loss=crashing_loss, later_peer=sum_squares)
        for rows in (1, 2)
    ]
    assert run_cli(cases, "--contenders", "*", "--output", "run.json") == 1
    run = results.read(tmp_path / "run.json")
    assert [[row["status"] for row in result["rows"]] for result in run["cases"]] == [["ok", "failed"]]
    assert run["finished"] is None


def test_timed_run_prints_gaps_last(monkeypatch, tmp_path, capsys):
    mock_gpu(monkeypatch)
    case = make_toy_case(fusedloss=make_raising_function(torch.OutOfMemoryError()), eager=sum_squares)
    settings, path = runner.RunSettings(CPU, 3), tmp_path / "run.json"
    assert run_benchmark([case], settings, run_file.open_run(path, settings, None, resume=False), path) == 0
    assert capsys.readouterr().out.splitlines()[-1].split()[:6] == [
        case.name,
        "fusedloss",
        "out",
        "of",
        "memory",
        "eager",
    ]


def test_added_contenders_run_on_input_copies(run_cli, tmp_path, capsys):
    def mutating_loss(x):
        x.detach().zero_()
        return sum_squares(x)

    add = {
        "mutating": mutating_loss,
        "correct": sum_squares,
        "unfinished": make_raising_function(ImportError("no such kernel")),
    }
    assert run_cli([make_toy_case(fusedloss=sum_squares)], "--output", "run.json", add=add) == 0
    rows = results.read(tmp_path / "run.json")["cases"][0]["rows"]
    assert [row["errors"]["x"]["value"] for row in rows[:3]] == [0, 1, 0] and rows[3]["status"] == "failed"
    assert "Traceback" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        run_cli([make_toy_case(fusedloss=sum_squares)], add={"fusedloss": sum_squares})


def test_cpu_selects_only_small_cases_of_preset(run_cli, capsys):
    assert run_cli([], "--preset", "sweep", "mse_loss/*x1000/float32", "--list") == 0
    printed = capsys.readouterr()
    assert printed.out.split() == [f"mse_loss/{rows}x1000/float32" for rows in (1, 7, 256)]
    assert "1 of the 4 selected cases are too large" in printed.err


def test_list_selects_by_glob(capsys):
    assert cli.main(["--device", "cuda", "--list", "cross_entropy/8192x32000/*", "*hard*/references=*"]) == 0
    assert capsys.readouterr().out.split() == [
        "cross_entropy/8192x32000/bfloat16",
        "cross_entropy/8192x32000/bfloat16/upstream=0.375",
        "batch_hard_triplet_loss/64x512/float32/references=55000",
    ]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nonesuch"], "matches 'nonesuch'"),
        (["--rounds", "-1"], "0 or more"),
        (["--output", "."], "regular file"),
        (["--preset", "llama"], "llama-3-8b"),
        (["--preset", "gpt-2"], "too large for the CPU"),
        (["--contenders", "fusedloss", "egaer"], "no contender matches 'egaer'; these cases have fusedloss"),
        (["--resume"], "needs --output"),
        (["--jobs", "0"], "--jobs must be 1 or more"),
        (["--memory-gib", "8"], "needs --jobs"),
    ],
)
def test_invalid_arguments_print_error_and_write_no_file(run_cli, capsys, tmp_path, args, message):
    with pytest.raises(SystemExit, match="2"):
        run_cli([make_toy_case(fusedloss=sum_squares)], *args)
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("command_name", [["--device", "cpu"], ["inspect"]], ids=["run", "inspect"])
@pytest.mark.parametrize(
    "name",
    [
        f"cross_entropy/{10**9}x{10**9}/bfloat16",
        f"cross_entropy/{10**11}x{10**11}/bfloat16",
        f"cross_entropy/{10**21}x9/bfloat16",
        f"batch_hard_triplet_loss/8x8/float32/classes={10**21}",
    ],
)
def test_case_exceeding_address_space_exits_with_one_line(command_name, name, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main([*command_name, name])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith(f"error: {name} is too large for this machine to address")


@pytest.mark.parametrize("command_name", [["--device", "cpu"], ["inspect"], ["host"]], ids=["run", "inspect", "host"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("linear_token_stats/8x16x20/float32/top_k=21", "top_k is 21"),
        ("distillation_loss/8x20/float32/beta=2", "beta is 2"),
        ("linear_distillation_loss/8x16x20/float32/beta=-0.5", "must be a non-negative number"),
        ("linear_cross_entropy/8x16x20/float32/tail=8bit", "needs bfloat16"),
        ("linear_cross_entropy/8x16x20/float32/softcap=0", "must be a positive number"),
        ("linear_cross_entropy/1x4096x64/float32/workspace_mib=1", "workspace_mib is 1"),
    ],
)
def test_invalid_case_option_exits_with_one_line(command_name, name, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        cli.main([*command_name, name])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_option_whose_default_is_zero_may_be_zero(run_cli):
    assert run_cli([], "distillation_loss/4x20/float32/beta=0", "--contenders", "fusedloss") == 0


def test_host_out_of_memory_is_not_a_failure(run_cli, capsys):
    assert run_cli([make_toy_case(fusedloss=lambda x: x.new_empty(2**58))]) == 0
    printed = capsys.readouterr()
    assert "out of memory" in printed.out and "Traceback" not in printed.err


@pytest.mark.parametrize("args", [[], *([name] for name in cli.SUBCOMMANDS)])
def test_help_prints(args, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*args, "--help"])
    assert capsys.readouterr().out.startswith(" ".join(["usage: fusedloss-perf", *args]))
