"""The built handlers, run by XLA against driver_double.cc. test_drivers.py starts this file in a
process of its own, where the double is loaded under the names of the real libraries."""

import ctypes
import dataclasses
import gc
import json
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fp4._backend import gpu, native
from jax_fp4_kernels.core.encoding import _ptx_parameter_sizes, encode
from jax_fp4_kernels.core.plan import NULL, LaunchPlan, Memset, Pointer, Strided, f32, i32
from jax_fp4_kernels.core.problem import Epilogue, Matmul, Operand
from jax_fp4_kernels.core.target import TARGETS as GPUS
from jax_fp4_kernels.triton import GEMM, compiler, matmul, tiles
from launcher.launcher_samples import (
    BUFFERS,
    DENSE,
    EVERYTHING,
    GROUPED,
    binary,
    heap_bytes,
    one_call_each,
    simple,
)

double = ctypes.CDLL("libcuda.so.1")
double.double_take_calls.restype = ctypes.c_char_p
X = jnp.arange(1024, dtype=jnp.float32)
TARGETS = {"cuda": native.GPU_LAUNCH, "rocm": "launch_on_hip"}


@pytest.fixture(scope="module", autouse=True)
def register_on_cpu():
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    for vendor, (platform, target) in enumerate(TARGETS.items()):
        state, stages = native.module.launcher(platform)
        real = [ctypes.c_void_p(unwrap(stages[s], None)) for s in ("initialize", "execute")]
        double.double_wrap(vendor, *real)
        execute = jax.ffi.pycapsule(getattr(double, f"double_execute_{platform}"))
        jax.ffi.register_ffi_type(platform, state)
        jax.ffi.register_ffi_target(
            target, {"instantiate": stages["instantiate"], "execute": execute}
        )


@pytest.fixture(autouse=True)
def nothing_outlives_its_programs():
    calls()
    yield
    double.double_fail(b"")
    double.double_use_stream(1)
    double.double_record(1)
    double.double_declare(b"")
    double.double_install(130201, 90, 0, 0, 0)
    forget_programs()
    assert double.double_live_objects() == native.module.loaded_modules() == 0


@pytest.fixture(params=TARGETS)
def platform(request, monkeypatch):
    monkeypatch.setattr(native, "GPU_LAUNCH", TARGETS[request.param])
    return request.param


def forget_programs():
    jax.clear_caches()
    if native.module.loaded_modules() or double.double_live_objects():
        gc.collect()


def calls(*names):
    """The calls since the last query, as [name, current device, capturing, *arguments]."""
    starts = tuple(f'["{name}"'.encode() for name in names) or b""
    lines = double.double_take_calls().split(b"\n")
    return [json.loads(line) for line in lines if line and line.startswith(starts)]


def program(*steps, scratch=0):
    plan = LaunchPlan(steps, scratch)
    return jax.jit(lambda x: gpu.launch(plan, BUFFERS, {"x": x}, "sample")["out"])


def run(function):
    return function(X).block_until_ready()


def raw(results=((4096,),), operands=(X,), **attributes):
    """A call that skips the checks in Python, as an exported program does."""
    shapes = [jax.ShapeDtypeStruct(shape, jnp.uint8) for shape in results]
    call = jax.ffi.ffi_call(native.GPU_LAUNCH, shapes)
    return jax.block_until_ready(jax.jit(lambda *a: call(*a, **attributes))(*operands))


