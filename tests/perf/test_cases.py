"""The benchmark's cases, their expected results, and case selection."""

import functools
import math
import sys
import types
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedloss
from fusedloss import reference
from fusedloss.kernels.runtime.hardware import TARGETS
from fusedloss.perf import results
from fusedloss.perf.cases import AXES
from fusedloss.perf.cases.family import Family
from fusedloss.perf.harness import accuracy, timer, variations
from fusedloss.perf.harness.shape_only import build_shape_only_problem
from fusedloss.perf.report import series
from fusedloss.perf.select import parsing, selection
from fusedloss.perf.select.presets import PRESETS
from fusedloss.perf.select.selection import CPU_CASES, STANDARD_CASES
from tests.support.perf import CPU, H100_FILES, PUBLIC_LOSSES, PUBLISHED_FILES, mock_gpu, run_contenders

SWEEP_CASES = PRESETS["sweep"].make_cases()


@pytest.fixture
def mock_timing(monkeypatch):
    mock_gpu(monkeypatch)
    monkeypatch.setattr(timer, "WARM_UP_STEPS", 1)


@pytest.mark.parametrize("case", CPU_CASES, ids=lambda case: case.name)
def test_cpu_case_passes_and_eager_contenders_match_reference(case, mock_timing):
    floor_row, *eager_rows = run_contenders(case, rounds=1, contenders=["eager*"]).values()
    is_first_of_loss = case is next(other for other in CPU_CASES if other.loss == case.loss)
    contenders = ["fusedloss", "fusedloss-module"] if is_first_of_loss else ["fusedloss"]
    fusedloss_rows = run_contenders(case, contenders=contenders).values()
    assert all(row["status"] == "ok" for row in [floor_row, *eager_rows, *fusedloss_rows])
    assert eager_rows and all(len(row["times_ms"]) == 1 for row in [floor_row, *eager_rows])
    for row in *eager_rows, *fusedloss_rows:  # eager has larger errors in 16 bits
        assert next(iter(row["errors"].values()))["value"] < 10 * reference.error_limit(case.dtype)


@pytest.mark.parametrize("cases", [STANDARD_CASES, CPU_CASES, SWEEP_CASES], ids=["standard", "small", "sweep"])
def test_every_public_function_has_cases(cases):
    assert {case.loss for case in cases} >= PUBLIC_LOSSES


@pytest.mark.parametrize(("reduction", "expected_options"), [("mean", [{}]), ("none", [{}, {"in_place": True}])])
def test_liger_best_runs_in_place_only_for_reduction_none(reduction, expected_options, monkeypatch):
    received_options = []

    def liger_cross_entropy(logits, target, reduction, **options):
        received_options.append(options)
        return torch.nn.functional.cross_entropy(logits, target, reduction=reduction)

    mock_module = types.SimpleNamespace(liger_cross_entropy=liger_cross_entropy)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.functional", mock_module)
    (case,) = parsing.parse_case_name(f"cross_entropy/4x10/float32/reduction={reduction}")
    assert (
        list(run_contenders(case, contenders=["liger*"])) == ["liger", "liger-best"][: len(expected_options)]
        and received_options == expected_options
    )


def test_case_names_are_unique_and_round_trip():
    cases = STANDARD_CASES + CPU_CASES
    assert len({case.name for case in cases}) == len(cases)
    assert [parsed for case in cases for parsed in parsing.parse_case_name(case.name)] == cases


def test_registered_loss_gets_shared_and_per_loss_cases():
    family = Family(("rows",), standard=["8/float32"], sweep=["1,7/float16"])

    @family.add(standard=["9/float32"])
    def first(shape, dtype): ...

    @family.add()
    def second(shape, dtype): ...

    assert family.builders == {"first": first, "second": second}
    assert family.list_case_names("standard") == ["first/8/float32", "second/8/float32", "first/9/float32"]
    assert family.list_case_names("sweep") == ["first/1,7/float16", "second/1,7/float16"]


