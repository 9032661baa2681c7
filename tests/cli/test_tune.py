import argparse
import dataclasses

import jax
import jax.numpy as jnp
import pytest

import jax_fp4
from jax_fp4.__main__ import main
from jax_fp4._backend import first_use, gpu
from jax_fp4._cli import timing, tune
from jax_fp4._reference.matmul import reference
from jax_fp4_kernels import select
from jax_fp4_kernels.core import tuning
from jax_fp4_kernels.core.kernel import CompileError, Kernel
from jax_fp4_kernels.core.plan import LaunchPlan
from jax_fp4_kernels.core.problem import Matmul, Operand
from jax_fp4_kernels.core.target import TARGETS

TARGET = TARGETS["sm_80"]
PROBLEM = Matmul(1, 2, 16, 64, Operand("bfloat16"), Operand("mxfp4"), "bfloat16")
WRONG, BROKEN = 1, 2


def kernel(name, *configs):
    """Each configuration is its time, which its plan carries as the size of its scratch."""

    def plan(problem, target, config):
        if config == BROKEN:
            raise CompileError("no registers left")
        return LaunchPlan((), config)

    return Kernel(name, "triton", Matmul, lambda *_: None, lambda *_: configs, plan)


@pytest.fixture
def kernels(monkeypatch):
    """Puts kernels on a fake GPU."""

    class Timer:
        def __init__(self, call, on):
            self.outputs = call.function(call.a, call.w)

        def measure(self):
            return {"us": self.outputs.pop("us")}, self.outputs

    def launch(plan, problem, inputs, name):
        out = jax.jit(reference, static_argnums=0)(problem, inputs)["out"]
        return {"out": -out if plan.scratch_bytes == WRONG else out, "us": plan.scratch_bytes * 1.0}

    monkeypatch.setenv(first_use.SWITCH, "0")
    monkeypatch.setattr(timing, "machine", lambda: timing.Machine("cuda", TARGET, 1, False))
    monkeypatch.setattr(timing, "Timer", Timer)
    monkeypatch.setattr(gpu, "launch", launch)
    return lambda *found: monkeypatch.setattr(select, "KERNELS", found)


def new_process():
    tuning._table.cache_clear()


def test_the_fastest_correct_candidate_is_kept(kernels, capsys):
    second = kernel("second", 80, WRONG, BROKEN, 50)
    kernels(kernel("first", 100), second)
    assert main(["tune", "2,16,64", "--format", "mxfp4"]) == 0
    printed = capsys.readouterr().out
    assert "wrong result" in printed and "no registers left" in printed
    new_process()
    assert tuning.preferred(PROBLEM, TARGET) == "second"
    assert tuning.config_for(second, PROBLEM, TARGET) == 50


def test_noise_does_not_override_the_default(kernels):
    kernels(kernel("first", 100), kernel("second", 99))
    assert main(["tune", "2,16,64", "--format", "mxfp4"]) == 0
    assert tuning.preferred(PROBLEM, TARGET) == "first"


def test_ampere_is_tuned_on_hopper_as_calls_will_find_it(kernels, monkeypatch):
    hopper = TARGETS["sm_90"]
    monkeypatch.setattr(timing, "machine", lambda: timing.Machine("cuda", hopper, 1, False))
    kernels(dataclasses.replace(kernel("ampere_a", 100, 50), family="ampere"))
    assert main(["tune", "2,16,64", "--format", "mxfp4", "--kernel", "ampere"]) == 0
    assert tuning.preferred(PROBLEM, hopper.as_ampere()) == "ampere_a"
    assert tuning.preferred(PROBLEM, hopper) is None


def test_nothing_is_kept_if_nothing_is_right(kernels):
    kernels(kernel("first", WRONG))
    assert main(["tune", "2,16,64", "--format", "mxfp4"]) == 1
    assert tuning.preferred(PROBLEM, TARGET) is None


@pytest.mark.parametrize(
    ("flags", "a", "w", "options"),
    [
        ("2,16,64", (2, 64), (64, 16), {"bias": jnp.ones(16)}),
        ("3,2,16,64 --quantize-a nvfp4", (3, 2, 64), (3, 64, 16), {"quantize_a": "nvfp4"}),
        ("3,2,16,64 --grouped", (2, 64), (3, 64, 16), {"group_sizes": jnp.ones(3, int)}),
    ],
)
def test_calls_find_what_was_tuned_for_them(kernels, flags, a, w, options):
    kernels(kernel("first", 100), second := kernel("second", 50))
    tune.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args([*flags.split(), "--format", "nvfp4"])
    tuning.record(second, 50, tune.problem_of(args, args.shapes[0]), TARGET)
    w = jax.eval_shape(lambda: jax_fp4.quantize(jnp.ones(w), "nvfp4", axis=-2))
    a = jax.ShapeDtypeStruct(a, jnp.bfloat16)
    assert jax_fp4.explain(a, w, target=TARGET.name, **options).kernel == "second"


def test_a_winner_holds_for_one_device_version_and_problem(monkeypatch):
    before = tuning.fingerprint()
    assert tuning.record(kernel("k", 9, 5), 5, PROBLEM, TARGET)
    assert tuning.fingerprint() != before
    assert tuning.preferred(dataclasses.replace(PROBLEM, m=3), TARGET) is None
    assert tuning.preferred(PROBLEM, dataclasses.replace(TARGET, sm_count=56)) is None
    assert tuning.preferred(PROBLEM, dataclasses.replace(TARGET, device="NVIDIA H100")) is None
    assert tuning.config_for(kernel("k", 9, 7), PROBLEM, TARGET) == 9
    monkeypatch.setattr(tuning, "__version__", "another")
    assert tuning.preferred(PROBLEM, TARGET) is None


def test_a_damaged_record_is_ignored_and_rebuilt(empty_cache):
    tuning.record(kernel("k", 9, 5), 5, PROBLEM, TARGET)
    (path,) = empty_cache.rglob("*.tuning*")
    path.write_bytes(path.read_bytes()[:-3])
    new_process()
    assert tuning.config_for(kernel("k", 9, 5), PROBLEM, TARGET) == 9
    tuning.record(kernel("k", 9, 5), 5, PROBLEM, TARGET)
    new_process()
    assert tuning.config_for(kernel("k", 9, 5), PROBLEM, TARGET) == 5


@pytest.mark.gpu
def test_tuning_on_the_device(capsys):
    assert main(["tune", "8,512,1024", "--format", "mxfp4"]) == 0
    assert "wrong" not in capsys.readouterr().out