def test_the_stored_version_1_plan_makes_these_driver_calls():
    out, scratch = raw(
        [(4096,), (2048,)],
        kernel="stored",
        plan=bytes.fromhex(Path(__file__).with_name("plan_v1.hex").read_text()),
        binary0=binary(tag="first").image,
        binary1=binary(tag="second").image,
    )
    x, o, s = (array.unsafe_buffer_pointer() for array in (X, out, scratch))

    def matmul(entry):  # cuBLASLt's A is our b.
        scales = {"17": x + 2048, "18": x + 1024 + 512 * entry, "31": 1, "32": 1}
        return [
            *("lt_matmul", 1, 1, {"100": 68, "101": 0, "2": 1, "3": 1, **scales}),
            *(struct.pack("<f", 1 + entry).hex(), "00000000"),
            *(x + 256, {"0": 33, "2": 32, "3": 8, "4": 32}),
            *(x + 16 + 64 * entry, {"0": 33, "2": 32, "3": 4, "4": 32}),
            *(o + 1024 + 64 * entry, {"0": 2, "2": 8, "3": 4, "4": 8}),
            *(77, (s + 16 + 512) // 256 * 256, 1488),
        ]

    first = struct.pack("<QiQqf", x + 64, -2, 0, 1 << 40, 1.5).hex()
    second = struct.pack("<Q", o).hex() + "ee" * 10 + "ce" + "ee" * 117  # Bit 85 is cleared.
    assert [call for call in calls() if call[0] != "unload"] == [
        ["load", 1, 0, "first"],
        ["find", 1, 0, "k_8_4_8_8_4"],
        ["allow", 1, 0, 8, 100_000],
        ["load", 1, 0, "second"],
        ["find", 1, 0, "k_8_128"],
        ["allow", 1, 0, 14, 1],
        ["lt_handle", 1, 0],
        ["lt_heuristic", 1, 0, {"1": 1488, "3": 2, "5": 16, "6": 16, "7": 16, "8": 16}],
        ["fill", 1, 1, o + 16, 7, 100, 1],
        ["launch", 1, 1, "k_8_4_8_8_4", [3, 2, 1, 128, 1, 1, 100_000], 1, first, []],
        ["tensor_map", 1, 1, 1, x + 16, [64, 8], [256], [32, 4], [1, 1], 0, 2, 3, 0],
        ["launch", 1, 1, "k_8_128", [32, 3, 1, 256, 1, 1, 0], 1, second, [4, 16, 1, 1, 6, 1, 0, 0]],
        ["fill", 1, 1, s + 16, 0, 4, 1],
        matmul(0),
        matmul(1),
    ]


def test_cublas_without_scales_or_alpha_uses_constants_on_the_host():
    none = {"a_scales": Strided(), "b_scales": Strided(), "alpha": Strided()}
    step = dataclasses.replace(EVERYTHING.steps[-1], batch=1, dtype="fp8", **none)
    function = program(step, scratch=2048)
    run(function), run(function)
    heuristic, *matmuls = calls("lt_heuristic", "lt_matmul", "fill")
    assert heuristic[0] == "lt_heuristic" and len(matmuls) == 2
    assert matmuls[0][3:6] == [
        {"100": 68, "101": 0, "3": 1},
        struct.pack("<f", 1).hex(),
        "00000000",
    ]
    assert matmuls[0][7]["0"] == 28


def test_cublas_takes_bfloat16_weights_untransposed():
    none = {"a_scales": Strided(), "b_scales": Strided()}
    sizes = {"batch": 1, "m": 2, "n": 16, "k": 8, "b_transposed": True}
    run(
        program(
            dataclasses.replace(EVERYTHING.steps[-1], dtype="bfloat16", **sizes, **none),
            scratch=2048,
        )
    )
    (matmul,) = calls("lt_matmul")
    assert "3" not in matmul[3]  # The attribute that transposes cuBLASLt's A, which is our `b`.
    assert matmul[7] == {"0": 14, "2": 16, "3": 8, "4": 16}  # Type, rows, columns and pitch.
    assert matmul[9] == {"0": 14, "2": 8, "3": 2, "4": 8}


def test_a_dense_step_gives_each_library_its_own_constants(platform):
    out = run(program(DENSE, scratch=2048)).unsafe_buffer_pointer()
    x = X.unsafe_buffer_pointer()
    (matmul,) = calls("lt_matmul", "fill")
    # The compute type, then: transpose A, the pointer mode, the epilogue and its bias.
    assert (
        matmul[3]
        == {
            "cuda": {"100": 68, "101": 0, "3": 1, "2": 4, "7": 4, "8": x + 1024},
            "rocm": {"100": 2, "101": 0, "0": 112, "13": 4, "2": 4, "3": x + 1024},
        }[platform]
    )
    assert matmul[4:12] == [
        *(struct.pack("<f", 4).hex(), "00000000"),
        *(x + 512, {"0": 2, "2": 8, "3": 16, "4": 8}),
        *(x + 256, {"0": 2, "2": 8, "3": 2, "4": 8}),
        *(out + 32, {"0": 2, "2": 16, "3": 2, "4": 40}),
    ]


def test_cublas_gets_each_array_of_a_table_of_groups():
    double.double_install(130801, 100, 0, 0, 0)
    run(program(GROUPED, scratch=2048))
    heuristic, fill, matmul = calls("lt_heuristic", "fill", "lt_matmul")
    table = X.unsafe_buffer_pointer() + 2048
    a, b, out, a_scales, b_scales, alpha, beta = (table + 64 * i for i in range(7))
    m, n, k = (table + 448 + 32 * i for i in range(3))
    assert [heuristic[3][key] for key in ("14", "15", "13")] == [8, 3, 32] and fill[0] == "fill"
    scales = {"17": b_scales, "18": a_scales, "31": 1, "32": 1}
    assert matmul[3] == {"100": 68, "101": 0, "3": 1, "2": 1, "39": 1, "40": 1} | scales
    # The double records the first word at each of these two addresses. X holds its own indices.
    assert matmul[4:6] == [struct.pack("<f", (at - table + 2048) / 4).hex() for at in (alpha, beta)]
    assert matmul[6:12] == [
        *(b, {"0": 33, "5": 5, "9": k, "10": n, "11": k}),
        *(a, {"0": 33, "5": 5, "9": k, "10": m, "11": k}),
        *(out, {"0": 14, "5": 5, "9": n, "10": m, "11": n}),
    ]


@pytest.mark.parametrize(
    ("version", "message"), [(130300, "no grouped NVFP4"), (130700, "6798616"), (130800, "6798616")]
)
def test_groups_are_refused_by_a_library_that_lacks_them_or_gets_them_wrong(version, message):
    double.double_install(version, 100, 0, 0, 0)
    with pytest.raises(Exception, match=rf"{message}.*Install cuBLAS 13\.8\.1"):
        run(program(GROUPED, scratch=2048))
    assert calls("lt_matmul") == []


def test_hipblaslt_gets_mxfp4_scales_and_a_handle_for_the_stream(monkeypatch):
    monkeypatch.setattr(native, "GPU_LAUNCH", TARGETS["rocm"])
    double.double_use_stream(7)
    step = dataclasses.replace(EVERYTHING.steps[-1], batch=1, dtype="mxfp4", alpha=Strided())
    run(program(step, scratch=2048))
    *handles, matmul = calls("lt_handle", "lt_matmul")
    x = X.unsafe_buffer_pointer()
    assert matmul[3] == {
        "100": 2,
        "101": 0,
        "0": 112,
        "5": x + 2048,
        "6": x + 1024,
        "31": 2,
        "32": 2,
    }
    assert matmul[7]["0"] == 33 and handles == [["lt_handle", 7, 0]] * 2


def test_the_algorithm_can_be_asked_for_without_a_launch(platform):
    plan = encode(LaunchPlan((DENSE,), 2048), BUFFERS.inputs, BUFFERS.outputs).plan
    ((version, algorithm),) = native.module.blas_algorithms(platform, 3, plan)
    assert (version, algorithm[0]) == ({"cuda": 130201, "rocm": 100000}[platform], 77)
    assert [call[:2] for call in calls()] == [["lt_handle", 3], ["lt_heuristic", 3]]


def test_hip_gets_one_block_with_each_argument_aligned(monkeypatch):
    monkeypatch.setattr(native, "GPU_LAUNCH", TARGETS["rocm"])
    arguments = (i32(5), Pointer("x", 4), f32(2), i32(6), NULL, i32(7))
    launch = simple("rocm", grid=(4, 5, 6), arguments=arguments, shared_bytes=65536)
    out = run(program(Memset(Pointer("out"), 4096, 9), launch))
    block = struct.pack("<i4xQfiQi4x", 5, X.unsafe_buffer_pointer() + 4, 2, 6, 0, 7).hex()
    assert calls("launch") == [["launch", 1, 1, "k_8", [4, 5, 6, 32, 1, 1, 65536], 1, block, []]]
    np.testing.assert_array_equal(out, 9)


def test_a_binary_is_loaded_once_a_device_and_unloaded_with_its_last_program(platform):
    functions = [program(simple(platform, grid=(n, 1, 1))) for n in (1, 2)]
    for device in (1, 2, 1, 2):
        double.double_use_stream(device)
        for function in functions:
            run(function)
    assert calls("load") == [["load", 1, 0, "code"], ["load", 2, 0, "code"]]
    kept = functions[0].lower(X).compile()
    run(kept)
    del functions, function
    forget_programs()
    assert calls("load", "unload") == []
    del kept
    forget_programs()
    assert calls() == [["unload", 1, 0, 1], ["unload", 2, 0, 2]]


def test_a_shared_kernel_keeps_the_most_shared_memory_that_any_plan_needs():
    run(program(*(simple(shared_bytes=n) for n in (60_000, 90_000, 70_000))))
    assert [call[3:] for call in calls("allow")] == [[8, 60_000], [8, 90_000]]


def test_a_launch_behind_a_memset_does_not_start_early():
    run(program(Memset(Pointer("out"), 4), simple(dependent=True), simple(dependent=True)))
    assert [call[-1] for call in calls("launch")] == [[], [6, 1, 0, 0]]


def test_threads_that_start_together_share_one_load(platform):
    compiled = [program(simple(platform, grid=(n, 1, 1))).lower(X).compile() for n in (1, 2)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, compiled * 100))
    names = [call[0] for call in calls()]
    assert names.count("load") == 1 and names.count("launch") == 200


