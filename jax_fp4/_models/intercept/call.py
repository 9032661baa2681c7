"""One call of a model: its arguments, and the jaxpr that it traces to on dense weights."""

import collections
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fp4._arrays import paths
from jax_fp4._arrays.adapted import DenseWeight
from jax_fp4._arrays.formats import DENSE_DTYPES
from jax_fp4._arrays.graph import Graph
from jax_fp4._arrays.shardings import dense_sharding
from jax_fp4._arrays.weights import WEIGHTS, base_of
from jax_fp4._models.intercept import jaxprs, uses
from jax_fp4._models.intercept.views import Marks, Options, Packed, Weight

_LINEN_STATE = ("cache/", "batch_stats/", "intermediates/")  # The collections beside "params".


class Call:
    """A call of `f`, which is traced when this is made.

    The jaxpr takes the packed weights, as dense arrays of `dtype`, and every other array for which
    `is_input(array, is_param)` holds. It closes over the remaining arguments. Its results are those
    of `f`, and any changes that `f` makes to NNX objects among its arguments.

    Attributes:
        params: the leaves of the first argument, by path.
        inputs: the arguments of the jaxpr, by path or description.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        dtype: DTypeLike | None,
        is_input: Callable[[Any, bool], bool],
    ) -> None:
        self._graph = graph = Graph((tuple(args), kwargs), *WEIGHTS)
        first = (jax.tree_util.SequenceKey(0),) * 2
        count = sum(keys[:2] == first for keys in graph.keys)
        names = [paths.joined(keys[2:]) for keys in graph.keys[:count]]
        names += [f"argument {paths.joined(keys[1:])}" for keys in graph.keys[count:]]
        self.params = dict(zip(names, graph.leaves[:count], strict=False))
        self._state = {names[i] for i in graph.state}
        if any(name.startswith("params/") for name in self.params):
            self._state |= {name for name in self.params if name.startswith(_LINEN_STATE)}
        self.places = [
            i
            for i, x in enumerate(graph.leaves)
            if isinstance(x, (*WEIGHTS, jax.ShapeDtypeStruct))
            or (isinstance(x, np.ndarray) and x.dtype.kind not in "OSU")
            or is_input(x, i < count)
        ]
        self.inputs = [(names[i], graph.leaves[i]) for i in self.places]

        def function(*arrays: jax.Array) -> Any:
            given = dict(zip(self.places, arrays, strict=True))
            copied, report = graph.watched(given.get(*pair) for pair in enumerate(graph.leaves))
            return report(f(*copied[0], **copied[1]))

        dtype = jnp.dtype(dtype or _likely_dtype(graph.leaves[:count], graph.leaves))
        types = [_dense_type(x, dtype) for _, x in self.inputs]
        try:
            self.program, self._rebuild = jaxprs.trace(function, types)
        except TypeError as error:
            if dtype.name in str(error) and any(isinstance(x, WEIGHTS) for x in graph.leaves):
                error.add_note(
                    f"intercept: `f` saw its FP4 weights as {dtype}. If it expects another type, "
                    "pass that as `dtype`."
                )
            if "FP4Array" in str(error):
                error.add_note(
                    "jax_fp4: `f` sees an FP4 weight as dense only if it is among its arguments. "
                    "Pass the weights to `f`, and do not close over them."
                )
            raise
        except Exception as error:
            _explain_outside_state(error)
            raise

    def uses(self) -> dict[str, uses.Use]:
        """How the jaxpr uses the packed weights, and the dense ones of the first argument."""
        names = [
            name if isinstance(x, WEIGHTS) or is_dense_weight(x, name in self.params) else None
            for name, x in self.inputs
        ]
        found = uses.find(self.program, names)
        for name in self._state & found.keys():
            found[name].state = True
        return found

    def arguments(
        self, values: Sequence[Any], chosen: Mapping[str, tuple[Options, Marks]]
    ) -> list[Any]:
        """The interpreter's arguments. Packed weights and `chosen` ones become `Weight`s."""
        arguments: list[Any] = []
        for (name, _), x, v in zip(self.inputs, values, self.program.jaxpr.invars, strict=True):
            options, marks = chosen.get(name, ((), Marks()))
            if isinstance(x, WEIGHTS):
                view = Packed(x, tuple(range(x.ndim)), marks)
                arguments.append(Weight(view, None, name or "argument 0", v.aval, options))
            elif name in chosen:
                arguments.append(Weight(marks, jnp.asarray(x), name, v.aval, options))
            else:
                arguments.append(x if isinstance(x, jax.Array) else jnp.asarray(x))
        return arguments

    def finish(self, results: Sequence[Any]) -> Any:
        """The result of `f` from those of the jaxpr. Its NNX arguments are updated too."""
        try:
            return self._graph.update(self._rebuild(results))
        except Exception as error:
            _explain_outside_state(error)
            raise


def _explain_outside_state(error: Exception) -> None:
    if type(error).__name__ == "TraceContextError":  # Flax's, which may not be installed.
        error.add_note(
            "jax_fp4: `f` changes the state of an NNX model that is not among its arguments. Pass "
            "the model to it, as in nnx.jit(jax_fp4.intercept(lambda m, x: m(x)))(model, x)."
        )


def check_callable(caller: str, f: Any) -> None:
    linen = sys.modules.get("flax.linen")
    if not callable(f) or (linen and isinstance(f, linen.Module) and f.scope is None):
        raise TypeError(
            f"{caller}: `f` must be a function whose first argument is the parameters, such as "
            f"model.apply; got {type(f).__name__}."
        )


def is_dense_weight(x: Any, is_param: bool) -> bool:
    return is_param and _is_float(x) and x.ndim >= 2


def _is_float(x: Any) -> bool:
    if not jaxprs.is_array(x) or not jnp.issubdtype(x.dtype, jnp.floating):
        return False
    return jax.dtypes.canonicalize_dtype(x.dtype).name in DENSE_DTYPES


def _likely_dtype(params: Sequence[Any], leaves: Sequence[Any]) -> Any:
    """The dtype that the FP4 weights probably had while they were dense."""
    # A 16-bit model often has many float32 gains, which would outnumber its one embedding table.
    matrices = [x for x in params if _is_float(x) and x.ndim == 2]
    largest = max(matrices, key=lambda x: x.size, default=None)
    if largest is not None and largest.dtype.itemsize == 2:
        return largest.dtype
    # A Python scalar becomes a weakly typed array under `jit`, and must not count there either.
    arrays = (x for x in leaves if _is_float(x) and not getattr(x, "weak_type", False))
    counts = collections.Counter(jax.dtypes.canonicalize_dtype(x.dtype) for x in arrays)
    return max(counts, key=counts.__getitem__, default=jnp.bfloat16)


def _dense_type(x: Any, dtype: DTypeLike) -> Any:
    if not isinstance(x, WEIGHTS):
        return x
    base = base_of(x)
    if isinstance(base, DenseWeight):
        return jax.typeof(base.values)
    return jax.typeof(base.data).update(shape=x.shape, dtype=dtype, sharding=dense_sharding(x))
