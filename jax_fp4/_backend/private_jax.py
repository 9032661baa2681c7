"""Every private name of JAX that jax_fp4 uses. Each stands for something with no public way."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive


def _private(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"jax_fp4 needs {module}.{name}, which jax {jax.__version__} does not have. Upgrade "
            "jax_fp4, or install an earlier jax."
        ) from error


def require_devices_during_lowering(primitive: Primitive) -> None:
    """Makes JAX pass the devices to the lowering of any program that holds `primitive`."""
    _private("jax._src.dispatch", "prim_requires_devices_during_lowering").add(primitive)


def allow_export(custom_calls: Iterable[str]) -> None:
    """Tells `jax.export` that later releases will run these calls."""
    stable = _private("jax._src.export._export", "_CUSTOM_CALL_TARGETS_GUARANTEED_STABLE")
    stable.update(custom_calls)


def coordination_client() -> Any:
    """The key-value store that the processes of a `jax.distributed` job share."""
    return _private("jax._src.distributed", "global_state").client


def is_in_sharded_vmap() -> bool:
    """Whether an enclosing `vmap` maps an axis that is cut along explicit mesh axes."""
    return bool(_private("jax._src.core", "get_axis_env")().explicit_mesh_axis_names)


def on_scan_of_a_scalar(explain: Callable[[Sequence[Any]], None]) -> None:
    """Lets `explain` see the leaves, and raise a better error, when `lax.scan` fails on a scalar.

    A scan that works, or that `explain` knows nothing of, behaves as before.
    """
    module = "jax._src.lax.control_flow.loops"
    infer_length = _private(module, "_infer_scan_length")

    def explained(leaves: Sequence[Any], *args: Any, **kwargs: Any) -> int:
        try:
            return infer_length(leaves, *args, **kwargs)
        except IndexError:
            explain(leaves)
            raise

    vars(importlib.import_module(module))["_infer_scan_length"] = explained