def test_every_committed_result_names_a_standard_case():
    paths = H100_FILES + PUBLISHED_FILES
    measured = {result["name"] for path in paths for result in results.read(Path(path))["cases"]}
    assert measured and measured <= {case.name for case in STANDARD_CASES}


@settings(max_examples=15)
@given(
    st.lists(st.lists(st.integers(1, 10**7), min_size=1, max_size=3, unique=True), min_size=2, max_size=4),
    st.sampled_from(parsing.DTYPES),
    st.lists(st.sampled_from(["varying", "upstream=0.375", "strided=rows", "reduction=sum"]), unique=True),
)
def test_case_name_expands_all_shapes_and_sorts_options(sizes, dtype, options):
    shape = "x".join(",".join(map(str, choices)) for choices in sizes)
    cases = parsing.parse_case_name("/".join(["cross_entropy", shape, dtype, *options]))
    assert len({case.name for case in cases}) == math.prod(map(len, sizes))
    for case in cases:
        assert all(size in choices for size, choices in zip(case.shape, sizes, strict=True))
        assert case.name.split("/")[2:] == [dtype, *sorted(options)]


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_builds_and_fits_in_80_gb(preset, monkeypatch):
    monkeypatch.setattr(accuracy, "MAX_CHUNK_ELEMENT_COUNT", 2**36)  # shape-only tensors need no chunking
    cases = selection.select_cases([], [preset])
    float32_names = {case.name for case in cases if case.dtype == torch.float32}
    for case in cases:
        if case.dtype == torch.float16 and case.name.replace("float16", "float32") in float32_names:
            continue  # the same case in float32 needs more memory
        inputs = build_shape_only_problem(case).inputs.values()
        # The inputs, their gradients, the expected gradients in float32, and for float16 the unscaled gradients.
        total_bytes = sum(x.nbytes + x.requires_grad * (x.nbytes + 8 * x.numel()) for x in inputs)
        assert total_bytes < 55e9, case.name


@pytest.mark.parametrize("preset", [name for name in PRESETS if name.startswith("by-")])
def test_series_preset_contains_only_series(preset):
    cases = selection.select_cases([], [preset])
    series_list = series.find_series([vars(case) | {"loss": case.loss, "dtype": case.dtype_name} for case in cases])
    assert sum(len(group.results) for group in series_list) == len(cases) and all(
        len(group.results) >= 5 for group in series_list
    )


@pytest.mark.parametrize("loss", sorted(PUBLIC_LOSSES))
def test_sweep_covers_edge_sizes_layouts_and_contenders(loss):
    cases = [case for case in SWEEP_CASES if case.loss == loss]
    expected_sizes = {1, 7, 100_000}, {2, 10, 1000, 50_257, 1_000_000}, {3, 100, 4097}
    size_set_indices = {"rows": 0, "tokens": 0, "batch": 0, "classes": 1, "columns": 1, "vocabulary": 1}
    for dtype in torch.float32, torch.float16:
        shapes = [case.shape for case in cases if case.dtype == dtype]
        for index, axis in enumerate(AXES[loss]):
            if axis == "...":
                assert (8, 19, 512, 1024) in shapes
            else:
                assert {shape[index] for shape in shapes} >= expected_sizes[size_set_indices.get(axis, 2)]
    (varying,) = (case for case in cases if "varying" in case.options)
    assert (10 * varying.shape[0], *varying.shape[1:]) in [case.shape for case in cases]
    assert {case.options.get("strided") for case in cases} == {None, "rows", "columns"}
    expected_contenders = {"fusedloss", "fusedloss-compiled", "eager", "torch.compile"}
    expected_contenders |= (
        set() if loss in ("mine_batch_hard", "token_stats", "linear_token_stats") else {"fusedloss-module"}
    )
    assert expected_contenders <= set(build_shape_only_problem(varying).contenders) & set(varying.contenders)


@pytest.mark.parametrize("loss", sorted(PUBLIC_LOSSES))
def test_every_loss_accepts_strided_varying_float16_batch(loss, mock_timing):
    (case,) = parsing.parse_case_name(
        f"{loss}/17{'x20' * len([a for a in AXES[loss][1:] if a != '...'])}/float16/strided=rows/varying"
    )
    rows = run_contenders(case, rounds=1, contenders=["eager"]) | run_contenders(case, contenders=["fusedloss"])
    assert [row["status"] for row in rows.values()] == ["ok"] * 3


