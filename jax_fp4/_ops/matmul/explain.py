"""`explain`: which kernel a call runs, and why."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import subjaxprs

from jax_fp4._backend import devices, dispatch, serve
from jax_fp4._ops.matmul.dense import matmul
from jax_fp4._ops.matmul.grouped import grouped_matmul
from jax_fp4._ops.matmul.primitives import matmul_p
from jax_fp4_kernels.core.plan import Binary, Launch, Step
from jax_fp4_kernels.core.problem import Matmul, Operand
from jax_fp4_kernels.core.target import Target


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """How a product runs on one device. `jax_fp4.explain` makes it; printing it shows it all.

    Attributes:
        kernel: the kernel's name, as a profiler shows it; or "cpu", or "reference" for plain XLA.
        family: what `kernel=` calls it.
        target: a GPU architecture such as "sm_90", or else the platform.
        reason: why it was chosen.
        run_on_hardware: whether it has passed its tests on the target's hardware. If not, it has
            only been compiled or emulated, and is checked on the device before its first use.
        scratch_bytes: the device memory that a GPU kernel takes beside operands and result.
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
        options: `matmul`'s. With `group_sizes`, the call is to `grouped_matmul`.

    Example:
        >>> import jax, jax.numpy as jnp, jax_fp4
        >>> w = jax.eval_shape(lambda: jax_fp4.quantize(jnp.ones((256, 64)), "nvfp4", axis=0))
        >>> jax_fp4.explain(jnp.ones((4, 256)), w, target="cpu").kernel
        'cpu'
    """
    platform, gpu = _resolve(target)
    where = platform if gpu is None else gpu.name
    problem = _problem(a, b, options)
    if problem is None or serve.is_empty(problem):
        why = "neither operand is FP4" if problem is None else "there is nothing to multiply"
        return Plan("reference", "reference", where, why)

    choice = serve.choose(problem, platform, gpu, options.get("kernel"))
    call = _describe_call(problem, choice.problem)
    if gpu is None or choice.kernel is None or choice.plan is None:
        return Plan(choice.family, choice.family, where, choice.reason, _call=call)
    ran, plan = gpu.name in choice.kernel.ran_on, choice.plan
    return Plan(
        choice.kernel.name,
        choice.family,
        where,
        choice.reason,
        ran,
        plan.scratch_bytes,
        call,
        plan.steps,
    )


def _resolve(name: str | None) -> tuple[str, Target | None]:
    if name == "cpu":
        return name, None
    known = [t for platform in dispatch.GPU_PLATFORMS if (t := dispatch.target_of(platform))]
    if name is None:
        return (known[0].platform, known[0]) if known else (jax.default_backend(), None)
    # The attached GPU knows its own number of SMs.
    target = next((t for t in known if t.name == name), None) or devices.named_target(name)
    return target.platform, target


def _problem(a: Any, b: Any, options: dict[str, Any]) -> Matmul | None:
    """Traces the call, and reads its problem from the primitive that it binds."""
    function = grouped_matmul if "group_sizes" in options else matmul
    leaves, tree = jax.tree.flatten((a, b, options))
    arrays = {
        i: jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype, True))
        for i, x in enumerate(leaves)
        if isinstance(getattr(x, "shape", None), tuple)
    }

    def call(traced: dict[int, jax.Array]) -> jax.Array:
        a, b, options = jax.tree.unflatten(tree, [traced.get(*pair) for pair in enumerate(leaves)])
        return function(a, b, **options)

    problems: list[Matmul] = []
    for equation in _equations(jax.make_jaxpr(call)(arrays).jaxpr):
        if equation.primitive is matmul_p:
            describe = equation.params["operation"].problem
            types = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
            jax.eval_shape(lambda *xs, describe=describe: problems.append(describe(*xs)), *types)
    return problems[0] if problems else None


def _equations(jaxpr: Any) -> Iterator[Any]:
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from _equations(inner)


def _describe_call(asked: Matmul, served: Matmul) -> tuple[str, ...]:
    count = f"{'experts' if asked.grouped else 'batch'}={asked.batch}"
    lines = [
        f"product: {_describe_operand(asked.a)} x {_describe_operand(asked.b)} -> "
        f"{asked.out_dtype}, {count} M={asked.m} N={asked.n} K={asked.k}"
    ]
    if asked.quantize_a is not None:
        by = "the kernel" if served.quantize_a is not None else "a call before the kernel"
        lines.append(f"a is quantised to {asked.quantize_a.format} by {by}")
    if (asked.a.layout, asked.b.layout) != (served.a.layout, served.b.layout):
        lines.append("operands are converted to the plain layout on every call")
    return tuple(lines)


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
