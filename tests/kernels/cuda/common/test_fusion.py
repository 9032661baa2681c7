"""Generated prologues and epilogues, and weights in several arrays, in every CUDA matmul kernel.

Each program is written once for NumPy and JAX. NumPy evaluates it in float64, as the oracle.
A sample of the cases runs in the emulator, and all of them on a Hopper GPU.
"""

import itertools
import math
import types

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jax_fp4
import oracle
from harness import emulator
from harness.forcing import Forced
from jax_fp4._backend import devices, gpu
from jax_fp4._fusion.rewrite import fuse
from jax_fp4_kernels import select
from jax_fp4_kernels.core.expression import ARITY
from jax_fp4_kernels.core.problem import Matmul, Mlp
from jax_fp4_kernels.cuda.gemm_sm80.config import Config as Mma
from jax_fp4_kernels.cuda.gemm_sm90.config import Config as Wgmma
from jax_fp4_kernels.cuda.gemv.plan import Config as Gemv
from jax_fp4_kernels.cuda.small_m.plan import Config as SmallM

BF16, K = ml_dtypes.bfloat16, 576
# The rows for each kernel. Two SMs give each CTA several tiles, which TMA stores need.
KERNELS = {
    "gemv": (Forced(Gemv(2)), 2),
    "gemv in one launch": (Forced(Gemv(2, evaluates_prologue=True)), 1),
    "small_m": (Forced(SmallM(8, 32, 4)), 11),
    "mma": (Forced(Mma(16, 128, 256, 4, 2, 4, 2, True), "ampere", 2), 21),
    "permuted": (Forced(Wgmma("permuted", 16, 64, 256, 64, 4, 1, "stream_k"), sm_count=2), 21),
    "split": (Forced(Wgmma("permuted", 64, 128, 256, 64, 1, 2)), 37),
    "three warpgroups": (
        Forced(Wgmma("permuted", 96, 192, 128, 64, 1, 1, "hybrid"), sm_count=2),
        99,
    ),
    "ordered": (Forced(Wgmma("ordered", 256, 128, 128, 32, 1, 1, "hybrid"), sm_count=2), 260),
    "fp8": (Forced(Wgmma("fp8", 256, 128, 256, 256), sm_count=2), 260),
}


def sigmoid(xp, x):
    return 1 / (1 + xp.exp(-x))


def rms_norm(xp, x, gain):
    return x / xp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain


def layer_norm(xp, x, gain, shift):
    centred = x - x.mean(-1, keepdims=True)
    return centred / xp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain + shift


def attention_inputs(xp, g):
    h = g.cast(rms_norm(xp, g.matrix(K), g.vector(K)))
    return [g.cast(g.times(h, n) + g.vector(n)) for n in (200, 72, 136)]


def ragged_parts(xp, g):
    x = g.cast(g.matrix(K))
    return [g.times(x, n) for n in (33, 130, 7, 64)]


def gate_and_up_apart(xp, g):
    h = g.cast(rms_norm(xp, g.matrix(K), 1 + g.vector(K)))
    gate, up = g.times(h, 200) + g.vector(200), g.times(h, 200)
    return [g.cast(gate * sigmoid(xp, gate) * up * g.matrix(1))]


def gate_and_up_in_halves(xp, g):
    h = g.cast(layer_norm(xp, g.matrix(K), g.vector(K), g.vector(K)))
    up, gate = xp.split(g.times(h, 272) + g.matrix(272), 2, -1)
    return [g.cast(xp.tanh(gate) * up + g.matrix(136))]


def gate_and_up_interleaved(xp, g):
    both = g.times(g.cast(g.matrix(K)), 150) + g.vector(150)
    return [xp.minimum(both[:, ::2], 0.5) * xp.clip(both[:, 1::2], -1, 1)]


def residual(xp, g):
    return [g.cast(g.matrix(264) + g.times(g.cast(g.matrix(K)), 264) * g.scalar())]


def odd_columns(xp, g):
    h = g.cast(g.matrix(K) * g.matrix(1))
    return [xp.maximum(g.times(h, 131) + g.vector(131), 0) ** 2 - g.matrix(131, np.float32)]


def saved_stream(xp, g):
    exact = g.matrix(K) + rms_norm(xp, g.matrix(K), g.vector(K))
    stream = g.cast(exact)
    # A prologue rounds only what it writes, as XLA's fusions do. One bit can change an FP8 code.
    read = exact if xp is np else stream
    return [stream, g.times(g.cast(rms_norm(xp, read, g.vector(K))), 136)]


PROGRAMS = [
    *(attention_inputs, ragged_parts, gate_and_up_apart, gate_and_up_in_halves),
    *(gate_and_up_interleaved, residual, odd_columns, saved_stream),
]
GROUP_SIZES = {1: [0, 1, 0], 2: [1, 0, 0]}