@pytest.mark.parametrize("call", ["load", "find", "launch", "fill"])
def test_a_driver_failure_is_an_exception_and_the_next_call_works(platform, call):
    function = program(Memset(Pointer("out"), 4096, 3), simple(platform))
    double.double_fail(call.encode())
    with pytest.raises(Exception, match=r"jax_fp4 kernel sample: (cu|hip).* DOUBLE_ERROR .*told"):
        run(function)
    double.double_fail(b"")
    np.testing.assert_array_equal(run(function), 3)


def test_cublas_with_no_algorithm_names_the_problem():
    double.double_fail(b"lt_heuristic")
    with pytest.raises(Exception, match="no NVFP4 algorithm on this GPU for M=4, N=8, K=32"):
        run(program(EVERYTHING.steps[-1], scratch=2048))


@pytest.mark.parametrize(
    ("version", "capability", "dtype", "split_k", "stages", "is_faulty"),
    [
        # 6580689: three parts do not divide K, and two do.
        (120603, 90, "float16", 3, 0, True),
        (130700, 90, "float16", 3, 0, True),
        (130700, 90, "float16", 2, 0, False),
        (120602, 90, "float16", 3, 0, False),
        (130800, 90, "float16", 3, 0, False),
        # CUB-10573 was fixed in a patch, and was still in the next minor version.
        (130500, 103, "nvfp4", 1, 38, False),
        (130501, 103, "nvfp4", 1, 38, True),
        (130602, 103, "nvfp4", 1, 38, False),
        (130700, 107, "nvfp4", 1, 38, True),
        (130700, 103, "nvfp4", 1, 37, False),
        (130800, 103, "nvfp4", 1, 38, False),
        # 5807900 concerns tensor memory, which Hopper lacks.
        (120901, 100, "float16", 1, 0, True),
        (120902, 100, "float16", 1, 0, False),
        (130002, 110, "float16", 1, 0, True),
        (130201, 90, "float16", 1, 0, False),
        (130300, 100, "float16", 1, 0, False),
    ],
)
def test_algorithms_with_known_faults_are_skipped(
    version, capability, dtype, split_k, stages, is_faulty
):
    double.double_install(version, capability, 66, split_k, stages)
    run(program(EVERYTHING.steps[-1] if dtype == "nvfp4" else DENSE, scratch=2048))
    assert {call[12] for call in calls("lt_matmul")} == {77 if is_faulty else 66}


