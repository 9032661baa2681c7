"""Plans the launch of gemm.cu, the `wgmma` GEMM."""

from dataclasses import replace

from jax_fp4_kernels.core.plan import Launch, LaunchPlan, Pointer, Scratch, TensorMap, i32
from jax_fp4_kernels.core.problem import Matmul
from jax_fp4_kernels.core.staging import Staged
from jax_fp4_kernels.core.target import Target
from jax_fp4_kernels.cuda.common import activations, product
from jax_fp4_kernels.cuda.common.compiler import compile_kernel
from jax_fp4_kernels.cuda.common.planner import Planner
from jax_fp4_kernels.cuda.gemm_sm90 import choice, config, fp8
from jax_fp4_kernels.cuda.gemm_sm90.config import Config
from jax_fp4_kernels.cuda.gemm_sm90.estimate import estimate


def _a_map(p: Matmul, c: Config, a: Staged) -> TensorMap:
    itemsize = 1 if c.mainloop == "fp8" else 2
    shape, strides = (a.k, p.m, a.terms * p.a_matrices), (a.k * itemsize, a.k * itemsize * p.m)
    box = (128 // itemsize, c.block_m // c.m_subtiles, 1)
    return TensorMap(a.data, itemsize, shape, strides, box, 128)


def _b_map(p: Matmul, c: Config) -> TensorMap:
    stored_rows = product.stored_shape(p)[0]
    pitch = product.scale_blocks(p) * p.b.format.block_size // 2
    box_rows, box_bytes = c.stored_shape[0], c.stored_shape[1] // 2
    matrices = p.batch if p.b.batched else 1
    if p.epilogue.activation in ("silu", "gelu"):
        # All gates are stored before all up projections. An axis of length 2 makes them alternate.
        shape, strides = (pitch, 2, p.n // 2, matrices), (pitch * p.n // 2, pitch, pitch * p.n)
        box = (box_bytes, 2, box_rows // 2, 1)
        return TensorMap(Pointer("b"), 1, shape, strides, box, box_bytes)
    return TensorMap(
        Pointer("b"),
        1,
        (pitch, stored_rows, matrices),
        (pitch, pitch * stored_rows),
        (box_bytes, box_rows, 1),
        box_bytes,
    )


def _tensor_maps(p: Matmul, target: Target, c: Config, a: Staged) -> list[TensorMap]:
    """The kernel's `a_map` and `b_map`, and its `last_a_map` and `out_map` where it has them."""
    a_map = _a_map(p, c, a)
    box_k, box_m, _ = a_map.box
    maps = [a_map, _b_map(p, c)]
    if not p.grouped:
        maps.append(replace(a_map, box=(box_k, (p.m - 1) % box_m + 1, 1)))
    if config.uses_tma_store(p, target, c):
        shape, strides = (p.n, p.m, p.batch), (2 * p.n, 2 * p.n * p.m)
        maps.append(TensorMap(Pointer("out"), 2, shape, strides, (64, box_m, 1), 128))
    return maps


def _clusters(p: Matmul, target: Target, c: Config) -> int:
    if c.schedule != "data_parallel":
        return target.sm_count
    return min(product.tiles(p, c), target.sm_count) if c.is_persistent else product.tiles(p, c)


def _plan(name: str, p: Matmul, target: Target, c: Config) -> LaunchPlan:
    scratch = Scratch()
    if c.mainloop == "fp8":
        a = fp8.stage(p, target, scratch)
    else:
        a = activations.stage(p, target, scratch, c.a_form)
    scheduler = config.tile_scheduler(target, c)
    macros = {
        **product.macros(name, p, a, c, c.a_form),
        **scheduler.macros(p),
        **config.macros(p, target, c, a),
    }
    arguments = (
        *_tensor_maps(p, target, c, a),
        *product.arguments(p, a, c),
        a.data,
        scheduler.scratch(scratch),
        i32(a.k),
        i32(scheduler.fixup_stages),
    )
    launch = Launch(
        compile_kernel("cuda/gemm_sm90/gemm.cu", target, macros),
        name,
        (_clusters(p, target, c) * c.k_splits, 1, 1),
        128 * (c.consumer_warpgroups + 1),
        arguments,
        config.shared_bytes(p, target, c),
        cluster=(c.k_splits, 1, 1),
        dependent=True,
    )
    return LaunchPlan((*a.steps, launch), scratch.nbytes)


PLANNER = Planner(choice.why_not, choice.configs, estimate, _plan)
