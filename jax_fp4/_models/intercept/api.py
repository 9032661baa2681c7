"""`intercept` and `quantize_for`."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fp4._arrays import paths
from jax_fp4._arrays.adapted import Adapted, base_of
from jax_fp4._arrays.array import FP4Array
from jax_fp4._arrays.formats import DENSE_DTYPES, check_format, dense_dtype
from jax_fp4._arrays.paths import Filter
from jax_fp4._arrays.shardings import dense_sharding
from jax_fp4._models.intercept import jaxprs, uses
from jax_fp4._models.intercept.interpreter import Interpreter
from jax_fp4._models.intercept.products import Context, Observer
from jax_fp4._models.intercept.uses import Blocking
from jax_fp4._models.intercept.views import Marks, Packed, Weight
from jax_fp4._models.tree import placed_as
from jax_fp4._ops.quantize.quantize import Quantizer, quantize

_PACKED = (FP4Array, Adapted)


def intercept(
    f: Callable[..., Any],
    *,
    dtype: DTypeLike | None = None,
    quantize_a: Quantizer | str | None = None,
    quantize_b: Quantizer | str | None = None,
    quantize_grad: Quantizer | str | None = None,
    include: Filter = None,
    exclude: Filter = None,
) -> Callable[..., Any]:
    """`f`, for arguments that hold `FP4Array`s or `lora.Adapted` weights. Call it under `jit`.

    `f` sees dense arrays, and its products with them run on the FP4 kernels. Weights stay packed
    through casts, transposes, reshapes, slices, look-ups, sharding and control flow. Any other use
    dequantises one, with a `FallbackWarning` that names it.

    Args:
        f: any function that `jax.jit` could trace. Arguments that are not arrays stay as they are.
        dtype: what `f` sees. By default the commonest among the call's floating-point arrays, or
            bfloat16 if there is none.
        quantize_a, quantize_b, quantize_grad: as in `matmul`, for the products with a weight of
            the first argument, dense ones too. Each product and loop step gets its own random bits.
        include, exclude: the weights that the quantisers apply to, as in `quantize_for`.

    Example:
        >>> import jax, jax.numpy as jnp, jax_fp4
        >>> def model(params, x):
        ...     return jnp.einsum("td,hd->th", x, params["w"].astype(x.dtype))
        >>> params = {"w": jax_fp4.quantize(jnp.ones((2, 64)), "mxfp4")}
        >>> jax.jit(jax_fp4.intercept(model))(params, jnp.ones((1, 64))).tolist()
        [[64.0, 64.0]]
    """
    _check_callable("intercept", f)
    if dtype is not None:
        dense_dtype("intercept", "dtype", dtype, fix="Cast the weights inside `f`.")
    given = {"quantize_a": quantize_a, "quantize_b": quantize_b, "quantize_grad": quantize_grad}
    quantizers = {
        name: q if isinstance(q, Quantizer) else Quantizer(q)
        for name, q in given.items()
        if q is not None
    }
    if not quantizers and (include is not None or exclude is not None):
        raise ValueError(
            "intercept: `include` and `exclude` choose where the quantisers apply, and none was "
            "given. To choose which weights are packed, pass them to jax_fp4.quantize_for."
        )
    interpreter = Interpreter()

    @functools.wraps(f, updated=())
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        call = _Call(f, args, kwargs, dtype, dense_weights=bool(quantizers))
        call.trace()
        chosen: set[str] = set()
        if quantizers:
            ordinary = {name: use.is_ordinary for name, use in call.uses().items()}
            ordinary |= {n: True for n, x in call.params.items() if isinstance(x, _PACKED)}
            chosen = uses.choose("intercept", ordinary, list(call.params), include, exclude)
        return call.run(interpreter, Context(quantizers), dict.fromkeys(chosen, Marks()))

    return intercepted


def quantize_for(
    f: Callable[..., Any],
    params: Any,
    *args: Any,
    format: str,
    scale_rule: str | None = None,
    include: Filter = None,
    exclude: Filter = None,
) -> Any:
    """`params` with each weight that `f(params, *args)` multiplies quantised along the summed axes.

    `f` is only traced, so `args` may be `jax.ShapeDtypeStruct`s. The weights are converted one at a
    time and keep their sharding. `jax_fp4.summary` shows the outcome, and `intercept` runs it.

    Args:
        format, scale_rule: as in `quantize`.
        include, exclude: as in `quantize_tree`. Routers (products that feed a `top_k`), tables
            that are looked up, and weights that are summed along different axes in different
            places stay dense unless `include` names them.

    Example:
        >>> import jax.numpy as jnp, jax_fp4
        >>> def model(p, ids):
        ...     return jnp.einsum("td,hdk->thk", p["embed"][ids], p["query"])
        >>> params = {"embed": jnp.ones((10, 32)), "query": jnp.ones((4, 32, 8))}
        >>> jax_fp4.quantize_for(model, params, jnp.arange(3), format="nvfp4")["query"]
        FP4Array(nvfp4[4, 32, 8], axis=-2)
    """
    check_format("quantize_for", format)
    Quantizer(format, scale_rule=scale_rule)  # Refuses a wrong rule before the model is traced.
    chosen = choose_weights("quantize_for", f, params, args, include, exclude)
    names, leaves, structure = paths.flatten(params, *_PACKED)
    for i, (name, x) in enumerate(zip(names, leaves, strict=True)):
        if name not in chosen:
            continue
        convert = functools.partial(rounded, blocking=chosen[name], format=format, rule=scale_rule)
        with paths.naming("quantize_for", name):
            if isinstance(x, jax.ShapeDtypeStruct):
                leaves[i] = jax.eval_shape(convert, x)
            else:
                leaves[i] = placed_as(convert(x), x)
    return structure.unflatten(leaves)


def choose_weights(
    caller: str,
    f: Callable[..., Any],
    params: Any,
    args: Sequence[Any],
    include: Filter,
    exclude: Filter,
) -> dict[str, Blocking]:
    """The dense weights that `quantize_for` converts, by their paths in `params`."""
    _check_callable(caller, f)
    call = _Call(f, (params, *args), {}, None, dense_weights=True)
    call.trace()
    found = call.uses()
    ordinary = {name: use.is_ordinary for name, use in found.items()}
    chosen = uses.choose(caller, ordinary, list(call.params), include, exclude)
    return {n: use.blocking(call.params[n].shape) for n, use in found.items() if n in chosen}


def observing(
    f: Callable[..., Any], chosen: Mapping[str, Blocking], observe: Observer
) -> Callable[..., Any]:
    """`f`, which also calls `observe` while tracing each product with a `chosen` dense weight.

    Its arguments are the weight's path, `x`, `matrices`, `columns` and `group_sizes`, where the
    weight is taken as `Blocking.matrices` gives it, `[count, K, N]`:

    - `x` is `[B, M, k]`, and `x[b]` meets the matrix `matrices[b]`; `group_sizes` is None.
    - Or for experts `x` is `[M, k]`, and its `g`th group of rows meets `matrices[g]`.
    - `columns [k]` says where in K each column of `x` lies: all of them, unless K is cut.

    None of them is sharded along an explicit mesh axis.
    """

    def marks(blocking: Blocking) -> Marks:
        own_axes = blocking.stacked, blocking.axes
        arrays = (
            jnp.arange(blocking.size(own)).reshape([blocking.shape[i] for i in own])
            for own in own_axes
        )
        return Marks(tuple(arrays), own_axes)

    def observed(*args: Any) -> Any:
        call = _Call(f, args, {}, None, dense_weights=True)
        call.trace()
        views = {name: marks(blocking) for name, blocking in chosen.items()}
        return call.run(Interpreter(observe), Context({}), views)

    return observed


class _Call:
    """A call of the model. Its jaxpr takes the weights and NumPy arrays, and closes over the rest.

    Attributes:
        params: the leaves of the first argument, by path.
        inputs: the places, among all leaves, of those that the jaxpr takes.
    """

    def __init__(self, f: Any, args: Any, kwargs: Any, dtype: Any, dense_weights: bool) -> None:
        names, params, _ = paths.flatten(args[0] if args else (), *_PACKED)
        self.params = dict(zip(names, params, strict=True))
        others, self._leaves, self._structure = paths.flatten((args, kwargs), *_PACKED)
        self._names = names + [f"argument {name[2:]}" for name in others[len(names) :]]
        self._count, self._f, self._dtype = len(names), f, dtype
        self.inputs = [
            i
            for i, x in enumerate(self._leaves)
            if isinstance(x, (*_PACKED, jax.ShapeDtypeStruct))
            or (isinstance(x, np.ndarray) and x.dtype.kind not in "OSU")
            or (dense_weights and i < len(names) and _is_dense_weight(x))
        ]

    def trace(self) -> None:
        def function(*arrays: jax.Array) -> Any:
            given = dict(zip(self.inputs, arrays, strict=True))
            leaves = [given.get(i, x) for i, x in enumerate(self._leaves)]
            args, kwargs = self._structure.unflatten(leaves)
            return self._f(*args, **kwargs)

        dtype = jnp.dtype(self._dtype or _commonest_dtype(self._leaves))
        types = [_dense_type(self._leaves[i], dtype) for i in self.inputs]
        try:
            self._program, self._rebuild = jaxprs.trace(function, types)
        except TypeError as error:
            if dtype.name in str(error) and any(isinstance(x, _PACKED) for x in self._leaves):
                error.add_note(
                    f"intercept: `f` saw its FP4 weights as {dtype}. If it expects another type, "
                    "pass that as `dtype`."
                )
            raise

    def uses(self) -> dict[str, uses.Use]:
        weights = [i < self._count and _is_dense_weight(self._leaves[i]) for i in self.inputs]
        pairs = zip(self.inputs, weights, strict=True)
        return uses.find(self._program, [self._names[i] if weight else None for i, weight in pairs])

    def run(self, interpreter: Interpreter, context: Context, chosen: Mapping[str, Marks]) -> Any:
        arguments = []
        for i, v in zip(self.inputs, self._program.jaxpr.invars, strict=True):
            x, name = self._leaves[i], self._names[i]
            label = name or "argument 0"
            if isinstance(x, _PACKED):
                x = Weight(Packed(x, tuple(range(x.ndim))), None, label, v.aval, name in chosen)
            else:
                x = jnp.asarray(x)
                x = Weight(chosen[name], x, name, v.aval, True) if name in chosen else x
            arguments.append(x)

        def result(x: Any) -> Any:
            is_packed = isinstance(x, Weight) and isinstance(x.view, Packed)
            if is_packed and x.whole and list(x.view.order) == sorted(x.view.order):
                return x.view.array
            x = interpreter.dense(x, "a result of `f`")
            return x if isinstance(x, jax.Array) else jnp.asarray(x)

        return self._rebuild(list(map(result, interpreter.run(self._program, arguments, context))))


def _check_callable(caller: str, f: Any) -> None:
    if not callable(f):
        raise TypeError(
            f"{caller}: `f` must be a function whose first argument is the parameters, such as "
            f"model.apply; got {type(f).__name__}."
        )


def _is_float(x: Any) -> bool:
    if not jaxprs.is_array(x) or not jnp.issubdtype(x.dtype, jnp.floating):
        return False
    return jax.dtypes.canonicalize_dtype(x.dtype).name in DENSE_DTYPES


def _is_dense_weight(x: Any) -> bool:
    return _is_float(x) and x.ndim >= 2


def _commonest_dtype(leaves: Sequence[Any]) -> Any:
    # A Python scalar becomes a weakly typed array under `jit`, and must not count there either.
    arrays = (x for x in leaves if _is_float(x) and not getattr(x, "weak_type", False))
    counts = collections.Counter(jax.dtypes.canonicalize_dtype(x.dtype) for x in arrays)
    return max(counts, key=counts.__getitem__, default=jnp.bfloat16)


def _dense_type(x: Any, dtype: DTypeLike) -> Any:
    if not isinstance(x, _PACKED):
        return x
    base = base_of(x)
    return jax.typeof(base.data).update(
        shape=base.shape, dtype=dtype, sharding=dense_sharding(base)
    )


@functools.partial(jax.jit, static_argnames=("blocking", "format", "rule"))
def rounded(x: jax.Array, blocking: Blocking, format: str, rule: str | None = None) -> FP4Array:
    """`x` in FP4. Each layer and expert gets a global scale of its own, wherever its axis lies."""
    last = max(blocking.axes + blocking.stacked)
    leading = [i for i in range(last + 1) if i not in blocking.axes]
    order = [*leading, *blocking.axes, *range(last + 1, x.ndim)]
    axis = range(len(leading), last + 1)
    w = quantize(x.transpose(order), format, axis=axis, scale_rule=rule)
    return w.transpose([order.index(i) for i in range(x.ndim)])
