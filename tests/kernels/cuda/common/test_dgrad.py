"""The dgrad kernels: that they compile and are chosen anywhere, and their results on a GPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
import oracle
from jax_fp4._arrays.operand import as_operand
from jax_fp4._backend import devices, dispatch
from jax_fp4_kernels.core.problem import Dgrad, Operand
from jax_fp4_kernels.core.target import TARGETS, Feature
from jax_fp4_kernels.cuda.gemm_sm80 import dgrad as gemm
from jax_fp4_kernels.cuda.gemm_sm90 import dgrad as hopper
from jax_fp4_kernels.cuda.gemm_sm90.config import Config


@pytest.mark.parametrize(
    "name,instruction", [("sm_86", "mma.sync"), ("sm_90", "wgmma"), ("sm_100", "mma.sync")]
)
def test_it_compiles_and_fits(name, instruction):
    p = Dgrad(1, 20, 1024, 96, "bfloat16", Operand("nvfp4", global_scale="row"), "bfloat16")
    first = dispatch.choose([[p]], "cuda", TARGETS[name], None).plan.steps[0]
    assert instruction in first.binary.assembly and "atom" not in first.binary.assembly
    assert first.shared_bytes <= TARGETS[name].shared_bytes
    parts, total = gemm.plan(p, TARGETS[name], gemm.Config(32, 2)).steps
    assert "atom" not in parts.binary.assembly and total.symbol == "cuda_dgrad_reduce"


def test_the_backward_pass_of_experts_is_one_call_with_no_loop_and_no_dense_copy(monkeypatch):
    monkeypatch.setattr(devices, "target_for", lambda _: TARGETS["sm_90"])
    w = oracle.random_fp4(0, (4, 64, 32), "mxfp4")[0].mT
    x, g = (jnp.ones((8, n), jnp.bfloat16) for n in (32, 64))
    backward = jax.jit(
        lambda w, sizes, g: jax.vjp(lambda x: jax_fp4.grouped_matmul(x, w, sizes), x)[1](g)
    )
    text = backward.trace(w, np.ones(4, np.int32), g).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@jax_fp4_launch") == 1 and 'kernel = "hopper_dgrad"' in text
    assert "stablehlo.while" not in text and "dot_general" not in text


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_a_large_weight_gradient_is_a_dense_dot_that_transposes_nothing(format, monkeypatch):
    monkeypatch.setattr(devices, "target_for", lambda _: TARGETS["sm_90"])

    def loss(x, w):
        return jnp.square(jax_fp4.matmul(x, w, quantize_a=format, quantize_b=format)).sum()

    x = w = jax.ShapeDtypeStruct((2048, 2048), jnp.bfloat16)
    text = jax.jit(jax.grad(loss, (0, 1))).trace(x, w).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count('kernel = "hopper_dgrad"') == 1 and text.count("dot_general") == 1


def plan(p, target, config):
    """Few SMs give each of Hopper's blocks several tiles."""
    if isinstance(config, gemm.Config):
        return gemm.plan(p, target.as_ampere(), config)
    if not target.has(Feature.WGMMA):
        pytest.skip("needs Hopper")
    return hopper.PLANNER.plan("hopper_dgrad", p, dataclasses.replace(target, sm_count=5), config)


def wgmma(*fields):
    return Config("transposed", *fields)


# Format, global scale, layout, batch, M, N, K and the groups' sizes, with the configurations.
CASES = {
    ("mxfp4", None, "plain", 1, 5, 8, 32, None): [
        gemm.Config(32, 1),
        wgmma(32, 256, 128, 64, 1, 1),
    ],
    ("nvfp4", "row", "plain", 3, 70, 1000, 288, None): [
        gemm.Config(64, 3),
        wgmma(16, 128, 128, 64, 2, 2),
        wgmma(64, 256, 128, 32, 1, 1, "stream_k"),
    ],
    ("nvfp4", "matrix", "plain", 1, 129, 2056, 256, None): [
        gemm.Config(128, 1),
        wgmma(96, 128, 128, 64, 1, 4),
    ],
    ("mxfp4", None, "blocked", 2, 300, 520, 416, None): [wgmma(256, 128, 128, 32, 1, 1, "hybrid")],
    ("mxfp4", None, "plain", 6, 700, 904, 544, (161, -3, 0, 100, 33, 395)): [
        gemm.Config(160, 1),
        wgmma(160, 128, 128, 32, 1, 1, "hybrid"),
    ],
    ("nvfp4", "row", "blocked", 70, 300, 200, 96, (5,) * 40 + (2**31 - 1,) * 30): [
        gemm.Config(32, 2),
        wgmma(32, 128, 128, 64, 2, 1, "stream_k"),
    ],
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "format,scale,layout,batch,m,n,k,sizes,config",
    [(*case, config) for case, configs in CASES.items() for config in configs],
)
def test_results(format, scale, layout, batch, m, n, k, sizes, config, dtype, on_gpu):
    w, wv = oracle.random_fp4(0, (batch, n, k), format, scale, layout)
    g, gv = oracle.random_dense(1, (1 if sizes else batch, m, n))
    g[0, 1, 3] = gv[0, 1, 3] = np.nan
    operand, inputs = as_operand(w, "b", 1)
    p = Dgrad(batch, m, n, k, "bfloat16", operand, dtype, grouped=sizes is not None)
    inputs |= {"cotangent": g, "group_sizes": sizes and list(sizes)}
    out = on_gpu(lambda target: plan(p, target, config), p, inputs)["out"].astype(np.float32)
    # Such weights are rounded to bfloat16, and so are such results.
    tolerance = 2**-8 * ((scale == "row") + (dtype == "bfloat16")) or 1e-5
    if sizes is None:
        return oracle.assert_product(out, gv, wv, tolerance)
    *groups, rest = np.split(np.arange(m), np.cumsum(np.maximum(sizes, 0)))
    for rows, expert in zip(groups, wv, strict=True):
        oracle.assert_product(out[0, rows], gv[0, rows], expert, tolerance)
    assert not out[0, rest].any()
