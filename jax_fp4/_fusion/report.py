"""`explain_fusion`: what each product of a program was fused with, and what stopped more."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jax_fp4._backend import serve
from jax_fp4._fusion import search
from jax_fp4._fusion.experts import Routed
from jax_fp4._fusion.expressions import Unfusable
from jax_fp4._fusion.graph import Graph
from jax_fp4._fusion.groups import Chain
from jax_fp4._fusion.rewrite import fused_p
from jax_fp4._ops.matmul import explain
from jax_fp4_kernels.core.problem import Matmul, Mlp
from jax_fp4_kernels.core.target import Target


@dataclasses.dataclass(frozen=True)
class FusedCall:
    """One call of a kernel in a program.

    Attributes:
        kernel: its name, as in `Plan`.
        products: the sizes of each product that it computes.
        sources: the line of your code that made each product.
        fused: the steps that run inside it.
        obstacles: why the steps beside it do not.
    """

    kernel: str
    products: tuple[str, ...]
    sources: tuple[str, ...]
    fused: tuple[str, ...] = ()
    obstacles: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [
            f"{self.kernel}: {'; '.join(self.products)}",
            *(f"at {source}" for source in dict.fromkeys(self.sources)),
            *(f"fused: {step}" for step in self.fused),
            *(f"not fused: {obstacle}" for obstacle in self.obstacles),
        ]
        return "\n  ".join(lines)


class FusionReport(tuple[FusedCall, ...]):
    """The calls of a program, in order. Printing it shows repeated calls once, with a count."""

    def __repr__(self) -> str:
        counts = collections.Counter(self)
        lines = (f"{count} x {call}" for call, count in counts.items())
        return "\n".join(lines) or "The function has no FP4 product."


def explain_fusion(f: Callable[..., Any], *args: Any, target: str | None = None) -> FusionReport:
    """Says what `intercept` fuses into each product of `f(*args)`, and why not more. Needs no GPU.

    It compiles the kernels for one device. The body of a loop is reported once.

    Args:
        f: a function that `jax_fp4.intercept` returned, or one that calls such a function.
        args: its arguments, or their stand-ins from `jax.eval_shape`.
        target: as in `explain`. Nothing is fused on a CPU.

    Returns:
        A tuple with an entry for each kernel call, which prints as a report. Each entry has the
        attributes `kernel`, `products`, `sources`, `fused` and `obstacles`.

    Example:
        >>> import jax, jax.numpy as jnp, jax_fp4
        >>> layer = jax_fp4.intercept(lambda w, x: jnp.sin(x + x @ w))
        >>> w = jax_fp4.quantize(jnp.ones((64, 64)), "nvfp4", axis=0)
        >>> (call,) = jax_fp4.explain_fusion(layer, w, jnp.ones((4, 64)), target="cpu")
        >>> call.kernel, call.products
        ('cpu', ('M=4 N=64 K=64',))
    """
    platform, gpu = explain.resolve(target)
    return FusionReport(_calls(explain.trace(f, args), platform, gpu))


def _calls(jaxpr: Any, platform: str, gpu: Target | None) -> Iterator[FusedCall]:
    # The groups of products that have nothing fused are not kept, so they are found again.
    alone = {id(eqn): group for group in search.find_products(Graph(jaxpr)) for eqn in group.eqns}
    for eqn in jaxpr.eqns:
        if eqn.primitive is fused_p:
            yield from _fused_calls(eqn, platform, gpu)
            continue
        for problem, plan in explain.plans_of(eqn, platform, gpu):
            group = alone.get(id(eqn))
            if group is None:
                obstacles: tuple[str, ...] = (
                    (_why_no_group(problem),) if isinstance(problem, Matmul) else ()
                )
            elif group.is_one_product:
                obstacles = tuple(map(_describe_obstacle, group.obstacles))
            else:
                obstacles = (
                    "only jax_fp4.intercept fuses, and not in code that it differentiates",
                )
            yield FusedCall(plan.kernel, _sizes(problem), (_line(eqn),), _steps(problem), obstacles)
        for body in jaxprs_in_params(eqn.params):
            yield from _calls(body, platform, gpu)


def _why_no_group(problem: Matmul) -> str:
    if problem.a.is_fp4:
        return "the activations are already FP4; pass dense ones with `quantize_a` instead"
    if problem.out_matrices > 1:
        return "batches of matrices are not fused"
    return "the product has transposed axes, a `kernel` or a `precision` above TF32's"


def _fused_calls(eqn: JaxprEqn, platform: str, gpu: Target | None) -> Iterator[FusedCall]:
    group, unfused = eqn.params["group"], eqn.params["unfused"].jaxpr
    choice = serve.optional_kernel(group.problem, gpu, None)
    if choice is None or choice.kernel is None:
        steps = "; ".join(_steps(group.problem))
        reason = f"no kernel on {platform if gpu is None else gpu.name} takes all this: {steps}"
        for call in _calls(unfused, platform, gpu):
            own = call.obstacles if isinstance(group, Chain | Routed) else ()
            yield dataclasses.replace(call, obstacles=(reason, *own))
        return
    sources, reasons = (
        tuple(map(_line, group.eqns)),
        tuple(map(_describe_obstacle, group.obstacles)),
    )
    yield FusedCall(
        choice.kernel.name, _sizes(group.problem), sources, _steps(group.problem), reasons
    )


def _sizes(problem: Matmul | Mlp) -> tuple[str, ...]:
    if isinstance(problem, Mlp):
        return _sizes(problem.up) + _sizes(problem.down)
    count = f"{'experts' if problem.grouped else 'batch'}={problem.batch} " * (problem.batch > 1)
    return tuple(f"{count}M={problem.m} N={n} K={problem.k}" for n in problem.part_columns.values())


def _steps(problem: Matmul | Mlp) -> tuple[str, ...]:
    if isinstance(problem, Mlp):
        routing = ("the routing of the tokens and their weighted sum",) * bool(problem.routing)
        return (*routing, *_steps(problem.up), "the next product", *_steps(problem.down))
    function, request = problem.epilogue.function, problem.quantize_a
    steps = (
        problem.prologue and f"before the product, {problem.prologue}",
        problem.rotation and f"a rotation of size {problem.rotation}",
        problem.saved and "writing a value that other steps need",
        request and f"quantising to {request.format}",
        problem.parts and f"{len(problem.parts)} weights that share their input",
        problem.epilogue.bias and "adding a vector",
        function and f"after the product, {function.expression}",
    )
    return tuple(step for step in steps if isinstance(step, str))


def _describe_obstacle(obstacle: Unfusable) -> str:
    eqn = obstacle.equation
    return obstacle.reason if eqn is None else f"{obstacle.reason} (`{_name(eqn)}` at {_line(eqn)})"


def _name(eqn: JaxprEqn) -> str:
    return eqn.params["name"] if eqn.primitive.name == "jit" else eqn.primitive.name


def _line(eqn: JaxprEqn) -> str:
    return source_info_util.summarize(eqn.source_info)
