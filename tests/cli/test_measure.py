"""The measured choice of kernel, with made-up kernels whose configuration is their time."""

import dataclasses
from types import SimpleNamespace

import jax
import pytest

from jax_fp4._backend import child, devices, dispatch, first_use, measure, ranks
from jax_fp4_kernels import select
from jax_fp4_kernels.core import estimate, tuning
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import Binary, Launch, LaunchPlan
from jax_fp4_kernels.core.problem import Epilogue, Matmul, Mlp, Operand
from jax_fp4_kernels.core.target import TARGETS

TARGET = TARGETS["sm_100"]
PROBLEM = Matmul(1, 48, 4096, 4096, Operand("bfloat16"), Operand("mxfp4"), "bfloat16")
WRONG, CRASHES = 1, 2


def kernel(name, predicted, *configs):
    def plan(problem, target, config):
        return LaunchPlan((Launch(Binary(bytes([config]), "", ""), name, (1, 1, 1), 32, ()),))

    return Kernel(
        name, name, Matmul, lambda *_: None, lambda *_: configs, plan, cost=lambda *_: predicted
    )


def new_process(monkeypatch):
    monkeypatch.setattr(measure, "_settled", set())
    monkeypatch.setattr(tuning, "_measured", {})
    monkeypatch.setattr(first_use, "_verdicts", {})


@pytest.fixture
def gpu(monkeypatch):
    """A GPU that has these kernels. It records what it timed, and each timing takes `seconds`."""
    state = SimpleNamespace(timed=[], clock=0, seconds=1, is_full=False)

    def ask(request, limit):
        if request.task == "check":
            return "wrong result" if request.config == WRONG else child.PASSED
        if state.is_full:
            return child.NOT_TRIED + "RESOURCE_EXHAUSTED"
        state.timed.append(request.config)
        state.clock += min(state.seconds, limit)
        if state.seconds > limit:
            return child.NO_ANSWER
        return "exit status 1" if request.config == CRASHES else f"{child.TOOK}{request.config}"

    def has(*kernels):
        monkeypatch.setattr(select, "KERNELS", kernels)
        return state

    monkeypatch.delenv(first_use.SWITCH, raising=False)
    monkeypatch.setattr(devices, "attached_target", lambda platform: TARGET)
    monkeypatch.setattr(child, "SHARED", SimpleNamespace(ask=ask, start=lambda: None))
    monkeypatch.setattr(measure, "time", SimpleNamespace(monotonic=lambda: state.clock))
    new_process(monkeypatch)
    return has


def chosen(problem=PROBLEM, name=None, target=TARGET):
    choice = dispatch.choose([[problem]], "cuda", target, name)
    return choice.kernel.name, choice.plan.steps[0].binary.image[0]


def test_the_fastest_plausible_candidate_that_is_right_wins(gpu):
    state = gpu(kernel("a", 10, 90, CRASHES), kernel("b", 20, 80, WRONG, 60), kernel("c", 99, 5))
    assert chosen() == ("b", 60)
    assert state.timed == [90, 80, CRASHES, WRONG, 60]
    assert "exit status 1" in first_use.failure(select.KERNELS[0], PROBLEM, TARGET, CRASHES)


def test_a_winner_serves_its_range_of_rows_in_later_processes_and_when_named(gpu, monkeypatch):
    state = gpu(kernel("a", 10, 90), kernel("b", 20, 80, 60))
    assert chosen(name="b") == ("b", 60)
    new_process(monkeypatch)
    assert chosen(dataclasses.replace(PROBLEM, m=33, epilogue=Epilogue())) == ("b", 60)
    assert len(state.timed) == 3
    chosen(dataclasses.replace(PROBLEM, m=65))
    assert len(state.timed) == 6


def test_layers_are_timed_when_several_kernels_take_them(gpu):
    def layer(rows):
        return Mlp(*[dataclasses.replace(PROBLEM, m=rows)] * 2)

    a, b = (
        dataclasses.replace(k, solves=Mlp, cost=None)
        for k in (kernel("a", 0, 90, 80), kernel("b", 0, 70))
    )
    state = gpu(a)
    assert chosen(layer(48)) == ("a", 90) and state.timed == []
    gpu(a, b)
    assert chosen(layer(48)) == chosen(layer(33)) == ("b", 70) and state.timed == [90, 70, 80]


def test_noise_does_not_override_the_prediction(gpu):
    gpu(kernel("a", 10, 100), kernel("b", 20, 99))
    assert chosen() == ("a", 100)


@pytest.mark.parametrize("seconds,winner", [(6, 70), (60, 90)])
def test_measuring_stops_at_its_limit_and_is_not_repeated(gpu, monkeypatch, seconds, winner):
    state = gpu(kernel("a", 10, 90, 80, 70, 60, 50))
    state.seconds = seconds
    assert chosen() == ("a", winner) and state.clock <= 20
    new_process(monkeypatch)
    assert chosen() == ("a", winner) and state.clock <= 20


def test_a_full_gpu_gets_the_prediction_until_the_next_process(gpu, monkeypatch):
    state = gpu(kernel("a", 10, 90), kernel("b", 20, 80))
    state.is_full = True
    assert chosen() == ("a", 90)
    state.is_full = False
    assert chosen() == ("a", 90)
    new_process(monkeypatch)
    assert chosen() == ("b", 80)


def test_the_prediction_serves_when_detached_fitted_small_or_switched_off(gpu, monkeypatch):
    state = gpu(kernel("a", 10, 90), kernel("b", 20, 80))
    assert chosen(target=TARGETS["sm_120"]) == chosen(dataclasses.replace(PROBLEM, n=64))
    with monkeypatch.context() as patch:
        patch.setattr(estimate, "has_fitted_costs", lambda target: True)
        assert chosen() == ("a", 90)
    monkeypatch.setenv(first_use.SWITCH, "0")
    assert chosen() == ("a", 90) and not state.timed


@pytest.mark.parametrize("device,sm_count,winner", [("H100 80GB HBM3", 132, 90), ("H20", 78, 80)])
def test_the_h200_s_costs_hold_for_the_same_chip(gpu, monkeypatch, device, sm_count, winner):
    gpu(kernel("a", 10, 90, 80))
    target = dataclasses.replace(TARGETS["sm_90"], device=f"NVIDIA {device}", sm_count=sm_count)
    monkeypatch.setattr(devices, "attached_target", lambda platform: target)
    assert chosen(target=target) == ("a", winner)


def test_ranks_follow_the_first_winner_of_the_job(gpu, monkeypatch, tmp_path):
    job = {}
    monkeypatch.setattr(ranks, "published", job.get)
    monkeypatch.setattr(ranks, "agree", job.setdefault)
    state = gpu(kernel("a", 10, 90), kernel("b", 20, 80))
    assert chosen() == ("b", 80)
    new_process(monkeypatch)
    monkeypatch.setenv("JAX_FP4_CACHE_DIR", str(tmp_path / "another machine"))
    state.is_full = True
    assert chosen() == ("b", 80)


@pytest.mark.gpu
def test_the_real_child_times_and_the_winner_is_cached(monkeypatch):
    monkeypatch.setattr(measure, "_has_costs", lambda target: False)
    new_process(monkeypatch)
    target = devices.target_of(jax.devices()[0])
    choice = dispatch.choose([[PROBLEM]], target.platform, target, None)
    assert "fastest on this GPU" in choice.reason
    new_process(monkeypatch)
    monkeypatch.setattr(child, "SHARED", None)
    assert dispatch.choose([[PROBLEM]], target.platform, target, None).plan == choice.plan