@pytest.mark.parametrize("name", ["linear_cross_entropy/7x16x10/float16", "batch_hard_triplet_loss/1x3/float32"])
def test_compiled_contenders_run(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager", fullgraph=True))
    rows = run_contenders(*parsing.parse_case_name(name), contenders=["fusedloss-compiled", "torch.compile"])
    assert [row["status"] for row in rows.values()] == ["ok", "ok"]


def test_loss_scale_prevents_float16_gradient_underflow():
    rows = run_contenders(
        *parsing.parse_case_name("sigmoid_focal_loss/256x1000/float16"), contenders=["fusedloss", "eager"]
    )
    assert rows["fusedloss"]["status"] == "ok" and rows["eager"]["errors"]["input"]["value"] < 2e-3


@pytest.mark.parametrize(
    ("name", "expected_scale"),
    [
        ("distillation_loss/9x4096/float16", 8),
        ("triplet_margin_loss/9x4096/float16", 8),
        ("mse_loss/8x64/float16", 512),
        ("cross_entropy/2x5x16/float16", 32),
        ("cross_entropy/16x5/float16/reduction=sum", 1),
        ("token_stats/16x5/float16", 1),
    ],
)
def test_float16_loss_scale_is_term_count_rounded_to_power_of_two(name, expected_scale):
    assert build_shape_only_problem(*parsing.parse_case_name(name)).loss_scale == expected_scale


def test_float16_distillation_gradients_do_not_overflow():
    rows = run_contenders(*parsing.parse_case_name("distillation_loss/1x1048576/float16"), contenders=["fusedloss"])
    assert rows["fusedloss"]["status"] == "ok"


def test_upstream_applies_to_unreduced_cross_entropy():
    (case,) = parsing.parse_case_name("cross_entropy/4x10/float32/reduction=none/upstream=0.375")
    assert variations.build_problem(case, CPU).grad_output.tolist() == [0.375] * 4
    assert run_contenders(case, contenders=["fusedloss"])["fusedloss"]["status"] == "ok"


def test_synthetic_logits_have_language_model_cross_entropy():
    logits, target = variations.build_problem(
        *parsing.parse_case_name("cross_entropy/64x32000/float32"), CPU
    ).inputs.values()
    assert 1 < torch.nn.functional.cross_entropy(logits, target) < 5  # uniform logits would give 10.4


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nonesuch", "LOSS/SHAPE/DTYPE"),
        ("nonesuch/*", "no case matches 'nonesuch/\\*'; --list"),
        ("crossentropy/4x3/float32", "the loss is 'crossentropy', but must be one of cross_entropy, "),
        ("mse_loss/4x3/float64", "must be one of float32, bfloat16, float16"),
        ("mse_loss/4x0/float32", "positive sizes of rows x columns"),
        ("linear_cross_entropy/4x3/float32", "tokens x hidden size x vocabulary"),
        ("cross_entropy/4x3/float32/softcap=3", "one of reduction, upstream, transposed, strided, varying"),
        ("cross_entropy/4x3/float32/reduction=max", "one of mean, sum, none"),
        ("cross_entropy/4x3/float32/upstream=nan", "must be a positive number"),
        ("cross_entropy/4x3/float32/varying=no", "takes no value"),
        ("cross_entropy/4x3/float32/varying/varying", "given twice"),
        ("cross_entropy/4x3/float32/transposed", "sequences x classes x positions"),
        ("supcon_loss/4x3/float32/classes=1.5", "must be a positive integer"),
        ("linear_cross_entropy/4x3x5/float32/ignored=1", "leaves at least one"),
        ("training_step/12x16x100/float32", "needs the options layers, sequence"),
        ("training_step/12x16x100/float32/layers=1/sequence=6/varying", "has no batch"),
    ],
)
def test_invalid_case_name_raises(name, message):
    with pytest.raises(ValueError, match=message):
        selection.select_cases([name], [])


