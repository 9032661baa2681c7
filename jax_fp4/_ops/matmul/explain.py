"""`explain`: which kernel a call runs, and why."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from jax_fp4._backend import devices, dispatch, serve
from jax_fp4._fusion.rewrite import fused_p
from jax_fp4._ops.matmul.dense import matmul
from jax_fp4._ops.matmul.grouped import grouped_matmul
from jax_fp4._ops.matmul.layer_primitive import layer_p
from jax_fp4._ops.matmul.layers import mlp, moe
from jax_fp4._ops.matmul.primitives import matmul_p
from jax_fp4_kernels.core.plan import Binary, Launch, Step
from jax_fp4_kernels.core.problem import Matmul, Mlp, Operand
from jax_fp4_kernels.core.target import Target


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How a product runs on one device. `jax_fp4.explain` makes it; printing it shows it all.

    Attributes:
        kernel: the kernel's name, as a profiler shows it; or "cpu", or "reference" for plain XLA.
            A layer that is composed of two products has both names, joined by " + ".
        family: what `kernel=` calls it.
        target: a GPU architecture such as "sm_90", or else the platform.
        reason: why it was chosen.
        run_on_hardware: whether it has passed its tests on the target's hardware. If not, it has
            only been compiled or emulated, and is checked on the device before its first use.
        scratch_bytes: the device memory that a GPU kernel takes beside operands and result.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((256, 64)), "nvfp4", axis=0)
        >>> plan = jax_fp4.explain(jnp.ones((4, 256)), w, target="cpu")
        >>> plan.family, plan.scratch_bytes
        ('cpu', 0)
    """

    kernel: str
    family: str
    target: str
    reason: str
    run_on_hardware: bool = True
    scratch_bytes: int = 0
    _call: tuple[str, ...] = ()
    _steps: tuple[Step, ...] = ()

    @property
    def binaries(self) -> tuple[bytes, ...]:
        """The cubins or AMD code objects of a GPU kernel, in the order of their first launch."""
        return tuple(binary.image for binary in self._binaries())

    def assembly(self) -> str:
        """The PTX or AMDGCN text of `binaries`, where their compiler gave any."""
        return "\n".join(binary.assembly for binary in self._binaries())

    def _binaries(self) -> list[Binary]:
        return list(dict.fromkeys(s.binary for s in self._steps if isinstance(s, Launch)))

    def __repr__(self) -> str:
        lines = [*self._call, f"reason: {self.reason}", *map(_describe_step, self._steps)]
        if self.scratch_bytes:
            lines.append(f"scratch: {self.scratch_bytes:,} bytes")
        if not self.run_on_hardware:
            lines.append(
                f"never run on {self.target} hardware by this project; checked on first use"
            )
        return "\n  ".join([f"{self.kernel} on {self.target}", *lines])


def explain(a: Any, b: Any, *, target: str | None = None, **options: Any) -> Plan:
    """Says how `matmul(a, b, **options)` would run, compiling its kernel. Needs no GPU.

    Args:
        a, b: `matmul`'s operands, or their stand-ins from `jax.eval_shape`. For a sharded product,
            give the shapes of one shard.
        target: "cpu", or a GPU architecture such as "sm_90" or "gfx950". By default the attached
            GPU, or else the one that `JAX_FP4_TARGET` names, or else the default device.
        options: `matmul`'s. With `group_sizes`, the call is to `grouped_matmul`. With `down`,
            it is to `mlp`, or with `experts` and `weights` too, to `moe`; `b` is then `gate_up`.

    Example:
        >>> import jax, jax.numpy as jnp, jax_fp4
        >>> w = jax.eval_shape(lambda: jax_fp4.quantize(jnp.ones((256, 64)), "nvfp4", axis=0))
        >>> jax_fp4.explain(jnp.ones((4, 256)), w, target="cpu").kernel
        'cpu'
    """
    platform, gpu = resolve(target)
    function: Callable[..., jax.Array] = grouped_matmul if "group_sizes" in options else matmul
    if "down" in options:
        function = moe if "experts" in options else mlp
    jaxpr = trace(lambda a, b, options: function(a, b, **options), (a, b, options))
    plans = [plan for _, plan in _plans(jaxpr, platform, gpu)]
    if not plans:
        where = platform if gpu is None else gpu.name
        return Plan("reference", "reference", where, "neither operand is FP4")
    return plans[0] if len(plans) == 1 else _joined(*plans)


