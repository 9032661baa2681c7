"""Plans the launch of gemm.cu, the pipelined `mma.sync` GEMM."""

from jax_fp4_kernels.core.plan import Launch, LaunchPlan, Scratch, i32, i64
from jax_fp4_kernels.core.problem import Matmul, ceil_div
from jax_fp4_kernels.core.target import Feature, Target
from jax_fp4_kernels.cuda.common import activations, product
from jax_fp4_kernels.cuda.common.compiler import compile_kernel
from jax_fp4_kernels.cuda.common.planner import Planner
from jax_fp4_kernels.cuda.gemm_sm80 import choice, config
from jax_fp4_kernels.cuda.gemm_sm80.config import FORM, Config
from jax_fp4_kernels.cuda.gemm_sm80.estimate import estimate


def _plan(name: str, p: Matmul, target: Target, c: Config) -> LaunchPlan:
    scratch = Scratch()
    a = activations.stage(p, target, scratch, FORM)
    scheduler = config.tile_scheduler(target, c)
    macros = product.macros(name, p, a, c) | scheduler.macros(p) | config.macros(p, target, c)
    arguments = (
        a.data,
        *product.arguments(p, a, c),
        i64(activations.term_bytes(p, a)),
        scheduler.scratch(scratch),
        i32(a.k),
        i32(scheduler.fixup_stages),
    )
    # Launch only the CTAs that have work, where that is known. Idle ones would exit at once, and
    # several busy ones would then be placed on the SMs that they left.
    work = scheduler.busiest(product.tiles(p, c), ceil_div(p.k, c.block_k))
    launch = Launch(
        compile_kernel("cuda/gemm_sm80/gemm.cu", target, macros, product.generated(p)),
        name,
        (scheduler.ctas if p.grouped else work.ctas, 1, 1),
        c.threads,
        arguments,
        config.shared_bytes(p, target, c),
        dependent=target.has(Feature.PDL),
    )
    return LaunchPlan((*a.steps, launch), scratch.nbytes)


PLANNER = Planner(choice.why_not, choice.configs, estimate, _plan)