def test_a_fault_in_every_algorithm_is_an_error():
    double.double_install(130202, 103, 0, 0, 0)
    with pytest.raises(Exception, match=r"N=8.*wrong results.*CUB-9577.*Install cuBLAS 13\.8"):
        run(program(EVERYTHING.steps[-1], scratch=2048))
    assert calls("lt_matmul") == []


SIMPLE = encode(LaunchPlan((simple(),)), BUFFERS.inputs, BUFFERS.outputs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"operands": (X[:512],)}, "`x` must have 4096 bytes, got 2048"),
        ({"results": [(4097,)]}, "`out` must have 4096 bytes, got 4097"),
        ({"operands": (X, X)}, "the plan has 1 inputs and 1 outputs, but the call has 2 and 1"),
        ({"plan": None}, "no string attribute `plan`"),
        ({"plan": np.int32(1)}, "no string attribute `plan`"),
        ({"plan": SIMPLE.plan[:-3]}, "cut short"),
        ({"plan": b"JFP4PLAN\5" + SIMPLE.plan[9:]}, "version 5, .* Upgrade jax_fp4"),
        ({"binary0": None}, "needs 1 binaries, got 0"),
        ({"binary0": b"text"}, "not a cubin"),
        ({"binary0": binary("rocm").image}, "lowered for an AMD GPU"),
    ],
)
def test_the_handler_refuses_a_call_that_differs_from_its_plan(changes, message):
    call = {"kernel": "sample", "plan": SIMPLE.plan, "binary0": SIMPLE.images[0], **changes}
    with pytest.raises(Exception, match=f"jax_fp4 kernel sample: .*{message}"):
        raw(**{key: value for key, value in call.items() if value is not None})
    assert calls("launch") == []


