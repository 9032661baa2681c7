"""Which GPU to lower for."""

import os
from typing import Any

import jax

from jax_fp4_kernels.target import TARGETS, Target

_LEAST_SHARED_BYTES = 48 * 1024  # What every GPU gives a block.


def attached_target(platform: str) -> Target | None:
    """The GPU of "cuda" or "rocm" that JAX would use, if there is one."""
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:
        return None
    default = jax.config.jax_default_device
    return target_of(default if default in devices else devices[0]) if devices else None


def target_for(platform: str) -> Target | None:
    """The attached GPU, or else `JAX_FP4_TARGET` if that is a GPU of this platform."""
    if attached := attached_target(platform):
        return attached
    if name := os.environ.get("JAX_FP4_TARGET"):
        target = named_target(name, source="JAX_FP4_TARGET")
        if target.platform == platform:
            return target
    return None


def named_target(name: str, source: str = "`target`") -> Target:
    """The flagship GPU of an architecture. `source` says where the name came from, for errors."""
    if not isinstance(name, str) or name not in TARGETS:
        raise ValueError(f"{source} must be one of {', '.join(TARGETS)}; got {name!r}.")
    return TARGETS[name]


def target_of(device: Any) -> Target:
    """A JAX GPU device's architecture and size. It may be one that no kernel knows."""
    capability = str(device.compute_capability)  # Such as "9.0" or "gfx942:sramecc+".
    if capability.startswith("gfx"):
        name = capability.partition(":")[0]
    else:
        name = "sm_" + capability.replace(".", "")
    if name in TARGETS:
        shared_bytes = TARGETS[name].shared_bytes
    else:
        shared_bytes = getattr(device, "shared_memory_per_block_optin", _LEAST_SHARED_BYTES)
    return Target(name, int(device.core_count), int(shared_bytes))
