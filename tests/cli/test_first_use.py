import dataclasses
import io
import math
import socket
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

from jax_fp4._backend import child as protocol
from jax_fp4._backend import devices, dispatch, first_use, gpu, native, ranks
from jax_fp4._cli import trial
from jax_fp4._reference.matmul import reference
from jax_fp4_kernels import select
from jax_fp4_kernels.core.kernel import Kernel
from jax_fp4_kernels.core.plan import Binary, Launch, LaunchPlan
from jax_fp4_kernels.core.problem import Matmul, Mlp, Operand, Routing, ScaledDot
from jax_fp4_kernels.core.target import TARGETS
from jax_fp4_kernels.vendor import blas
from jax_fp4_kernels.vendor.cublaslt.scaled_dot import SCALED_DOT

TARGET = TARGETS["sm_100"]
PROBLEM = Matmul(1, 4, 24, 96, Operand("bfloat16"), Operand("mxfp4"), "float32")

LAUNCH = f"print({protocol.LAUNCHING!r}, flush=True)"
PASS = f"{LAUNCH}; print('noise'); print({protocol.ANSWER + first_use.PASSED!r})"
WRONG = f"{LAUNCH}; print({protocol.ANSWER + 'wrong result'!r})"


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
        protocol.SHARED.stop()
        monkeypatch.setattr(protocol, "_COMMAND", ("-S", "-c", f"import os, sys, time; {code}"))

    yield does
    protocol.SHARED.stop()


def failure(kernel, problem, target):
    return first_use.failure(kernel, problem, target, None)


def answer(monkeypatch, kernel):
    monkeypatch.setattr(select, "KERNELS", [kernel])
    return trial.answer(protocol.Request("check", kernel.name, PROBLEM, TARGET, None, None))


def test_a_pass_is_kept_for_other_sizes_but_not_other_code(child):
    child(PASS)
    assert failure(kernel(), PROBLEM, TARGET) is None
    child(WRONG)
    assert failure(kernel(), dataclasses.replace(PROBLEM, m=9), TARGET) is None
    assert "wrong result" in failure(kernel(lambda _: b"edited"), PROBLEM, TARGET)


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
    assert verdict in failure(kernel(), PROBLEM, TARGET)
    child(PASS)
    assert verdict in failure(kernel(), PROBLEM, TARGET)


def test_a_child_that_never_launched_is_tried_again_by_the_next_process(child):
    child("sys.exit('the GPU is busy')")
    assert "not tried: exit status 1: the GPU is busy" in failure(kernel(), PROBLEM, TARGET)
    child(PASS)
    assert failure(kernel(), PROBLEM, TARGET) is None


def test_a_child_killed_from_outside_leaves_no_verdict(child):
    child(f"{LAUNCH}; os.kill(os.getpid(), 9)")
    assert "not tried: it was killed" in failure(kernel(), PROBLEM, TARGET)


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
    verdict = answer(monkeypatch, kernel())
    assert error in verdict and verdict.startswith(first_use.NOT_TRIED) != is_verdict


def test_a_new_driver_gets_a_new_trial(child, monkeypatch):
    child(WRONG)
    assert failure(kernel(), PROBLEM, TARGET) is not None
    monkeypatch.setattr(first_use.nvrtc, "driver_version", lambda: 99000)
    child(PASS)
    assert failure(kernel(), PROBLEM, TARGET) is None


def attach(monkeypatch, ordinal):
    device = SimpleNamespace(local_hardware_id=ordinal, client=SimpleNamespace(platform_version=""))
    monkeypatch.setattr(devices, "attached_device", lambda platform: device)


def test_the_child_takes_this_process_s_gpu(child, monkeypatch, tmp_path):
    attach(monkeypatch, 5)
    child(f"open({str(tmp_path / 'request')!r}, 'wb').write(os.read(0, 1 << 16))")
    first_use.check(protocol.SHARED, SCALED_DOT, "no problem", TARGET, None)
    request = (tmp_path / "request").read_bytes()
    monkeypatch.setattr(
        sys, "stdin", SimpleNamespace(buffer=io.BufferedReader(io.BytesIO(request)))
    )
    settings = {}
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    trial.main()
    assert settings == {"jax_platforms": "cuda", "jax_cuda_visible_devices": "5"}