class Given:
    """Makes a program's arrays in the order in which it asks for them, for NumPy or for JAX."""

    def __init__(self, rows, dtype=BF16, format="nvfp4", layout="plain", grouped=False, fp8=False):
        self.rows, self.dtype, self.weights, self.fp8 = rows, dtype, (format, "row", layout), fp8
        # The last rows lie beyond the groups.
        sizes = GROUP_SIZES.get(rows, [rows // 3, 0, rows // 2])
        self.sizes = np.array(sizes, np.int32) if grouped else None
        self.arrays = []

    def expected(self, program):
        self._traced = None
        return program(np, self)

    def run(self, program):
        def traced(sizes, *arrays):
            self._traced, self._sizes = iter(arrays), sizes
            return program(jnp, self)

        return jax.device_get(jax.jit(fuse(traced))(self.sizes, *self.arrays))

    def _dense(self, shape, dtype=None):
        if self._traced:
            return next(self._traced).astype(jnp.float32)
        rng = np.random.default_rng(len(self.arrays))
        self.arrays.append(
            np.asarray(rng.standard_normal(shape) + 0.25).astype(dtype or self.dtype)
        )
        return self.arrays[-1].astype(np.float64)

    def matrix(self, columns, dtype=None):
        return self._dense((self.rows, columns), dtype)

    def vector(self, columns):
        return self._dense((columns,))

    def scalar(self):
        return self._dense((), np.float32)

    def cast(self, x):
        return x.astype(self.dtype) if self._traced else x.astype(self.dtype).astype(np.float64)

    def times(self, x, columns):
        """`x` times new weights, which keep its size."""
        if self._traced:
            options = {"quantize_a": "fp8"} if self.fp8 else {}
            w, options["out_dtype"] = next(self._traced), jnp.float32
            if self.sizes is None:
                return jax_fp4.matmul(x, w.mT, **options)
            return jax_fp4.grouped_matmul(x, w.mT, self._sizes, **options)
        shape = (*(() if self.sizes is None else self.sizes.shape), columns, x.shape[-1])
        values = np.random.default_rng(len(self.arrays)).standard_normal(shape) / x.shape[-1] ** 0.5
        format, scale, layout = self.weights
        w = jax_fp4.quantize(
            (values * np.geomspace(0.5, 2, columns)[:, None]).astype(np.float32),
            format,
            **({"global_scale": scale} if format == "nvfp4" else {}),
        )
        self.arrays.append(w if layout == "plain" else jax_fp4.prepare(w, target="sm_100"))
        values, x = (
            oracle.values(w),
            oracle.quantized(x.astype(np.float32), "fp8") if self.fp8 else x,
        )
        if self.sizes is None:
            return x @ values.T
        out = np.zeros((len(x), columns))
        for end, size, expert in zip(np.cumsum(self.sizes), self.sizes, values, strict=True):
            out[end - size : end] = x[end - size : end] @ expert.T
        return out


@pytest.fixture(params=["emulated", pytest.param("attached", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """A Hopper GPU. Its `problems` are those that have been launched."""
    problems = []

    def record():
        launch = gpu.launch
        monkeypatch.setattr(gpu, "launch", lambda *args: problems.append(args[1]) or launch(*args))
        return types.SimpleNamespace(problems=problems, is_emulated=request.param == "emulated")

    if request.param == "emulated":
        with emulator.as_gpu("sm_90"):
            yield record()
            monkeypatch.undo()
    else:
        request.getfixturevalue("on_hopper")
        yield record()


def use_only(forced, monkeypatch):
    forced.apply(monkeypatch)
    kept = [k for k in select.KERNELS if k.name == forced.kernel or k.solves not in (Matmul, Mlp)]
    monkeypatch.setattr(select, "KERNELS", kept)
    if forced.gpu == "ampere":
        target = devices.target_for("cuda").as_ampere()
        monkeypatch.setattr(devices, "target_for", lambda platform: target)


def check(device, given, program, tolerance):
    """The program is one launch, and is right to `tolerance` of the typical size of a result."""
    expected = given.expected(program)
    results = given.run(program)
    assert len([p for p in device.problems if isinstance(p, Matmul | Mlp)]) == 1
    for got, want in zip(results, expected, strict=True):
        typical = np.sqrt(np.mean(want**2))
        np.testing.assert_allclose(got.astype(np.float64), want, tolerance, tolerance * typical)
    return results


# If a kernel rounds its activations elsewhere than the program does, a sum differs by 2^-9 of its
# typical size. The worst of many elements of a gated product differs by about eight times that.
ROUNDED = 2**-5
VARIATIONS = [
    {},
    {"format": "mxfp4", "grouped": True},
    {"format": "mxfp4", "dtype": np.float16, "layout": "blocked"},
    {"grouped": True, "layout": "blocked"},
    {"dtype": np.float32},
]
CASES = [
    (kernel, program, (i + j + turn) % len(VARIATIONS), turn)
    for (i, kernel), (j, program) in itertools.product(enumerate(KERNELS), enumerate(PROGRAMS))
    for turn in range(2)
]


@pytest.mark.parametrize("kernel, program, variation, turn", CASES)
def test_program(device, monkeypatch, kernel, program, variation, turn):
    forced, rows = KERNELS[kernel]
    if device.is_emulated and (
        turn or (rows > 99 and program not in (attention_inputs, gate_and_up_apart, residual))
    ):
        pytest.skip("only a sample runs in the emulator")
    options = dict(VARIATIONS[variation])
    if kernel == "fp8":
        options |= {"fp8": True, "format": "mxfp4"}
    if kernel == "gemv in one launch":
        options = {"format": options.get("format", "nvfp4")}
        rows += turn
    if rows > 64 and options.get("dtype") is np.float32 and kernel != "fp8":
        del options["dtype"]  # The tallest tiles have no room for a second term.
    if options.get("grouped") and kernel == "split":
        del options["grouped"]
    use_only(forced, monkeypatch)
    given = Given(rows, **options)
    if options.get("grouped") and program is attention_inputs:
        program = ragged_parts  # Experts take a bias only for each expert.
    first = check(device, given, program, ROUNDED)
    if not device.is_emulated:
        jax.tree.map(np.testing.assert_array_equal, given.run(program), first)


def swiglu_block(xp, g):
    x = g.matrix(K)
    h = g.cast(rms_norm(xp, x, g.vector(K)))
    gate = g.times(h, 192)
    return [g.cast(x + g.times(g.cast(gate * sigmoid(xp, gate) * g.times(h, 192)), K))]


def plain_block(xp, g):
    h = g.cast(layer_norm(xp, g.matrix(K), g.vector(K), g.vector(K)))
    return [g.times(g.cast(xp.tanh(g.times(h, 192) + g.vector(192))), 200) + g.vector(200)]


@pytest.mark.parametrize("program", [swiglu_block, plain_block])
@pytest.mark.parametrize("rows, grouped", [(1, False), (48, False), (48, True)])
@pytest.mark.parametrize("fp8", [False, True])
def test_a_whole_block(device, program, rows, grouped, fp8):
    given = Given(rows, format="mxfp4", grouped=grouped, fp8=fp8)
    check(device, given, program, 2**-3 if fp8 else ROUNDED)


@pytest.mark.parametrize("kernel", ["gemv", "permuted", "fp8"])
def test_the_prologue_rounds_to_fp8_as_the_quantiser_does(device, monkeypatch, kernel):
    """Doubling is exact, so the product's values are known to float32's precision."""
    forced, rows = KERNELS[kernel]
    use_only(forced, monkeypatch)
    given = Given(min(rows, 21), format="mxfp4", fp8=True)
    check(device, given, lambda xp, g: [g.times(g.cast(2 * g.matrix(K)), 40)], 2e-3)


def test_every_operation(device):
    x = np.array([[-20, -1.5, -1e-4, 0, 0.5, 1, 30, np.inf, -np.inf, np.nan]], np.float32)
    functions = {
        **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh")},
        **{"neg": np.negative, "abs": np.abs, "rsqrt": lambda x: 1 / np.sqrt(x)},
        **{"logistic": lambda x: sigmoid(np, x), "erf": np.vectorize(math.erf)},
        **{"erfc": np.vectorize(math.erfc), "add": np.add, "sub": np.subtract, "mul": np.multiply},
        **{"div": np.divide, "max": np.maximum, "min": np.minimum, "lt": np.less},
        **{"le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal},
        "ne": np.not_equal,
    }
    assert {*functions, "select_n"} == set(ARITY)
    # Column block i of the result applies function i, which the vector `which` selects.
    which = np.repeat(np.arange(len(functions), dtype=np.float32), x.size)
    values = np.tile(x, len(functions))
    w = jax_fp4.quantize(np.ones((64, which.size), np.float32), "mxfp4", axis=0)

    def program(names, a, w, values, which):
        one = a @ w
        result = one
        for i, name in names:
            other = np.float32(0) if name in ("eq", "ne") else one  # Only these equalities fuse.
            value = getattr(jax.lax, name)(*(values * one, other)[: ARITY[name]])
            result = jnp.where(which >= i, value.astype(jnp.float32), result)
        return result

    numbered = list(enumerate(functions))
    for names in numbered[:12], numbered[12:]:  # One epilogue cannot hold them all.
        run = jax.jit(fuse(lambda *arrays, names=names: program(names, *arrays)))
        got = np.asarray(run(np.full((1, 64), 1 / 64, np.float32), w, values, which)).reshape(
            -1, x.size
        )
        assert device.problems[-1].epilogue.function is not None
        for i, name in names:
            other = 0.0 if name in ("eq", "ne") else 1.0
            with np.errstate(all="ignore"):
                want = functions[name](*(x[0].astype(np.float64), other)[: ARITY[name]])
            np.testing.assert_allclose(got[i], want.astype(np.float64), 3e-6, 1e-37, err_msg=name)