def trace(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The jaxpr of `function(*args)`. Leaves that have no shape, such as strings, stay static."""
    leaves, tree = jax.tree.flatten(args)
    arrays = {
        i: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, True))
        for i, x in enumerate(leaves)
        if isinstance(getattr(x, "shape", None), tuple)
    }

    def call(traced: dict[int, jax.Array]) -> list[jax.Array]:
        out = function(*jax.tree.unflatten(tree, [traced.get(*pair) for pair in enumerate(leaves)]))
        return [x for x in jax.tree.leaves(out) if isinstance(x, jax.Array)]

    return jax.make_jaxpr(call)(arrays).jaxpr


def resolve(name: str | None) -> tuple[str, Target | None]:
    """The platform that a `target` argument stands for, and the GPU if it is one."""
    if name == "cpu":
        return name, None
    known = [t for platform in dispatch.GPU_PLATFORMS if (t := dispatch.target_of(platform))]
    if name is None:
        return (known[0].platform, known[0]) if known else (jax.default_backend(), None)
    # The attached GPU knows its own number of SMs.
    target = next((t for t in known if t.name == name), None) or devices.named_target(name)
    return target.platform, target


def _plans(jaxpr: Any, platform: str, gpu: Target | None) -> Iterator[tuple[Matmul | Mlp, Plan]]:
    for equation in jaxpr.eqns:
        # The steps of an input transform or an adapter may share their product's launch.
        problem = equation.params["group"].problem if equation.primitive is fused_p else None
        if problem and gpu and (choice := serve.optional_kernel(problem, gpu, None)):
            is_layer = isinstance(problem, Mlp)
            call = (_describe_layer(problem),) if is_layer else _describe_call(problem, problem)
            yield problem, _plan(choice, gpu.name, call)
            continue
        yield from plans_of(equation, platform, gpu)
        for body in jaxprs_in_params(equation.params):
            yield from _plans(body, platform, gpu)


def plans_of(
    equation: Any, platform: str, gpu: Target | None
) -> Iterator[tuple[Matmul | Mlp, Plan]]:
    """The problem and plan of each kernel call, if the equation is a product or a layer."""
    if equation.primitive not in (matmul_p, layer_p):
        return
    operation, where = equation.params["operation"], platform if gpu is None else gpu.name
    kernel = (operation.product if equation.primitive is matmul_p else operation.layer).kernel
    types = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
    problem = _problem(operation, types)
    if isinstance(problem, Matmul) and serve.is_empty(problem):
        yield problem, Plan("reference", "reference", where, "there is nothing to multiply")
    elif isinstance(problem, Matmul):
        choice = serve.choose(problem, platform, gpu, kernel)
        yield problem, _plan(choice, where, _describe_call(problem, choice.problem))
    elif problem and (whole := serve.optional_kernel(problem, gpu, kernel)):
        yield problem, _plan(whole, where, (_describe_layer(problem),))
    else:
        yield from _plans(jax.make_jaxpr(operation.in_steps)(*types).jaxpr, platform, gpu)


def _problem(operation: Any, types: list[jax.ShapeDtypeStruct]) -> Matmul | Mlp | None:
    found = []
    jax.eval_shape(lambda *leaves: found.append(operation.problem(*leaves)), *types)
    return found[0]


def _plan(choice: dispatch.Choice, where: str, call: tuple[str, ...]) -> Plan:
    kernel, plan = choice.kernel, choice.plan
    if kernel is None or plan is None:
        return Plan(choice.family, choice.family, where, choice.reason, _call=call)
    facts = where in kernel.ran_on, plan.scratch_bytes
    return Plan(kernel.name, choice.family, where, choice.reason, *facts, call, plan.steps)


def _joined(first: Plan, second: Plan) -> Plan:
    """The plan of a layer that is composed of two products."""
    return Plan(
        f"{first.kernel} + {second.kernel}",
        " + ".join(dict.fromkeys([first.family, second.family])),
        first.target,
        "; ".join(dict.fromkeys(["no kernel takes the layer whole", first.reason, second.reason])),
        first.run_on_hardware and second.run_on_hardware,
        max(first.scratch_bytes, second.scratch_bytes),
        first._call + second._call,
        first._steps + second._steps,
    )


def _describe_call(asked: Matmul, served: Matmul) -> tuple[str, ...]:
    count = f"{'experts' if asked.grouped else 'batch'}={asked.batch}"
    lines = [
        f"product: {_describe_operand(asked.a)} x {_describe_operand(asked.b)} -> "
        f"{asked.out_dtype}, {count} M={asked.m} N={asked.n} K={asked.k}"
    ]
    if asked.prologue is not None:
        rotation = f", then a rotation of size {asked.rotation}" if asked.rotation else ""
        lines.append(f"fused before the product: {asked.prologue}{rotation}")
    if asked.quantize_a is not None:
        by = "the kernel" if served.quantize_a is not None else "a call before the kernel"
        lines.append(f"a is quantised to {asked.quantize_a.format} by {by}")
    if asked.round_b_to_fp8:
        lines.append("the kernel may round the weights to fp8")
    if (asked.a.layout, asked.b.layout) != (served.a.layout, served.b.layout):
        lines.append("operands are converted to the plain layout on every call")
    if left := asked.epilogue.split(served.epilogue.steps)[1].steps:
        lines.append(f"XLA applies the {' and '.join(left)} after the kernel")
    return tuple(lines)


def _describe_layer(p: Mlp) -> str:
    routing = (
        "" if p.routing is None else f"experts={p.routing.experts} choices={p.routing.choices} "
    )
    up, down = p.up, p.down
    activation = up.epilogue.function.expression if up.epilogue.function else "no activation"
    return (
        f"layer: {up.a_values} x {_describe_operand(up.b)}, {activation}, {down.a_values} x "
        f"{_describe_operand(down.b)} -> {down.out_dtype}, {routing}M={p.tokens} K={up.k} "
        f"F={down.k} D={down.n}"
    )


def _describe_operand(operand: Operand) -> str:
    return operand.dtype if operand.layout == "plain" else f"{operand.dtype} ({operand.layout})"


def _describe_step(step: Step) -> str:
    if not isinstance(step, Launch):
        return f"step: {type(step).__name__}"
    cluster = "" if step.cluster == (1, 1, 1) else f", cluster {step.cluster}"
    return (
        f"launch: {step.symbol}, grid {step.grid}{cluster}, {step.threads} threads, "
        f"{step.shared_bytes:,} shared bytes"
    )
