import dataclasses
import io
import math
import socket
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from jax_fp4._backend import devices, dispatch, first_use, gpu, native, ranks, trial
from jax_fp4._reference.matmul import reference
from jax_fp4_kernels import select
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import Binary, Launch, LaunchPlan
from jax_fp4_kernels.core.problem import Matmul, Operand, ScaledDot
from jax_fp4_kernels.core.target import TARGETS
from jax_fp4_kernels.vendor import blas
from jax_fp4_kernels.vendor.cublaslt.scaled_dot import SCALED_DOT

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


def test_a_child_killed_from_outside_leaves_no_verdict(child):
    child(f"{LAUNCH}; os.kill(os.getpid(), 9)")
    assert "not tried: it was killed" in first_use.failure(kernel(), PROBLEM, TARGET)


@pytest.mark.parametrize(
    ("error", "is_verdict"),
    [
        ("cuModuleLoadData failed with CUDA_ERROR_OUT_OF_MEMORY (2)", False),
        ("hipModuleLoadData failed with hipErrorNoBinaryForGpu (209)", False),
        ("cublasLtCreate failed (3): the resource allocation failed", False),
        ("cuLaunchKernelEx for k failed with CUDA_ERROR_OUT_OF_MEMORY (2)", False),
        ("CUDA_ERROR_ILLEGAL_ADDRESS", True),
    ],
)
def test_a_full_gpu_is_no_verdict(monkeypatch, error, is_verdict):
    def mismatch(*_):
        raise RuntimeError(error)

    monkeypatch.setattr(trial, "Sample", lambda _: SimpleNamespace(inputs={}, mismatch=mismatch))
    monkeypatch.setattr(gpu, "launch", lambda *_: {})
    verdict = trial._verdict(kernel(), PROBLEM, TARGET, None)
    assert error in verdict and verdict.startswith(first_use.NOT_TRIED) != is_verdict


def test_a_new_driver_gets_a_new_trial(child, monkeypatch):
    child(WRONG)
    assert first_use.failure(kernel(), PROBLEM, TARGET) is not None
    monkeypatch.setattr(first_use.nvrtc, "driver_version", lambda: 99000)
    child(PASS)
    assert first_use.failure(kernel(), PROBLEM, TARGET) is None


def attach(monkeypatch, ordinal):
    device = SimpleNamespace(local_hardware_id=ordinal, client=SimpleNamespace(platform_version=""))
    monkeypatch.setattr(devices, "attached_device", lambda platform: device)


def test_the_child_takes_this_process_s_gpu(child, monkeypatch, tmp_path):
    attach(monkeypatch, 5)
    child(f"open({str(tmp_path / 'request')!r}, 'wb').write(sys.stdin.buffer.read())")
    first_use.try_in_child(SCALED_DOT, TARGET, [("no problem", None)])
    request = (tmp_path / "request").read_bytes()
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(request)))
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    trial.main()
    assert settings == {"jax_platforms": "cuda", "jax_cuda_visible_devices": "5"}


def test_a_pass_of_the_library_holds_for_its_version_and_algorithm(child, monkeypatch):
    def failure(version, algorithm, code):
        child(code)
        monkeypatch.setattr(native.module, "blas_algorithms", lambda *_: [(version, algorithm)])
        return first_use.failure(SCALED_DOT, ScaledDot(8, 8, 8), TARGET)

    attach(monkeypatch, 0)
    assert failure(130000, b"a", PASS) is None
    assert failure(130000, b"a", WRONG) is None
    assert "wrong result" in failure(130000, b"b", WRONG)
    assert "wrong result" in failure(130100, b"a", WRONG)


def test_the_next_kernel_serves_when_the_library_has_no_algorithm(child, monkeypatch):
    def refuse(*_):
        raise RuntimeError("cuBLASLt has no bfloat16 algorithm")

    attach(monkeypatch, 0)
    monkeypatch.setenv(first_use.SWITCH, "0")
    monkeypatch.setattr(native.module, "blas_algorithms", refuse)
    problem = dataclasses.replace(PROBLEM, m=4096, n=4096, k=4096)
    monkeypatch.setattr(select, "KERNELS", (*blas.KERNELS, kernel(cost=lambda *_: math.inf)))
    choice = dispatch.choose([[problem]], "cuda", TARGET, None)
    assert choice.kernel.name == "new" and "no bfloat16 algorithm" in choice.warning


def test_every_rank_takes_the_first_verdict_of_the_job(child, monkeypatch):
    job = {}
    monkeypatch.setattr(ranks, "published", job.get)
    monkeypatch.setattr(ranks, "agree", job.setdefault)
    child("sys.exit('the GPU is full')")
    assert "the GPU is full" in first_use.failure(kernel(), PROBLEM, TARGET)
    child(PASS)
    assert "the GPU is full" in first_use.failure(kernel(), PROBLEM, TARGET)

    monkeypatch.setattr(ranks, "published", lambda name: None)
    monkeypatch.setattr(ranks, "agree", lambda *_: first_use.PASSED)  # During this rank's trial.
    child("sys.exit('the GPU is full')")
    assert first_use.failure(kernel(), PROBLEM, TARGET) is None
    child(WRONG)
    with pytest.raises(RuntimeError, match="another process of the job has passed it"):
        first_use.failure(kernel(), PROBLEM, TARGET)


def test_the_first_value_stands_in_jax_s_own_store():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    code = f"""
import jax
from jax_fp4._backend import ranks
jax.distributed.initialize(
    {address!r}, 1, 0, coordinator_bind_address={address!r}, cluster_detection_method="deactivate"
)
print(ranks.published("a"), ranks.agree("a", "first"), ranks.agree("a", "second"))
"""
    environment = first_use.child_environment() | {"JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, timeout=120)
    assert printed.split() == [b"None", b"first", b"first"]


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
