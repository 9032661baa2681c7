"""The launcher on an NVIDIA GPU, with the kernels of probes.cu."""

import dataclasses
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest

from jax_fp4._backend import devices, gpu, native
from jax_fp4_kernels.core.nvrtc import compile_cuda
from jax_fp4_kernels.core.plan import (
    BlasMatmul,
    Launch,
    LaunchPlan,
    Memset,
    Pointer,
    Strided,
    TensorMap,
    f32,
    i32,
    i64,
)
from jax_fp4_kernels.core.problem import Buffer
from jax_fp4_kernels.core.target import TARGETS
from launcher.launcher_samples import Buffers, heap_bytes, one_call_each

pytestmark = pytest.mark.gpu
VECTORS = Buffers((Buffer("x", "float32", (1024,)),), (Buffer("out", "float32", (1024,)),))
X = np.random.default_rng(0).integers(1, 1000, 1024).astype(np.float32)
IN, OUT, SCRATCH = Pointer("x"), Pointer("out"), Pointer("scratch")


@pytest.fixture(scope="module")
def target():
    return devices.attached_target("cuda") or pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def hopper(target):
    if target.name != "sm_90":
        pytest.skip("needs a Hopper GPU")


def probes(target, **macros):
    return compile_cuda(str(Path(__file__).with_name("probes.cu")), target, macros)


def affine(binary, source=IN, to=OUT, factor=2, offset=1, count=1024, sleeps=0, **options):
    arguments = (source, i32(count), to, f32(factor), i64(offset), i32(sleeps))
    return Launch(binary, "affine", (8, 1, 1), 128, arguments, **options)


def call(*steps, scratch=0):
    return lambda x: gpu.launch(LaunchPlan(steps, scratch), VECTORS, {"x": x}, "probe")["out"]


def modules_settle_at(count):
    """XLA frees a program on a thread of its own, some time after the program has run."""
    for _ in range(100):
        jax.clear_caches()
        gc.collect()
        if native.module.loaded_modules() <= count:
            return True
        time.sleep(0.05)
    return False


def test_steps_run_in_order_through_scratch(target):
    first = affine(probes(target), to=SCRATCH, offset=-3)
    second = affine(probes(target), SCRATCH, Pointer("out", 16), factor=0.5, count=1000)
    result = jax.jit(call(Memset(OUT, 4096, 0x3F), first, second, scratch=4096))(X)
    expected = np.full(4096, 0x3F, np.uint8).view(np.float32)
    expected[4:1004] = (X[:1000] * 2 - 3) / 2 + 1
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("graphs", [True, False])
def test_replays_follow_new_buffers_with_dependent_launches(target, hopper, graphs):
    slow = affine(probes(target), to=SCRATCH, factor=1, sleeps=20, dependent=True)
    layer = call(
        Memset(OUT, 4096), slow, affine(probes(target), SCRATCH, dependent=True), scratch=4096
    )

    def model(x):
        for _ in range(8):
            x = layer(x) - 3
        return x

    options = {} if graphs else {"xla_gpu_enable_command_buffer": ""}
    function = jax.jit(model, compiler_options=options)
    inputs = [jax.device_put(X + i) for i in range(6)]
    for i, result in enumerate([function(x) for x in inputs]):
        np.testing.assert_array_equal(result, (X + i) * 256)


def test_all_of_shared_memory(target):
    arguments = (IN, OUT, i32(target.shared_bytes // 4 - 1024))
    launch = Launch(
        probes(target), "reverse_through_shared", (1, 1, 1), 1024, arguments, target.shared_bytes
    )
    np.testing.assert_array_equal(jax.jit(call(launch))(X), X[::-1])


@pytest.mark.parametrize(("width", "height"), [(2, 1), (2, 4), (16, 1)])
def test_clusters(target, hopper, width, height):
    launch = Launch(probes(target), "cluster_rank", (32, 32, 1), 1, (OUT,), 0, (width, height, 1))
    y, x = np.divmod(np.arange(1024), 32)
    expected = width * height * 100 + y % height * width + x % width
    np.testing.assert_array_equal(jax.jit(call(launch))(X), expected)


@pytest.mark.parametrize(("itemsize", "swizzle"), [(4, 0), (2, 128), (1, 128)])
def test_tensor_maps_clip_and_swizzle(target, hopper, itemsize, swizzle):
    per_float = 4 // itemsize
    tensor = TensorMap(
        Pointer("x", 16), itemsize, (36 * per_float, 20), (160,), (32 * per_float, 32), swizzle
    )
    arguments = (OUT, tensor, i32(8 * per_float), i32(3))
    function = jax.jit(call(Launch(probes(target), "copy_box", (1, 1, 1), 1024, arguments)))
    expected = np.zeros((32, 32), np.float32)
    expected[:17, :28] = X[4:804].reshape(20, 40)[3:, 8:36]
    if swizzle:  # The 16-byte pieces of a row are permuted by the row's number.
        rows, pieces = np.ogrid[:32, :8]
        expected = expected.reshape(32, 8, 4)[rows, pieces ^ rows % 8]
    np.testing.assert_array_equal(function(X), expected.ravel())


def test_threads_and_devices_at_once(target):
    binary = probes(target, UNIQUE="threads")

    def work(n):
        function = jax.jit(call(affine(binary, offset=n)))
        x = jax.device_put(X, jax.local_devices()[n % jax.local_device_count()])
        for result in [function(x) for _ in range(50)]:
            np.testing.assert_array_equal(result, X * 2 + n)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(16)))


