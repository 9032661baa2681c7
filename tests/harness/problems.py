"""Random inputs for kernel-level problems, and checks of their outputs against the oracle."""

import ml_dtypes
import numpy as np

import oracle
from jax_fp4_kernels.core.problem import Matmul, Operand

ROUNDING = {"float32": 0, "float16": 2.0**-11, "bfloat16": 2.0**-8}
POISON = 0xFF  # NaN in every floating-point type and as either kind of scale.


class Memory:
    """A problem's buffers in host memory. Outputs and scratch start as NaN."""

    def __init__(self, problem, plan, inputs):
        self.problem = problem
        sizes = {b.name: b.nbytes for b in (*problem.inputs, *problem.outputs)}
        self.bytes = {
            name: _aligned(n) for name, n in {**sizes, "scratch": plan.scratch_bytes}.items()
        }
        for buffer in problem.inputs:
            given = inputs[buffer.name]
            assert (given.shape, given.dtype.name) == (buffer.shape, buffer.dtype), buffer
            self.bytes[buffer.name][:] = np.ascontiguousarray(given).reshape(-1).view(np.uint8)

    def address(self, pointer):
        return self.bytes[pointer.buffer].ctypes.data + pointer.offset if pointer.buffer else 0

    def at(self, pointer, nbytes):
        region = self.bytes[pointer.buffer][pointer.offset :][:nbytes]
        assert region.size == nbytes
        return region

    def check(self, addresses, size):
        inside = np.zeros(addresses.shape, bool)
        for array in self.bytes.values():
            start = array.ctypes.data
            inside |= (addresses >= start) & (addresses + size <= start + array.size)
        assert inside.all(), "an access is outside every buffer"

    def outputs(self):
        return {
            b.name: self.bytes[b.name].view(b.dtype).reshape(b.shape) for b in self.problem.outputs
        }


def _aligned(nbytes):
    raw = np.full(nbytes + 512, POISON, np.uint8)
    return raw[256 + -raw.ctypes.data % 16 :][:nbytes]


def product(m, n, k, a, b, out="float32", batch=1, **options):
    """A `Matmul`. An operand may be given as just its dtype."""
    a, b = (Operand(x) if isinstance(x, str) else x for x in (a, b))
    return Matmul(batch, m, n, k, a, b, out, **options)


def random_operand(seed, operand, name, batch, rows, k):
    """Its buffers by name, and its float64 values `[matrices, rows, k]`."""
    shape = (batch if operand.batched else 1, rows, k)
    if operand.is_fp4:
        data, scales, _ = oracle.random_parts(seed, shape, operand.dtype, None)
        values = oracle.decode(data, scales, operand.dtype, k=k)
        arrays = [*oracle.tiled(data, scales, operand.layout)]
    elif operand.dtype == "fp8":
        codes, values = oracle.random_dense(seed, shape, ml_dtypes.float8_e4m3fn)
        arrays = [codes.view(np.uint8)]
    else:
        dense, values = oracle.random_dense(seed, shape, np.dtype(operand.dtype))
        arrays = [dense]
    buffers = operand.buffers(name, batch, rows, k)
    if operand.global_scale:
        arrays.append(
            np.random.default_rng(seed).uniform(0.01, 0.1, buffers[-1].shape).astype("f4")
        )
        values = values * arrays[-1][..., None]
    return {b.name: array for b, array in zip(buffers, arrays, strict=True)}, values


def random_product(p, group_sizes=None):
    """Inputs for `p`, and a function that asserts that outputs are their product."""
    a_inputs, a = random_operand(0, p.a, "a", p.batch, p.m, p.k)
    b_inputs, b = random_operand(1, p.b, "b", p.batch, p.n, p.k)
    inputs, bias = a_inputs | b_inputs, None
    if p.quantize_a:
        scope = "row" if p.quantize_a.format == "nvfp4" else None
        a = oracle.quantized(inputs["a"], p.quantize_a.format, p.quantize_a.rule, scope)
    if p.epilogue.bias:
        shape = (p.batch if p.grouped else 1, p.n)
        inputs["bias"], bias = oracle.random_dense(2, shape, np.dtype(p.epilogue.bias))
    if p.grouped:
        inputs["group_sizes"] = np.array(group_sizes, np.int32)
    tolerance = ROUNDING[p.out_dtype] + (2e-5 if p.a.dtype == "float32" else 2e-6)

    def check(outputs):
        out = np.asarray(outputs["out"])
        if not p.grouped:
            left = np.broadcast_to(a, (p.batch, p.m, p.k))
            return oracle.assert_product(out, left, b.swapaxes(1, 2), tolerance, bias)
        start = 0
        for group, size in enumerate(group_sizes):
            rows = slice(start, start := min(start + max(size, 0), p.m))
            offset = None if bias is None else bias[group]
            oracle.assert_product(out[0, rows], a[0, rows], b[group].T, tolerance, offset)
        np.testing.assert_array_equal(out[0, start:].astype(np.float32), 0)

    return inputs, check
