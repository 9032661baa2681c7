"""`save`: writes FP4 and dense arrays to one safetensors file."""

import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_fp4._arrays import paths
from jax_fp4._arrays.graph import Graph, is_nnx
from jax_fp4._arrays.weights import WEIGHTS
from jax_fp4._checkpoints import safetensors_file, saved
from jax_fp4._models.layer import Layer
from jax_fp4._models.names import unboxed
from jax_fp4._models.tree import is_dense
from jax_fp4_kernels.core.atomic import staged


def save(path: str | os.PathLike[str], arrays: Any) -> None:
    """Writes arrays to a safetensors file that `load` reads on any device, in any later release.

    FP4 arrays are stored in the plain layout with their shape and axis. The file is replaced
    atomically, so a failure leaves what was there. One tensor at a time is brought to the host.

    Args:
        path: the file to write, in a folder that exists.
        arrays: a mapping from names to arrays, or any pytree of them. An array may be an
            `FP4Array`, a `Transformed` or `lora.Adapted` weight, or a JAX or NumPy array. A nested
            one is named by its keys joined with dots, so `assign(tree, load(path))` restores the
            tree. Functions are left out. So are an NNX or Equinox model's settings that are not
            arrays, such as a dropout rate, and the state of its `nnx.Rngs`.

    Example:
        >>> import tempfile, jax.numpy as jnp, jax_fp4
        >>> w = jax_fp4.quantize(jnp.ones((64, 8)), "nvfp4", axis=0)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jax_fp4.save(f"{folder}/w.safetensors", {"w": w})
        ...     jax_fp4.load(f"{folder}/w.safetensors")
        {'w': FP4Array(nvfp4[64, 8], axis=-2)}
    """
    if not isinstance(path, str | os.PathLike) or _is_array(arrays):
        raise TypeError(
            f"save takes a path and a mapping; got {type(path).__name__} and "
            f"{type(arrays).__name__}. Call it as save('model.safetensors', {{'w': w}})."
        )
    file = Path(path).expanduser()
    if file.exists() and not file.is_file():
        raise ValueError(f"save: `path` must name a file, such as {file / 'model.safetensors'}.")
    if not file.parent.is_dir():
        raise FileNotFoundError(f"save: the folder {file.parent} does not exist. Create it first.")

    tensors, metadata = saved.describe(_flattened(arrays))
    for name, tensor in tensors.items():
        storable("save", name, tensor)
    with staged(file) as stage, stage.open("wb") as stream:
        safetensors_file.write(stream, tensors, tensors.items(), metadata)


def _is_array(x: Any) -> bool:
    return isinstance(x, WEIGHTS) or is_dense(x)


def _flattened(tree: Any) -> dict[str, Any]:
    """Each array of `tree`, under the name that `assign` looks for by default."""
    is_flat = isinstance(tree, Mapping) and all(map(_is_array, tree.values()))
    arrays = {}
    for name, leaf in tree.items() if is_flat else _named_leaves(tree):
        name = str(name) if isinstance(name, int) else name
        if not isinstance(name, str) or name == safetensors_file.METADATA:
            raise TypeError(f"save: {name!r} cannot be a name in `arrays`. Use another string.")
        if name in arrays:
            raise ValueError(f"save: two arrays would both be named {name!r}. Rename one of them.")
        arrays[name] = leaf
    return arrays


def _named_leaves(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves to store. A swapped NNX layer gives the names that its dense layer has."""
    nnx = sys.modules.get("flax.nnx")
    graph = Graph(tree, *WEIGHTS, Layer, *([nnx.RngState] if nnx else []))
    plain, layers, models = unboxed(graph.paths), set(), _model_prefixes(tree)
    for path, leaf in zip(graph.paths, graph.leaves, strict=True):
        name = ".".join(filter(None, (prefix, plain[path].replace("/", "."))))
        is_setting = path.startswith(models) and plain[path] == path and not _is_array(leaf)
        if isinstance(leaf, Layer) and id(leaf) not in layers:
            layers.add(id(leaf))
            others = {key: x for key, x in leaf._others().items() if nnx and nnx.is_data(x)}
            yield from _named_leaves(others | {"kernel": leaf._weight()}, name)
        elif not (is_setting or callable(leaf) or is_nnx(leaf, "RngState")):
            yield name, leaf


def _model_prefixes(tree: Any) -> tuple[str, ...]:
    """How the paths inside each NNX or Equinox model of `tree` begin."""
    libraries = filter(None, map(sys.modules.get, ("flax.nnx", "equinox")))
    kinds = tuple(library.Module for library in libraries)
    pairs = zip(*paths.flatten(tree, *kinds)[:2], strict=True)
    return tuple(path and f"{path}/" for path, x in pairs if isinstance(x, kinds))


def storable(caller: str, name: str, tensor: Any) -> Any:
    """`tensor`, if safetensors can hold it and this process can read it."""
    where = f"{caller}: `arrays[{name!r}]`"
    if isinstance(tensor, jax.core.Tracer):
        raise TypeError(f"{where} is being traced. Call {caller} outside jit, grad and vmap.")
    if not isinstance(tensor, jax.Array | np.ndarray | np.generic):
        raise TypeError(
            f"{where} must be an FP4Array, a JAX array or a NumPy array; got "
            f"{type(tensor).__name__}. Convert it to an array, or leave it out."
        )
    if jax.dtypes.issubdtype(tensor.dtype, jax.dtypes.prng_key):
        raise TypeError(f"{where} is a PRNG key. Save jax.random.key_data(key) in its place.")
    if tensor.dtype not in safetensors_file.DTYPE_NAMES:
        raise TypeError(
            f"{where} has dtype {tensor.dtype}. Cast it to one that can be stored: "
            f"{', '.join(map(str, safetensors_file.DTYPE_NAMES))}."
        )
    if isinstance(tensor, jax.Array) and not tensor.is_fully_addressable:
        raise ValueError(f"{where} is spread over several processes. Save it with Orbax.")
    return tensor
