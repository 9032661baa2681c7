"""Any product equals the oracle's: over shape, format, layout, dtype, scale range and kernel.

Each drawn case is compiled once, and then run with every range of scales.
"""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, reject, settings
from hypothesis import strategies as st

import jax_fp4
import oracle
from jax_fp4._arrays.array import assemble

DENSE = ("bfloat16", "float16", "float32")
LAYOUTS = {"mxfp4": ("plain", "blocked", "aiter"), "nvfp4": ("plain", "blocked")}

# At and beside the edges of tiles. Kernels for many rows refuse small products.
SMALL = {
    "m": [1, 1, 2, 7, 8, 9, 16, 17, 33, 64, 65, 129, 257],
    "n": [1, 2, 15, 16, 33, 64, 127, 128, 130, 257],
    "k": [1, 15, 16, 31, 33, 48, 64, 96, 127, 128, 160, 256, 257, 512, 544, 1040],
}
ONE_ROW = SMALL | {"m": [1], "k": [64, 192, 256, 320, 1088, 4160]}
LARGE = {
    "m": [33, 64, 127, 129, 257, 600],
    "n": [1023, 1024, 1090, 2049],
    "k": [480, 512, 1023, 1056],
}

# Ranges of scale bytes. MXFP4's are as wide as they can be while products of two stay normal.
SCALES = {
    "usual": {"mxfp4": (122, 130), "nvfp4": (0x28, 0x50)},
    "tiny": {"mxfp4": (72, 76), "nvfp4": (0x00, 0x0A)},
    "huge": {"mxfp4": (176, 180), "nvfp4": (0x76, 0x7F)},
    "mixed": {"mxfp4": (90, 165), "nvfp4": (0x00, 0x7F)},
    "one NaN": {"mxfp4": (122, 130), "nvfp4": (0x28, 0x50)},
}


@dataclasses.dataclass(frozen=True)
class Case:
    """`a` is a dense dtype or a format. A batch is on "a", "b" or "ab"."""

    m: int
    n: int
    k: int
    a: str
    b: str
    layout: str
    global_scale: str | None
    out_dtype: str
    batch: str
    bias: bool
    quantize_a: str | None
    fp4_on_left: bool


@st.composite
def cases(draw, sizes):
    # Hypothesis favours each strategy's first values, and few cases are run, so use it as a seed.
    random = draw(st.randoms(use_true_random=True))
    pick = random.choice
    a, b = pick(DENSE * 2 + oracle.FORMATS), pick(oracle.FORMATS)
    quantize_a = pick([None] * 9 + ["fp8", *oracle.FORMATS]) if a in DENSE else None
    fp4_on_left = quantize_a is None and random.random() < 0.2
    return Case(
        m=pick(sizes["m"]),
        n=pick(sizes["n"]),
        k=pick(sizes["k"]),
        a=a,
        b=b,
        layout=pick(("plain", *LAYOUTS[b])),
        global_scale=pick([None, "tensor", "matrix", "row"]),
        out_dtype=pick((*DENSE, "float32")),
        batch=pick(["", "", "", "a", "b", "ab"]),
        bias=not fp4_on_left and random.random() < 0.3,
        quantize_a=quantize_a,
        fp4_on_left=fp4_on_left,
    )


def fp4_operand(seed, shape, format, layout, global_scale, scale_range):
    data, scales, factor = oracle.random_parts(seed, shape, format, global_scale)
    rng = np.random.default_rng(seed)
    scales = rng.integers(*SCALES[scale_range][format], scales.shape, np.uint8)
    if scale_range == "one NaN":
        scales.flat[rng.integers(scales.size)] = 0xFF if format == "mxfp4" else 0x7F
    values = oracle.decode(data, scales, format, factor, shape[-1])
    return (data, scales, factor, format, shape, layout), values


def as_array(data, scales, factor, format, shape, layout):
    return assemble(*oracle.tiled(data, scales, layout), factor, format, shape, layout=layout)


def slack(case):
    """What the sums may lose, relative to the size of their terms."""
    reduced = case.a == "float32" or case.a in oracle.FORMATS or case.quantize_a
    # A GPU may use TF32 for float32, and FP8 tensor cores where both operands are quantised.
    return 2**-10 if reduced and jax.default_backend() == "gpu" else 1e-5


