"""The dgrad kernel: that it compiles and is chosen anywhere, and its results on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fp4
import oracle
from jax_fp4._arrays.operand import as_operand
from jax_fp4._backend import devices
from jax_fp4_kernels.core.problem import Dgrad, Operand
from jax_fp4_kernels.core.target import TARGETS
from jax_fp4_kernels.dgrad import gemm
from jax_fp4_kernels.dgrad.gemm import Config


@pytest.mark.parametrize(
    "name,instruction", [("sm_86", "mma.sync"), ("sm_90", "wgmma"), ("sm_100", "mma.sync")]
)
def test_it_compiles_and_fits(name, instruction):
    p = Dgrad(1, 20, 1024, 96, "bfloat16", Operand("nvfp4", global_scale="row"), "bfloat16")
    first, _ = gemm.plan(p, TARGETS[name], Config(32, 2)).steps
    assert instruction in first.binary.assembly and "atom" not in first.binary.assembly
    assert first.shared_bytes <= TARGETS[name].shared_bytes


def test_the_backward_pass_of_experts_is_one_call_with_no_loop_and_no_dense_copy(monkeypatch):
    monkeypatch.setattr(devices, "target_for", lambda _: TARGETS["sm_90"])
    w = oracle.random_fp4(0, (4, 64, 32), "mxfp4")[0].mT
    x, g = (jnp.ones((8, n), jnp.bfloat16) for n in (32, 64))
    backward = jax.jit(
        lambda w, sizes, g: jax.vjp(lambda x: jax_fp4.grouped_matmul(x, w, sizes), x)[1](g)
    )
    text = backward.trace(w, np.ones(4, np.int32), g).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@jax_fp4_launch") == 1 and 'kernel = "cuda_dgrad"' in text
    assert "stablehlo.while" not in text and "dot_general" not in text


@pytest.mark.gpu
@pytest.mark.parametrize("as_ampere", [False, True])
@pytest.mark.parametrize(
    "format,scale,layout,batch,m,n,k,sizes,config",
    [
        ("mxfp4", None, "plain", 1, 5, 8, 32, None, Config(32, 1)),
        ("nvfp4", "row", "plain", 3, 70, 1000, 288, None, Config(64, 3)),
        ("nvfp4", "matrix", "plain", 1, 129, 2056, 256, None, Config(128, 1)),
        ("mxfp4", None, "plain", 6, 700, 904, 544, [161, -3, 0, 100, 33, 395], Config(160, 1)),
        (
            "nvfp4",
            "matrix",
            "blocked",
            70,
            300,
            200,
            96,
            [5] * 40 + [2**31 - 1] * 30,
            Config(32, 2),
        ),
    ],
)
def test_results(format, scale, layout, batch, m, n, k, sizes, config, as_ampere, on_gpu):
    w, wv = oracle.random_fp4(0, (batch, n, k), format, scale, layout)
    g, gv = oracle.random_dense(1, (1 if sizes else batch, m, n))
    g[0, 1, 3] = gv[0, 1, 3] = np.nan
    operand, inputs = as_operand(w, "b", 1)
    p = Dgrad(batch, m, n, k, "bfloat16", operand, "float32", grouped=sizes is not None)
    inputs |= {"cotangent": g, "group_sizes": sizes}
    out = on_gpu(lambda t: gemm.plan(p, t.as_ampere() if as_ampere else t, config), p, inputs)[
        "out"
    ]
    tolerance = 2**-8 if scale == "row" else 1e-5  # Such weights are rounded to bfloat16.
    if sizes is None:
        return oracle.assert_product(out, gv, wv, tolerance)
    *groups, rest = np.split(np.arange(m), np.cumsum(np.maximum(sizes, 0)))
    for rows, expert in zip(groups, wv, strict=True):
        oracle.assert_product(out[0, rows], gv[0, rows], expert, tolerance)
    assert not out[0, rest].any()