def test_8bit_cases_are_skipped_without_float8():
    cases = selection.select_cases(["linear_cross_entropy/16384x768x50257/bfloat16", "*tail=8bit"], ["gpt-2"])
    supported_targets = [
        target for target, hardware in TARGETS.items() if selection.filter_supported_cases(cases, hardware) == cases
    ]
    assert supported_targets == ["sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121", "gfx950"]
    exact_cases = [case for case in cases if "tail" not in case.options]
    assert selection.filter_supported_cases(cases, TARGETS["sm_80"]) == exact_cases != cases
    with pytest.raises(ValueError, match="float8"):
        selection.filter_supported_cases(selection.select_cases(["*tail=8bit"], []), TARGETS["gfx942"])


def test_globs_filter_presets_and_complete_names_add_cases():
    selected = selection.select_cases(["linear_cross_entropy", "mse_loss/3x5/float16"], ["gpt-2", "gpt-2"])
    assert [case.name for case in selected] == [
        "linear_cross_entropy/16384x768x50257/bfloat16",
        "linear_cross_entropy/16384x768x50257/bfloat16/ignored=0.6",
        "linear_cross_entropy/16384x768x50257/bfloat16/tail=8bit",
        "mse_loss/3x5/float16",
    ]


def test_contender_globs_override_preset_contenders(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda loss, **options: loss)
    (case,) = selection.select_cases(["mse_loss/1x1000/float32"], ["sweep"])
    assert list(run_contenders(case)) == [
        "fusedloss",
        "fusedloss-module",
        "fusedloss-compiled",
        "eager",
        "torch.compile",
    ]
    assert list(run_contenders(case, contenders=["torch*"])) == ["torch.compile", "torch.compile-tuned"]


@pytest.mark.parametrize("divisor", [7, None])
def test_chunking_preserves_expected_result_and_error(divisor, monkeypatch):
    inputs = {"x": torch.randn(7, 4).requires_grad_(), "w": torch.randn(5, 4).requires_grad_(), "y": torch.arange(7)}
    grad_output = torch.randn(7 if divisor is None else ())

    def compute_terms(x, w, y):
        return (x @ w.T).logsumexp(1) * y

    output = compute_terms(**inputs) if divisor is None else compute_terms(**inputs).mean()
    output.backward(grad_output)
    expected = {"loss": output} | accuracy.collect_gradients(inputs)
    perturbed = expected["x"] + torch.randn(7, 4)

    monkeypatch.setattr(accuracy, "MAX_CHUNK_ELEMENT_COUNT", 10)
    chunked = accuracy.compute_expected_in_chunks(
        compute_terms, inputs, 5, grad_output, divisor=divisor, unbatched_inputs=("w",)
    )
    torch.testing.assert_close(chunked, expected, check_dtype=False)
    error = accuracy.compute_errors(expected | {"x": perturbed}, chunked, torch.float32)["x"]["value"]
    assert error == pytest.approx(reference.relative_error(perturbed, chunked["x"]), rel=1e-5)


def test_incorrect_mining_fails_despite_consistent_loss_and_gradient(monkeypatch):
    def mine_incorrectly(embeddings, labels, **bank):
        positive, negative = reference.mine_batch_hard(embeddings, labels)
        return positive, positive[negative]

    def compute_loss(embeddings, labels, margin, **bank):
        return reference.batch_hard_triplet_loss(
            embeddings, labels, margin=margin, mined=mine_incorrectly(embeddings, labels)
        )

    monkeypatch.setattr(fusedloss, "mine_batch_hard", mine_incorrectly)
    monkeypatch.setattr(fusedloss, "batch_hard_triplet_loss", compute_loss)
    case = next(case for case in CPU_CASES if case.loss == "batch_hard_triplet_loss")
    row = run_contenders(case, contenders=["fusedloss"])["fusedloss"]
    assert row["status"] == "inaccurate"
    assert [name for name, error in row["errors"].items() if error["value"] > error["limit"]] == [
        "mining",
        "mining_relative",
    ]
