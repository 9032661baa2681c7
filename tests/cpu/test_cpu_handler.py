"""The CPU handler, called directly, with each instruction set that this processor has."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import oracle
from jax_fp4._backend import cpu, native
from jax_fp4_kernels.core.problem import Dgrad, Epilogue, Matmul, Operand, Quantization

DENSE = ("bfloat16", "float16", "float32")
each_format = pytest.mark.parametrize("format", oracle.FORMATS)
each_kernel = pytest.mark.parametrize("m", [1, 20])


def run(problem, inputs):
    return np.asarray(jax.jit(functools.partial(cpu.run, problem))(inputs)["out"])


def random_operand(rng, name, operand, batch, rows, k):
    shape = (batch if operand.batched else 1, rows, k)
    if operand.is_fp4:
        data, scales, _ = oracle.random_parts(rng, shape, operand.dtype)
        if operand.dtype == "nvfp4":
            scales |= rng.integers(0, 2, scales.shape, np.uint8) << 7
        values = oracle.decode(data, scales, operand.dtype, k=k)
        data, scales = oracle.tiled(data, scales, operand.layout)
        buffers = {name: data, f"{name}_scales": scales}
    elif operand.dtype == "fp8":
        data, values = oracle.random_dense(rng, shape, ml_dtypes.float8_e4m3fn)
        buffers = {name: data.view(np.uint8)}
    else:
        data, values = oracle.random_dense(rng, shape, jnp.dtype(operand.dtype))
        buffers = {name: data}
    if operand.global_scale:
        covered = {"tensor": (1, 1), "matrix": (shape[0], 1), "row": shape[:2]}
        factors = rng.uniform(0.1, 1, covered[operand.global_scale]).astype(np.float32)
        buffers[f"{name}_global"], values = factors, values * factors[..., None]
    return buffers, values


def random_inputs(problem, seed=0):
    """The buffers, and the float64 values of `a [l, m, k]`, `b [l, k, n]` and the bias."""
    rng, p = np.random.default_rng(seed), problem
    a, a_values = random_operand(rng, "a", p.a, p.batch, p.m, p.k)
    b, b_values = random_operand(rng, "b", p.b, p.batch, p.n, p.k)
    bias, bias_values = {}, None
    if p.epilogue.bias:
        shape = (p.batch if p.grouped else 1, p.n)
        bias["bias"], bias_values = oracle.random_dense(rng, shape, jnp.dtype(p.epilogue.bias))
    return a | b | bias, a_values, b_values.mT, bias_values


def check(problem, seed=0):
    inputs, a, b, bias = random_inputs(problem, seed)
    a = np.broadcast_to(a, (problem.batch, *a.shape[1:]))
    oracle.assert_product(run(problem, inputs), a, b, 2e-6, bias)


def constant_weights(format, scales, k, code=2):
    """Each row holds `code` throughout, under one of `scales`."""
    scales = np.repeat(np.asarray(scales, np.uint8)[None, :, None], k // oracle.BLOCK[format], 2)
    return {"b": np.full((1, scales.shape[1], k // 2), code * 17, np.uint8), "b_scales": scales}


def product(a, weights, format, out_dtype="float32"):
    sizes = a.shape[0], weights["b"].shape[1], a.shape[1]
    problem = Matmul(1, *sizes, Operand(a.dtype.name), Operand(format), out_dtype)
    return run(problem, {"a": a[None], **weights})[0]


@pytest.mark.parametrize("seed", range(4))
def test_random_problems(isa, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def operand(dtype):
        layout = pick("plain", "plain", "blocked", "aiter") if dtype in oracle.FORMATS else "plain"
        layout = "blocked" if (dtype, layout) == ("nvfp4", "aiter") else layout
        return Operand(dtype, layout, pick(False, True), pick(None, "tensor", "matrix", "row"))

    for dtype in (*DENSE, "fp8", *oracle.FORMATS):
        m, n, k = pick(1, 2, 3, 5, 7, 13, 33), pick(1, 17, 64, 131), pick(1, 31, 128, 200, 530)
        a, b = operand(dtype), operand(pick(*oracle.FORMATS))
        check(Matmul(pick(1, 3), m, n, k, a, b, "float32", Epilogue(pick(None, *DENSE))), seed)


@each_format
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(1, 70, 8500), (3, 1100, 300), (270, 70, 1100), (9, 1100, 140), (2, 3, 70_000)],
)
def test_sizes_beyond_a_tile_and_the_workspace(isa, format, m, n, k):
    check(Matmul(1, m, n, k, Operand("bfloat16"), Operand(format), "float32"))


@pytest.mark.parametrize(
    "sizes", [(1, 0, 30, 4), (0, 0, 0, 0), (2, -5, 2**31 - 1, 9), (10, 10, 10, 10)]
)
def test_groups(isa, sizes):
    b = Operand("nvfp4", batched=True, global_scale="matrix")
    problem = Matmul(
        4, 40, 70, 96, Operand("bfloat16"), b, "float32", Epilogue("float32"), grouped=True
    )
    inputs, a, b, bias = random_inputs(problem)
    (got,) = run(problem, inputs | {"group_sizes": np.array(sizes, np.int32)})
    start = 0
    for expert, size in enumerate(sizes):
        rows = slice(start, min(start + max(size, 0), 40))
        oracle.assert_product(got[rows], a[0, rows], b[expert], 2e-6, bias[expert])
        start = rows.stop
    assert not got[start:].any()


@pytest.mark.parametrize(
    "m, n, k, dtype, b",
    [
        (1, 300, 1100, "float32", Operand("nvfp4", "plain", True, "row")),
        (7, 131, 200, "bfloat16", Operand("nvfp4", "blocked", False, "tensor")),
        (260, 40, 700, "float16", Operand("mxfp4", "aiter", True)),
        (20, 129, 530, "bfloat16", Operand("mxfp4", "blocked", True)),
    ],
)
def test_the_backward_pass(isa, m, n, k, dtype, b):
    rng = np.random.default_rng(0)
    inputs, weights = random_operand(rng, "b", b, 2, n, k)
    inputs["cotangent"], cotangent = oracle.random_dense(rng, (2, m, n), jnp.dtype(dtype))
    got = run(Dgrad(2, m, n, k, dtype, b, "float32"), inputs)
    oracle.assert_product(got, cotangent, weights, 2e-6)


def test_the_backward_pass_of_groups(isa):
    rng, b = np.random.default_rng(0), Operand("nvfp4", "plain", True, "matrix")
    inputs, weights = random_operand(rng, "b", b, 3, 70, 96)
    inputs["cotangent"], (cotangent,) = oracle.random_dense(rng, (1, 12, 70))
    inputs["group_sizes"] = np.int32([2, -1, 8])
    (got,) = run(Dgrad(3, 12, 70, 96, "bfloat16", b, "float32", grouped=True), inputs)
    oracle.assert_product(got[:2], cotangent[:2], weights[0], 2e-6)
    oracle.assert_product(got[2:10], cotangent[2:10], weights[2], 2e-6)
    assert not got[10:].any()


@each_format
@each_kernel
def test_every_scale_byte(isa, format, m):
    scales = np.arange(format == "mxfp4", 256)  # E8M0's byte 0 is a subnormal, and may flush.
    # Each byte alone decides how its eight columns are decoded, since K needs no padding.
    scales = np.where(np.arange(8) == scales[:, None] % 7, scales[:, None], 0x38).ravel()
    a = np.zeros((m, 128), ml_dtypes.bfloat16)
    a[:, 5] = 1
    got = product(a, constant_weights(format, scales, 128), format)
    np.testing.assert_array_equal(got, np.tile(oracle.scale_values(scales, format), (m, 1)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_every_activation_is_read_exactly(isa, dtype):
    dtype = jnp.dtype(dtype)
    bits = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    name, a = ("fp8", bits) if dtype.itemsize == 1 else (dtype.name, bits.view(dtype))
    problem = Matmul(1, a.size, 1, 1, Operand(name), Operand("mxfp4"), "float32")
    weights = constant_weights("mxfp4", [127], 32, code=0)
    weights["b"][..., 0] = 2
    want = bits.view(dtype).astype(np.float32)
    want[np.abs(want) < 2.0**-126] = 0
    np.testing.assert_array_equal(run(problem, {"a": a[None, :, None], **weights}).ravel(), want)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_results_round_once_to_nearest_even(isa, dtype):
    grid = np.arange(0x8000, dtype=np.uint16).view(jnp.dtype(dtype)).astype(np.float32)
    grid = grid[np.isfinite(grid) & (grid > 2.0**-120)].astype(np.float64)
    ties = (grid + np.diff(grid, prepend=0) / 2).astype(np.float32)
    near = [np.nextafter(ties, np.float32(side)) for side in (0, np.inf)]
    bias = np.concatenate([ties, -ties, *near, np.float32([2**-25, np.inf, -np.inf, np.nan])])
    problem = Matmul(
        1, 1, bias.size, 32, Operand("float32"), Operand("mxfp4"), dtype, Epilogue("float32")
    )
    inputs = {"a": np.zeros((1, 1, 32), np.float32), "bias": bias[None]}
    got = run(problem, inputs | constant_weights("mxfp4", [127] * bias.size, 32))
    with np.errstate(over="ignore"):
        want = bias.astype(jnp.dtype(dtype))
    np.testing.assert_array_equal(got.ravel().astype(np.float32), want.astype(np.float32))


@pytest.mark.parametrize("m", [3, 20])
def test_activations_at_the_ends_of_float32(isa, m):
    a = np.ones((m, 32), np.float32)
    a[0], a[2] = 2.0**127, 2.0**-126
    small = product(a, constant_weights("mxfp4", [127 - 20], 32, code=7), "mxfp4")
    np.testing.assert_array_equal(small[:2, 0], [192 * 2.0**107, 192 * 2.0**-20])
    large = product(a, constant_weights("mxfp4", [127 + 20], 32, code=1), "mxfp4")
    np.testing.assert_array_equal(large[1:3, 0], [2.0**24, 2.0**-102])


@pytest.mark.parametrize("m", [3, 20])
@pytest.mark.parametrize("intruder", [np.nan, np.inf, 3e38])
def test_a_row_does_not_depend_on_its_neighbours(isa, m, intruder):
    problem = Matmul(1, m, 130, 75, Operand("bfloat16"), Operand("nvfp4"), "float32")
    inputs, *_ = random_inputs(problem)
    before = run(problem, inputs)
    inputs["a"] = inputs["a"].copy()
    inputs["a"][0, 1] = intruder
    np.testing.assert_array_equal(np.delete(run(problem, inputs), 1, 1), np.delete(before, 1, 1))


class TestMalformedCalls:
    problem = Matmul(1, 2, 8, 64, Operand("float32"), Operand("mxfp4"), "float32")

    def call(self, buffers, out=(1, 2, 8), **changes):
        attributes = cpu.attributes(self.problem) | changes
        result = jax.ShapeDtypeStruct(out, jnp.float32)
        return np.asarray(jax.ffi.ffi_call(native.CPU_MATMUL, result)(*buffers, **attributes))

    @pytest.fixture
    def buffers(self):
        return list(random_inputs(self.problem)[0].values())

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"version": np.int64(2)}, "version 2 but this build reads version 1"),
            ({"k": np.int64(96)}, "`a` must have 192 elements, got 128"),
            ({"n": np.int64(-8)}, "`n` must be positive"),
            ({"m": np.int64(2**62)}, r"more than 2\^48"),
            ({"m": np.float32(2)}, "`m` is missing or has the wrong type"),
            ({"b_dtype": "int4"}, "unknown value 'int4'"),
            ({"b_dtype": "nvfp4"}, "`b_scales` must have 32 elements"),
            ({"b_layout": "blocked"}, "`b_scales` must have 512 elements"),
            ({"a_dtype": "float16"}, "`a` has the wrong dtype"),
            ({"grouped": True}, "`group_sizes` is missing"),
            ({"isa": "z80"}, "cannot run 'z80'"),
            ({"out": (1, 2, 7)}, "`out` must have 16 elements"),
        ],
    )
    def test_attributes_that_disagree_with_the_buffers(self, buffers, changes, message):
        with pytest.raises(Exception, match=message):
            self.call(buffers, **changes)

    def test_a_buffer_too_many(self, buffers):
        with pytest.raises(Exception, match="expected 3 input buffers, got 4"):
            self.call([*buffers, buffers[0]])

    def test_an_unknown_instruction_set(self, monkeypatch):
        monkeypatch.setenv("JAX_FP4_CPU_ISA", "z80")
        with pytest.raises(ValueError, match=r"JAX_FP4_CPU_ISA is 'z80'.*'portable'"):
            cpu.attributes(self.problem)

    def test_quantisation_is_left_to_the_caller(self):
        assert cpu.why_not(self.problem) is None
        with pytest.raises(ValueError, match="quantised beforehand"):
            cpu.run(dataclasses.replace(self.problem, quantize_a=Quantization("fp8")), {})