def test_a_program_dropped_while_it_runs_finishes_and_is_then_unloaded(target):
    modules_settle_at(0)
    before = native.module.loaded_modules()
    result = jax.jit(call(affine(probes(target), sleeps=300_000)))(X)
    jax.clear_caches()
    np.testing.assert_array_equal(result, X * 2 + 1)
    assert modules_settle_at(before)


def test_driver_failures_are_exceptions_and_leave_the_device_usable(target):
    binary = probes(target)
    other = TARGETS["sm_90" if target.name.startswith("sm_8") else "sm_80"]
    unnamed = affine(dataclasses.replace(binary, assembly=""))
    for step, message in (
        (affine(probes(other)), "lowered for another GPU"),
        (dataclasses.replace(unnamed, symbol="absent"), "cuModuleGetFunction for absent"),
        (affine(binary, shared_bytes=1 << 20), "shared memory failed with CUDA_ERROR"),
    ):
        with pytest.raises(Exception, match=f"jax_fp4 kernel probe: .*{message}"):
            jax.jit(call(step))(X).block_until_ready()
    np.testing.assert_array_equal(jax.jit(call(affine(binary)))(X), X * 2 + 1)


def test_an_exported_program_runs(target):
    stored = jax.export.export(jax.jit(call(affine(probes(target)))))(X).serialize()
    np.testing.assert_array_equal(jax.export.deserialize(stored).call(X), X * 2 + 1)


@pytest.mark.parametrize("out_dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("scaled", [None, "alpha", "rows"])
def test_cublas_multiplies_a_batch_of_fp8(hopper, scaled, out_dtype):
    rng = np.random.default_rng(1)
    batch, m, n, k = 3, 20, 48, 80
    a, b = rng.integers(-4, 5, (batch, m, k)), rng.integers(-4, 5, (n, k))
    factors = {"alpha": (batch, 1, 1), "a_scales": (batch, m, 1), "b_scales": (n,)}
    inputs = {name: 2 ** rng.uniform(-2, 2, shape).round() for name, shape in factors.items()}
    inputs = {name: value.astype(np.float32) for name, value in inputs.items()}
    inputs["a"], inputs["b"] = (v.astype(ml_dtypes.float8_e4m3fn).view(np.uint8) for v in (a, b))
    out = Buffer("out", out_dtype, (batch, m, n))
    problem = Buffers(
        tuple(Buffer(key, v.dtype.name, v.shape) for key, v in inputs.items()), (out,)
    )

    def strided(name):
        return Strided(Pointer(name), inputs[name][0].nbytes * (inputs[name].ndim == 3))

    used = {None: [], "alpha": ["alpha"], "rows": ["a_scales", "b_scales"]}[scaled]
    step = BlasMatmul(
        *(batch, m, n, k, "fp8", out_dtype, strided("a"), strided("b")),
        *(Strided(OUT, out.nbytes // batch), SCRATCH, 1 << 22),
        **{name: strided(name) for name in used},
    )
    plan = LaunchPlan(
        (Memset(OUT, out.nbytes, 0xFF), step), 1 << 22
    )  # NaN must not leak in through C.
    function = jax.jit(
        lambda given: gpu.launch(plan, problem, given, "probe")["out"],
        compiler_options={"xla_gpu_graph_min_graph_size": 1},
    )
    expected = (a @ b.T).astype(np.float32)
    for name in used:
        expected = expected * inputs[name]
    for _ in range(3):
        np.testing.assert_array_equal(function(inputs), expected.astype(out_dtype))


def test_100_000_calls_of_1_000_plans_leak_nothing(target):
    modules_settle_at(0)
    modules, x = native.module.loaded_modules(), jax.device_put(X)
    function = one_call_each(
        [LaunchPlan((affine(probes(target), count=m + 1),)) for m in range(1000)]
    )

    def usage(function, runs):
        for _ in range(runs):
            function(x).block_until_ready()
        return heap_bytes(), x.device.memory_stats()["bytes_in_use"]

    before, after = usage(function, 20), usage(function, 100)
    assert after[0] - before[0] < 1_600_000  # The smallest allocation in each call is 3.2 MB.
    assert after[1] - before[1] < 100_000  # A result or two may not have been freed yet.
    assert native.module.loaded_modules() <= modules + 1
    del function
    assert modules_settle_at(modules)