def test_hip_refuses_what_only_cuda_has(monkeypatch):
    monkeypatch.setattr(native, "GPU_LAUNCH", TARGETS["rocm"])
    for step, feature in (
        (simple("rocm", grid=(2, 1, 1), cluster=(2, 1, 1)), "clusters"),
        (simple("rocm", arguments=EVERYTHING.steps[2].arguments), "tensor maps"),
        (EVERYTHING.steps[-1], "cuBLASLt"),
    ):
        with pytest.raises(Exception, match=f"the plan uses {feature}"):
            run(program(step, scratch=2048))


def test_an_exported_program_runs_without_disabled_checks():
    pytest.importorskip("flatbuffers")
    stored = jax.export.export(program(Memset(Pointer("out"), 4096, 5), simple()))(X).serialize()
    np.testing.assert_array_equal(run(jax.export.deserialize(stored).call), 5)
    assert len(calls("launch")) == 1


@pytest.mark.parametrize(
    ("name", "a", "b", "block_m"),
    [
        ("sm_100", Operand("nvfp4"), "nvfp4", 32),
        ("sm_100", Operand("mxfp4", "blocked"), "mxfp4", 256),
        ("sm_100", Operand("fp8", global_scale="row"), "mxfp4", 128),
        ("sm_100", Operand("bfloat16"), "nvfp4", 64),
        ("sm_120", Operand("nvfp4", "blocked"), "nvfp4", 128),
    ],
)
def test_a_blackwell_gemm_is_launched_as_triton_launches_it(monkeypatch, name, a, b, block_m):
    triton = pytest.importorskip("triton", minversion="3.9")
    from triton.backends.nvidia import driver
    from triton.tools.tensor_descriptor import TensorDescriptor

    p = Matmul(1, 300, 392, 512, a, Operand(b, "blocked"), "bfloat16", Epilogue("float32"))
    p = dataclasses.replace(p, parts=(256, 136) if block_m == 128 else ())
    (config,) = (c for c in tiles.all_tiles(p, GPUS[name]) if c.block_m == block_m)
    asked = {}

    def launch(function, target, programs, arguments, *rest, **options):
        asked.update(programs=programs, arguments=arguments)
        return compiler.launch(function, target, programs, arguments, *rest, **options)

    def compile_variant(variant, target):
        asked.update(kernel=compiler.compile_with_triton(variant, target), variant=variant)
        with monkeypatch.context() as patch:
            patch.setattr(compiler, "compile_with_triton", lambda *_: asked["kernel"])
            return compiler._compile(variant, target)

    monkeypatch.setattr(matmul, "launch", launch)
    monkeypatch.setattr(compiler, "compile_variant", compile_variant)
    plan = GEMM.plan(p, GPUS[name], config)
    sizes = _ptx_parameter_sizes(plan.steps[0].binary.assembly, "gemm")
    double.double_declare("_".join(map(str, ("k", *sizes))).encode())
    arrays = {x.name: jnp.zeros(x.shape, x.dtype) for x in p.inputs}
    arrays |= jax.block_until_ready(jax.jit(lambda x: gpu.launch(plan, p, x, "gemm"))(arrays))
    ours = calls("tensor_map", "launch")

    def given(value):
        if isinstance(value, tuple):
            return tuple(map(given, value))
        if not hasattr(value, "pointer"):
            return getattr(value, "value", value)
        buffer, offset = value.pointer.buffer, value.pointer.offset
        address = arrays[buffer].unsafe_buffer_pointer() + offset if buffer else 0
        if not isinstance(value, compiler.Descriptor):
            return address
        dtype = triton.language.bfloat16 if value.dtype == "bfloat16" else triton.language.uint8
        base = SimpleNamespace(data_ptr=lambda: address, dtype=dtype)
        strides = list(np.empty(value.shape, np.uint8).strides)
        return TensorDescriptor(base, list(value.shape), strides, list(value.block))

    kernel, module, function = asked["kernel"], ctypes.c_void_p(), ctypes.c_void_p()
    double.cuCtxSetCurrent(ctypes.c_void_p(1))
    double.cuModuleLoadData(ctypes.byref(module), bytes(128))
    double.cuModuleGetFunction(ctypes.byref(function), module, b"gemm")
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(utils=driver.CudaUtils()))
    values = (*map(given, asked["arguments"].values()), *dict(asked["variant"].constants).values())
    start = (asked["programs"], 1, 1, 1, function.value, kernel.packed_metadata, None, None, None)
    driver.CudaLauncher(kernel.src, kernel.metadata)(*start, *values)
    theirs = calls("tensor_map", "launch")
    double.cuModuleUnload(module)
    double.cuCtxSetCurrent(None)

    for call in theirs:
        call[2] = 1  # Ours ran inside a graph capture.
        if call[0] == "tensor_map" and call[3] == 9:  # We copy bfloat16 as 16-bit integers.
            call[3] = 1
        if call[0] == "launch":  # Triton leaves the unused words of an attribute unset.
            call[-1][2:] = 0, 0
    assert len(ours) >= 4 and ours == theirs


def test_100_000_calls_of_1_000_plans_leak_nothing():
    double.double_record(0)
    steps = [EVERYTHING.steps[2], dataclasses.replace(EVERYTHING.steps[3], batch=1)]
    function = one_call_each(
        [LaunchPlan((simple(grid=(m + 1, 1, 1)), *steps), 2048) for m in range(1000)]
    )
    run(function), run(function)
    assert native.module.loaded_modules() == 2
    before = heap_bytes(), double.double_live_objects(), double.double_launches()
    for _ in range(100):
        run(function)
    assert heap_bytes() - before[0] < 400_000  # The smallest allocation in each call is 3.2 MB.
    assert double.double_live_objects() == before[1]
    assert double.double_launches() - before[2] == 200_000