def assert_rounds_from(got, want, margin):
    """Each element is the rounding of some number within `margin` of `want`, or both are NaN."""
    assert got.shape == want.shape
    with np.errstate(over="ignore", invalid="ignore"):
        low, high = ((want + s * margin).astype(got.dtype).astype(float) for s in (-1, 1))
    got = got.astype(float)
    wrong = ~(((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(want)))
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} elements are wrong; at {np.argwhere(wrong)[0]}, "
        f"{got[wrong][0]} should be {want[wrong][0]}"
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def product(case, kernel, a, b, bias):
    options = {"out_dtype": case.out_dtype, "kernel": kernel}
    if case.fp4_on_left:
        return jax_fp4.matmul(b, a.mT, **options).mT
    return jax_fp4.matmul(a, b.mT, bias=bias, quantize_a=case.quantize_a, **options)


def check(case, kernel, fault=None):
    """`fault` changes the weights' parts on their way to the kernel, as a wrong kernel would."""
    a_shape = (*[3] * ("a" in case.batch), case.m, case.k)
    b_shape = (*[3] * ("b" in case.batch), case.n, case.k)
    bias, bias_values = oracle.random_dense(0, (case.n,)) if case.bias else (None, 0)
    for seed, scale_range in enumerate(SCALES, 1):
        if case.a in DENSE:
            a, a_values = oracle.random_dense(seed, a_shape, jnp.dtype(case.a))
        else:
            parts, a_values = fp4_operand(100 + seed, a_shape, case.a, "plain", "row", scale_range)
            a = as_array(*parts)
        if case.quantize_a:
            a_values = oracle.quantized(a, case.quantize_a, global_scale="row")
        parts, b_values = fp4_operand(
            seed, b_shape, case.b, case.layout, case.global_scale, scale_range
        )
        if fault:
            fault(*parts[:2], case)
        got = np.asarray(product(case, kernel, a, as_array(*parts), bias))
        assert got.dtype == jnp.dtype(case.out_dtype)
        b_values = b_values.swapaxes(-1, -2)
        terms = np.abs(a_values) @ np.abs(b_values) + np.abs(bias_values)
        try:
            assert_rounds_from(got, a_values @ b_values + bias_values, slack(case) * terms)
        except AssertionError as error:
            error.add_note(f"with scales: {scale_range}")
            raise


def search(kernel, examples, fault=None, sizes=SMALL):
    served = []

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.filter_too_much],
    )
    @given(cases(sizes))
    def holds(case):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "jax_fp4 is converting", jax_fp4.FallbackWarning)
            try:
                check(case, kernel, fault)
                served.append(case)
            except ValueError as error:
                if "cannot serve" not in str(error) or "cannot be used" in str(error):
                    raise
                reject()  # A kernel may refuse a problem, but not break on one that it took.

    holds()
    assert len(served) >= examples, f"{kernel} took only {len(served)} cases"


def test_default_kernels_match_the_oracle():
    search(None, 40)


def test_reference_matches_the_oracle():
    search("reference", 8)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernel", ["hopper_gemv", "hopper_decode", "hopper_gemm", "ampere", "ampere_gemm", "triton"]
)
def test_named_kernel_matches_the_oracle(kernel):
    if kernel == "triton":
        pytest.importorskip("triton", minversion="3.8")
    elif jax.devices()[0].compute_capability != "9.0":
        pytest.skip("needs Hopper")
    search(
        kernel,
        12,
        sizes={"hopper_gemv": ONE_ROW, "hopper_gemm": LARGE, "ampere_gemm": LARGE}.get(
            kernel, SMALL
        ),
    )


def swapped_nibble(data, scales, case):
    """In one byte of each row."""
    data[..., 0] = data[..., 0] >> 4 | data[..., 0] << 4


def scale_index_off_by_one(data, scales, case):
    """For the last block of each row."""
    scales[..., -1] = scales[..., max(scales.shape[-1] - 2, 0)]


def dropped_k_tail(data, scales, case):
    """Whatever follows the last whole run of 64, in rows that have one."""
    data[..., (case.k // 64 or case.k) * 32 :] = 0


@pytest.mark.parametrize("fault", [swapped_nibble, scale_index_off_by_one, dropped_k_tail])
def test_the_search_catches(fault):
    with pytest.raises(AssertionError, match="elements are wrong"):
        search(None, 40, fault)