def test_a_pass_of_the_library_holds_for_its_version_and_algorithm(child, monkeypatch):
    def verdict(version, algorithm, code):
        child(code)
        monkeypatch.setattr(native.module, "blas_algorithms", lambda *_: [(version, algorithm)])
        return failure(SCALED_DOT, ScaledDot(8, 8, 8), TARGET)

    attach(monkeypatch, 0)
    assert verdict(130000, b"a", PASS) is None
    assert verdict(130000, b"a", WRONG) is None
    assert "wrong result" in verdict(130000, b"b", WRONG)
    assert "wrong result" in verdict(130100, b"a", WRONG)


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
    assert "the GPU is full" in failure(kernel(), PROBLEM, TARGET)
    child(PASS)
    assert "the GPU is full" in failure(kernel(), PROBLEM, TARGET)

    monkeypatch.setattr(ranks, "published", lambda name: None)
    monkeypatch.setattr(ranks, "agree", lambda *_: first_use.PASSED)  # During this rank's trial.
    child("sys.exit('the GPU is full')")
    assert failure(kernel(), PROBLEM, TARGET) is None
    child(WRONG)
    with pytest.raises(RuntimeError, match="another process of the job has passed it"):
        failure(kernel(), PROBLEM, TARGET)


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
    environment = protocol.environment() | {"JAX_PLATFORMS": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, timeout=120)
    assert printed.split() == [b"None", b"first", b"first"]


def test_one_child_serves_until_it_fails_or_is_idle(child, monkeypatch):
    def ask():
        return first_use.check(protocol.SHARED, kernel(), PROBLEM, TARGET, None)

    reply = f"print({protocol.ANSWER + protocol.TOOK!r} + str(os.getpid()), flush=True)"
    child(f"os.read(0, 1 << 16); {reply}; " * 2 + f"os.read(0, 1 << 16); {LAUNCH}; sys.exit(3)")
    first, second, crash = ask(), ask(), ask()
    monkeypatch.setattr(protocol, "_IDLE_SECONDS", 0)
    third = ask()
    protocol.SHARED._idle.join()
    assert first == second and crash == "exit status 3" and len({first, third, ask()}) == 3


def test_no_check_when_proven_or_not_attached_or_switched_off(child, monkeypatch):
    child(WRONG)
    assert failure(kernel(ran_on=frozenset({"sm_100"})), PROBLEM, TARGET) is None
    assert failure(kernel(), PROBLEM, TARGETS["sm_120"]) is None
    monkeypatch.setenv(first_use.SWITCH, "0")
    assert failure(kernel(), PROBLEM, TARGET) is None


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
    verdict = answer(monkeypatch, kernel())
    assert verdict.startswith("wrong result" if wrong_weights else first_use.PASSED)


def test_the_child_shrinks_only_what_leaves_the_code_alone():
    large = dataclasses.replace(PROBLEM, m=5000, n=50_000, k=8192)
    by_m = kernel(lambda problem: b"many" if problem.m > 4096 else b"few")
    assert trial.smaller(by_m, large, TARGET, None) == dataclasses.replace(large, n=1872)


def test_parts_and_layers_are_shrunk_too():
    parts = dataclasses.replace(PROBLEM, n=5120, parts=(4096, 1000, 24))
    assert trial.smaller(kernel(), parts, TARGET, None).parts == (1024, 1000, 24)
    rows = dataclasses.replace(PROBLEM, m=3 * 5000, grouped=True)
    layer = Mlp(rows, dataclasses.replace(rows, k=24), Routing(1, 3, "float32"))
    cut = trial.smaller(kernel(), layer, TARGET, None)
    assert cut.tokens == 1928 and cut.down.m == 3 * 1928


def test_the_real_child_starts_and_answers():
    verdict = first_use.check(protocol.Child(), select.KERNELS[0], "no problem", TARGET, None)
    assert verdict.startswith("not tried: ") and "Error" in verdict and "exit" not in verdict
