"""Random inputs for a `Matmul` problem, and the check of its result."""

import ml_dtypes
import numpy as np

import oracle

# Half a unit in the last place, on top of the error of float32 sums.
ROUNDING = {"float32": 0, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def random_operand(seed, name, operand, batch, rows, k):
    """The operand's buffers by name, and its float64 values."""
    shape = (batch if operand.batched else 1, rows, k)
    if operand.dtype == "fp8":
        codes, scale = oracle.quantize_fp8(oracle.random_dense(seed, shape)[0])
        g = {"row": scale, "matrix": scale[:, :1], "tensor": scale[:1, :1]}[operand.global_scale]
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64) * g[..., None]
        return {name: codes, f"{name}_global": g}, values
    if not operand.is_fp4:
        x, values = oracle.random_dense(seed, shape, operand.dtype)
        return {name: x}, values
    data, scales, g = oracle.random_parts(seed, shape, operand.dtype, operand.global_scale)
    if rows > 2 and operand.dtype == "nvfp4":
        scales[0, 1, -1], scales[-1, 2, 0] = 0x7F, 0xB8  # NaN, and a sign bit.
    parts = (*oracle.tiled(data, scales, operand.layout), g)
    buffers = dict(zip((name, f"{name}_scales", f"{name}_global"), parts, strict=True))
    unsigned = scales & 0x7F if operand.dtype == "nvfp4" else scales
    return buffers, oracle.decode(data, unsigned, operand.dtype, g, k)


def check_product(run, plan_for, p, tolerance=1e-5):
    a_buffers, a = random_operand(0, "a", p.a, p.batch, p.m, p.k)
    b_buffers, b = random_operand(1, "b", p.b, p.batch, p.n, p.k)
    inputs, bias = a_buffers | b_buffers, None
    if p.quantize_a is not None:
        scope = p.quantize_a.global_scale
        inputs["a_global"] = g = np.float32([0.01, 0.003, 0.02])[: len(a)] if scope else "row"
        a = oracle.quantized(inputs["a"], p.quantize_a.format, p.quantize_a.rule, g)
    if p.epilogue.bias is not None:
        inputs["bias"] = bias = oracle.random_dense(2, (1, p.n), p.epilogue.bias)[0]
    got = run(plan_for, p, inputs)["out"]
    a = np.broadcast_to(a, (p.batch, p.m, p.k))
    if p.out_dtype != "float32":  # Rounding is relative to the result, which may be far smaller.
        exact = a @ b.mT + (0 if bias is None else bias.astype(np.float64))
        slack = ROUNDING[p.out_dtype] * np.abs(exact) + 2.0**-25
        got = got.astype(np.float64)
        got = got - np.nan_to_num(np.clip(got - exact, -slack, slack))
    oracle.assert_product(got, a, b.mT, tolerance, bias)


def check_extreme_global_scales(run, plan_for, p):
    """Checks products of NVFP4 operands whose global scales are tiny, ordinary and huge."""
    inputs, values = {}, []
    for seed, (name, operand, rows) in enumerate((("a", p.a, p.m), ("b", p.b, p.n))):
        data, scales, _ = oracle.random_parts(seed, (3, rows, p.k), "nvfp4", None)
        scales[:] = np.uint8([0x7E, 0x40, 0x01])[:, None, None]
        g = np.float32([2e-21, 0.3, 2e19])[:, None].repeat(rows, 1)
        given = g if operand.global_scale == "row" else g[:, 0]
        inputs |= {name: data, f"{name}_scales": scales, f"{name}_global": given}
        values.append(oracle.decode(data, scales, "nvfp4", g, p.k))
    oracle.assert_product(run(plan_for, p, inputs)["out"], values[0], values[1].mT, 1e-5)
