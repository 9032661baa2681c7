import dataclasses

import pytest

from jax_fp4._backend import devices, dispatch, first_use, gpu, trial
from jax_fp4._reference.matmul import reference
from jax_fp4_kernels import select
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import Binary, Launch, LaunchPlan
from jax_fp4_kernels.core.problem import Matmul, Operand
from jax_fp4_kernels.core.target import TARGETS

TARGET = TARGETS["sm_100"]
PROBLEM = Matmul(1, 4, 24, 96, Operand("bfloat16"), Operand("mxfp4"), "float32")

LAUNCH = f"print({first_use.LAUNCHING!r}, flush=True)"
PASS = f"{LAUNCH}; print('noise'); print({first_use.VERDICT + first_use.PASSED!r})"
WRONG = f"{LAUNCH}; print({first_use.VERDICT + 'wrong result'!r})"


def kernel(image=lambda problem: b"code", name="new", **fields):
    def plan(problem, target, config):
        return LaunchPlan((Launch(Binary(image(problem), "", ""), name, (1, 1, 1), 32, ()),))

    return Kernel(name, "triton", Matmul, lambda *_: None, lambda *_: [None], plan, **fields)


@pytest.fixture
def child(monkeypatch):
    """Sets what the child does, in a process that has seen no verdict and has the GPU."""
    monkeypatch.delenv(first_use.SWITCH, raising=False)
    monkeypatch.setattr(devices, "attached_target", lambda platform: TARGET)

    def does(code):
        monkeypatch.setattr(first_use, "_verdicts", {})
        monkeypatch.setattr(first_use, "_CHILD", ("-S", "-c", f"import os, sys, time; {code}"))

    return does


def test_a_pass_is_kept_for_other_sizes_but_not_other_code(child):
    child(PASS)
    assert first_use.failure(kernel(), PROBLEM, TARGET) is None
    child(WRONG)
    assert first_use.failure(kernel(), dataclasses.replace(PROBLEM, m=9), TARGET) is None
    assert "wrong result" in first_use.failure(kernel(lambda _: b"edited"), PROBLEM, TARGET)


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        (WRONG, "wrong result"),
        (f"{LAUNCH}; sys.stderr.write('bad address'); sys.exit(7)", "exit status 7: bad address"),
        (f"{LAUNCH}; time.sleep(60)", "no answer in 2 s"),
    ],
    ids=["wrong", "crash", "hang"],
)
def test_a_failure_is_reported_and_kept(child, monkeypatch, code, verdict):
    monkeypatch.setattr(first_use, "TIME_LIMIT", 2 if "sleep" in code else 60)
    child(code)
    assert verdict in first_use.failure(kernel(), PROBLEM, TARGET)
    child(PASS)
    assert verdict in first_use.failure(kernel(), PROBLEM, TARGET)


def test_a_child_that_never_launched_is_tried_again_by_the_next_process(child):
    child("sys.exit('the GPU is busy')")
    assert "not tried: exit status 1: the GPU is busy" in first_use.failure(
        kernel(), PROBLEM, TARGET
    )
    child(PASS)
    assert first_use.failure(kernel(), PROBLEM, TARGET) is None


def test_a_crash_is_put_down_to_the_problem_that_was_running(child):
    child(f"{PASS}; {LAUNCH}; sys.exit(3)")
    verdicts = first_use.try_in_child(kernel(), TARGET, [(PROBLEM, None)] * 3)
    assert verdicts == ["passed", "exit status 3", "not tried: exit status 3"]


def test_no_check_when_proven_or_not_attached_or_switched_off(child, monkeypatch):
    child(WRONG)
    assert first_use.failure(kernel(ran_on=frozenset({"sm_100"})), PROBLEM, TARGET) is None
    assert first_use.failure(kernel(), PROBLEM, TARGETS["sm_120"]) is None
    monkeypatch.setenv(first_use.SWITCH, "0")
    assert first_use.failure(kernel(), PROBLEM, TARGET) is None


def test_the_next_kernel_serves_after_a_failure(child, monkeypatch):
    child(WRONG)
    proven = kernel(name="old", ran_on=frozenset({"sm_100"}))
    monkeypatch.setattr(select, "KERNELS", (kernel(), proven))
    choice = dispatch.choose([[PROBLEM]], "cuda", TARGET, None)
    assert choice.kernel is proven
    assert "new" in choice.warning and "first-use check" in choice.warning


@pytest.mark.parametrize("wrong_weights", [0, 1])
def test_the_child_notices_one_wrong_weight(monkeypatch, wrong_weights):
    def launch(plan, problem, inputs, name):
        return reference(problem, {**inputs, "b": inputs["b"].at[0, 5, 7].add(5 * wrong_weights)})

    monkeypatch.setattr(gpu, "launch", launch)
    verdict = trial._verdict(kernel(), PROBLEM, TARGET, None)
    assert verdict.startswith("wrong result" if wrong_weights else first_use.PASSED)


def test_the_child_shrinks_only_what_leaves_the_code_alone():
    large = dataclasses.replace(PROBLEM, m=5000, n=50_000, k=8192)
    by_m = kernel(lambda problem: b"many" if problem.m > 4096 else b"few")
    assert trial.smaller(by_m, large, TARGET, None) == dataclasses.replace(large, n=1872)


def test_the_real_child_starts_and_answers():
    (verdict,) = first_use.try_in_child(select.KERNELS[0], TARGET, [("no problem", None)])
    assert verdict.startswith("not tried: AttributeError")
