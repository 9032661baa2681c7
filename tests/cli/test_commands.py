import os
import re
import sys
import threading
import typing

import jax
import pytest

from jax_fp4.__main__ import main
from jax_fp4._backend import cpu, native
from jax_fp4._backend.verify import Sample
from jax_fp4._cli import check
from jax_fp4._reference import quantize as quantize_reference
from jax_fp4_kernels import select
from jax_fp4_kernels.core.problem import Operand, Problem, Quantize
from jax_fp4_kernels.core.target import TARGETS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: command"),
        ("bench 16,4096", "M,N,K or L,M,N,K.*'16,4096'"),
        ("bench 0,8,8", "positive sizes"),
        ("bench --sets gemv,gem", "unknown name 'gem'; choose from gemv"),
        ("bench --contenders mine", "unknown name 'mine'"),
        ("bench --sets gemv --format mxfp4", "nothing to time"),
        ("bench --json no/folder/out.json", "not a writable folder"),
        ("bench --json .", "not a regular file"),
        ("bench --plot speed.txt", r"\.png"),
        ("bench --kernel best", "unknown `kernel` 'best'"),
        ("check --kernel best", "unknown `kernel` 'best'"),
        ("tune 1,8,8", "required: --format"),
        ("tune 1,8,8 --format nvfp4 --grouped", "L,M,N,K"),
        ("tune 1,8,8 --format nvfp4 --activations nvfp4 --quantize-a fp8", "needs dense"),
        ("tune 1,8,8 --format nvfp4 --quantize-a nvfp4 --scale-rule floor", "floor"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit) as ended:
        raise SystemExit(main(arguments.split()))
    assert ended.value.code == 2
    assert re.search(message, capsys.readouterr().err)


def test_tune_needs_a_gpu(capsys):
    if jax.default_backend() == "gpu":
        pytest.skip("has a GPU")
    assert main(["tune", "1,8,8", "--format", "nvfp4"]) == 2
    assert "needs a GPU" in capsys.readouterr().err


def test_a_missing_package_is_named(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert main(["convert", "owner/model", str(tmp_path / "out")]) == 2
    assert "pip install huggingface_hub" in capsys.readouterr().err


def test_check_takes_every_family_that_it_reports(monkeypatch):
    monkeypatch.setattr(check, "_results", lambda only: [(only, [])])
    for family in {kernel.family for kernel in select.KERNELS}:
        assert main(["check", "--kernel", family]) == 0


def test_check_names_the_variant_that_is_wrong(monkeypatch, capsys):
    first = [*check._problems()][2:3]
    monkeypatch.setattr(check, "_problems", lambda: first)
    assert main(["check", "--kernel", "cpu"]) == 0
    assert capsys.readouterr().out.count("ok  ") == len(native.module.cpu_variants())

    def matmul(problem, inputs, right=cpu.run):
        factor = 1.02 if os.environ["JAX_FP4_CPU_ISA"] == "portable" else 1
        return {"out": right(problem, inputs)["out"] * factor}

    monkeypatch.setattr(cpu, "run", matmul)
    assert main(["check", "--kernel", "cpu"]) == 1
    printed = capsys.readouterr().out
    assert "FAILED   cpu (portable): 0 of 1\n    wrong result" in printed and "Failed: 1" in printed


@pytest.mark.parametrize("kernel", select.KERNELS, ids=lambda kernel: kernel.name)
def test_check_has_a_problem_for_every_kernel(kernel):
    problems = [p for p in check._problems() if isinstance(p, kernel.solves)]
    refusals = [kernel.why_not(p, target) for p in problems for target in TARGETS.values()]
    assert any(refusal is None or "installed" in refusal for refusal in refusals)


def test_quantised_bytes_must_match_except_in_padding():
    problem = Quantize(1, 3, 32, "float32", Operand("mxfp4", "blocked", True), "floor")
    sample = Sample(problem)
    right = jax.jit(quantize_reference.reference, static_argnums=0)(problem, sample.inputs)

    def with_scale_changed(index):
        scales = jax.device_get(right["q_scales"]).copy()
        scales.flat[index] += 1
        return sample.mismatch(right | {"q_scales": scales}, "triton")

    assert with_scale_changed(-1) is None
    assert with_scale_changed(0) == "1 wrong elements in q_scales"


def test_check_has_every_kind_of_problem():
    assert {type(problem) for problem in check._problems()} == set(typing.get_args(Problem))


def test_check_shares_a_kernels_problems_among_the_children(monkeypatch):
    slow, absent, wrong = select.KERNELS[:3]
    trials = {slow: [1, 2], absent: "it is not installed", wrong: [3]}
    both_running, children = threading.Barrier(2, timeout=10), {}

    def trials_of(kernel, target):
        found = trials[kernel]
        return found if kernel is absent else [check._Trial(p, target, None) for p in found]

    def verdict(by, kernel, problem, target, config):
        children[problem] = by
        if kernel is slow:
            both_running.wait()
        return f"verdict {problem}"

    monkeypatch.setattr(check, "_CHILDREN", 2)
    monkeypatch.setattr(check, "_trials", trials_of)
    monkeypatch.setattr(check.first_use, "check", verdict)
    assert list(check._check_gpu(list(trials), TARGETS["sm_90"])) == [
        (slow.name, [(1, "verdict 1"), (2, "verdict 2")]),
        (absent.name, "it is not installed"),
        (wrong.name, [(3, "verdict 3")]),
    ]
    assert children[1] is not children[2]
