"""Which GPU to lower for."""

import dataclasses
import os
from typing import Any

import jax

from jax_fp4_kernels.core.target import TARGETS, Feature, Target

_MIN_SHARED_BYTES = 48 * 1024  # What every GPU gives a block.
_MAX_SHARED_BYTES = 227 * 1024  # More needs a launch attribute that the launcher does not set.
# Keyed by a name's prefix. A family shares its matrix instructions, as sm_107 does with sm_100.
_FAMILIES = {
    "sm_10": TARGETS["sm_100"],
    "sm_11": TARGETS["sm_110"],
    "sm_12": TARGETS["sm_120"],
    "gfx11": TARGETS["gfx1100"],
    "gfx120": TARGETS["gfx1201"],
    "gfx125": dataclasses.replace(TARGETS["gfx950"], features=Feature.WMMA | Feature.SCALED_MMA),
}


def attached_device(platform: str) -> Any:
    """The GPU of "cuda" or "rocm" that JAX would use, or None."""
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:
        return None
    default = jax.config.jax_default_device
    return default if default in devices else next(iter(devices), None)


def attached_target(platform: str) -> Target | None:
    device = attached_device(platform)
    return None if device is None else target_of(device)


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
    """A JAX GPU device's architecture, model and size. It may be one that no kernel knows."""
    capability = str(device.compute_capability)  # Such as "9.0" or "gfx942:sramecc+".
    if capability.startswith("gfx"):
        name = capability.partition(":")[0]
    else:
        name = "sm_" + capability.replace(".", "")
    # HIP counts a Radeon's compute units in pairs, as workgroup processors.
    sm_count = int(device.core_count) * (2 if name.startswith(("gfx10", "gfx11", "gfx120")) else 1)
    like = TARGETS.get(name) or _most_like(name)
    shared_bytes = like.shared_bytes
    if name not in TARGETS:
        reported = int(getattr(device, "shared_memory_per_block_optin", _MIN_SHARED_BYTES))
        shared_bytes = min(reported, _MAX_SHARED_BYTES)
    return dataclasses.replace(
        like, name=name, device=device.device_kind, sm_count=sm_count, shared_bytes=shared_bytes
    )


def _most_like(name: str) -> Target:
    """The known GPU whose instructions an unknown one can be expected to have."""
    for start, known in _FAMILIES.items():
        if name.startswith(start):
            return known
    # Every NVIDIA GPU after the A100 has its instructions. Nothing is assumed of any other.
    is_later = name.startswith("sm_") and int(name.removeprefix("sm_")) > 80
    return TARGETS["sm_80" if is_later else "sm_75"]
