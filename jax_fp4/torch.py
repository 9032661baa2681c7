"""Exchanges FP4 arrays with PyTorch and torchao, over DLPack.

Each function copies the bytes on their device, so that a later write to a tensor cannot change a
JAX array. With `copy=False` the two sides share one buffer wherever the layout allows. Neither may
then be written to or donated.
"""

import math
from typing import Any

import jax

from jax_fp4._arrays.array import FP4Array, with_layout
from jax_fp4.layouts import from_blocked
from jax_fp4_kernels.core.format import FORMATS

try:
    import torch
except ImportError as error:
    raise ImportError("jax_fp4.torch needs PyTorch. Run `pip install torch`.") from error

__all__ = ["from_torch", "from_torchao", "to_torch", "to_torchao"]

_SCALE_DTYPES = {name: getattr(torch, format.scale_dtype) for name, format in FORMATS.items()}


def from_torch(
    data: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | float | None = None,
    *,
    layout: str = "plain",
    copy: bool = True,
) -> FP4Array:
    """`FP4Array.from_parts` for torch tensors: an array of shape `[..., rows, K]`.

    Args:
        data: `float4_e2m1fn_x2` or `uint8`, `[..., rows, K/2]`.
        scales: `float8_e8m0fnu` for MXFP4 or `float8_e4m3fn` for NVFP4.
        global_scale: for NVFP4, a factor that multiplies.
        layout: as for `FP4Array.from_parts`.
        copy: if False, the result may share the tensors' memory.

    Example:
        >>> import torch, jax.numpy as jnp, jax_fp4.torch
        >>> w = jax_fp4.quantize(jnp.ones((8, 64)), "nvfp4")
        >>> jax_fp4.torch.from_torch(*jax_fp4.torch.to_torch(w))
        FP4Array(nvfp4[8, 64], axis=-1)
    """
    if getattr(data, "dtype", None) not in (torch.float4_e2m1fn_x2, torch.uint8):
        raise TypeError(
            f"from_torch: `data` must be a float4_e2m1fn_x2 or uint8 tensor; got {_kind(data)}. "
            "For an MXTensor or an NVFP4Tensor, use from_torchao."
        )
    formats = [f for f, dtype in _SCALE_DTYPES.items() if getattr(scales, "dtype", None) is dtype]
    if not formats:
        raise TypeError(
            "from_torch: `scales` must be a float8_e8m0fnu (MXFP4) or float8_e4m3fn (NVFP4) "
            f"tensor; got {_kind(scales)}. Give bytes their type with `scales.view(dtype)`."
        )
    factor: Any = global_scale
    if isinstance(global_scale, torch.Tensor):
        factor = _import(global_scale.float(), copy)
    parts = _import_bytes(data, copy), _import_bytes(scales, copy)
    return FP4Array.from_parts(*parts, formats[0], global_scale=factor, layout=layout)


def to_torch(
    w: FP4Array, *, copy: bool = True
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The inverse of `from_torch`, for `w [..., rows, K]` with blocks along its last axis.

    Returns:
        `float4_e2m1fn_x2` data, float8 scales in the plain layout, and the global scale or None.

    Example:
        >>> import torch, jax.numpy as jnp, jax_fp4.torch
        >>> w = jax_fp4.quantize(jnp.ones((8, 64)), "nvfp4")
        >>> [tuple(tensor.shape) for tensor in jax_fp4.torch.to_torch(w)]
        [(8, 32), (8, 4), ()]
    """
    _check_exportable("to_torch", w, (-1,))
    w = with_layout(w, "plain")
    return (
        _export(w.data, copy).view(torch.float4_e2m1fn_x2),
        _export(w.scales, copy).view(_SCALE_DTYPES[w.format]),
        None if w.global_scale is None else _export(w.global_scale, copy),
    )


def from_torchao(tensor: torch.Tensor, *, copy: bool = True) -> FP4Array:
    """An FP4 `MXTensor` or an `NVFP4Tensor`, transposed or swizzled or not, with the same shape.

    Its settings for quantising activations are not carried over: see `matmul`'s `quantize_a`.

    Example:
        >>> import torch, jax.numpy as jnp, jax_fp4.torch
        >>> w = jax_fp4.quantize(jnp.ones((8, 64)), "nvfp4")
        >>> jax_fp4.torch.from_torchao(jax_fp4.torch.to_torchao(w).t())
        FP4Array(nvfp4[64, 8], axis=-2)
    """
    mx_tensor, nvfp4_tensor = _torchao_classes()
    source: Any = tensor
    is_mxfp4 = isinstance(source, mx_tensor) and source.elem_dtype == torch.float4_e2m1fn_x2
    if not is_mxfp4 and not isinstance(source, nvfp4_tensor):
        raise TypeError(
            "from_torchao: `tensor` must be an NVFP4Tensor or an MXTensor of float4_e2m1fn_x2; "
            f"got {type(source).__name__} of {getattr(source, 'elem_dtype', _kind(source))}."
        )
    format = "mxfp4" if is_mxfp4 else "nvfp4"
    if source.block_size != FORMATS[format].block_size:
        raise ValueError(
            f"from_torchao: {format} has blocks of {FORMATS[format].block_size}; `tensor` has "
            f"block_size={source.block_size}. Quantise the original again."
        )
    data, scales = source.qdata, source.scale
    transposed = data.shape[-1] == source.shape[-1]  # Only the block axis is halved by packing.
    if transposed:
        data, scales = data.mT, scales.mT
    data, scales = _import_bytes(data, copy), _import_bytes(scales, copy)
    *batch, half = data.shape
    plain_shape = (*batch, 2 * half // FORMATS[format].block_size)

    layout = "plain"
    if not source.is_swizzled_scales:
        scales = scales.reshape(plain_shape)
    elif data.ndim == 2 or batch[-1] % 128 == 0:
        layout = "blocked"
    else:  # torchao tiles a batch as one tall matrix, so a tile may straddle two of its entries.
        scales = from_blocked(scales.reshape(-1), (math.prod(batch), plain_shape[-1]))
        scales = scales.reshape(plain_shape)

    factor = getattr(source, "per_tensor_scale", None)
    if factor is not None:
        factor = _import(factor.float().reshape(() if factor.numel() == 1 else -1), copy)
    w = FP4Array.from_parts(data, scales, format, global_scale=factor, layout=layout)
    return w.mT if transposed else w


def to_torchao(
    w: FP4Array, dtype: torch.dtype = torch.bfloat16, *, copy: bool = True
) -> torch.Tensor:
    """An `MXTensor` or an `NVFP4Tensor` of `w`'s shape that stands for a tensor of `dtype`.

    `w` has two or three axes, blocks along one of the last two, and no global scale per row.

    Example:
        >>> import torch, jax.numpy as jnp, jax_fp4.torch
        >>> w = jax_fp4.quantize(jnp.ones((8, 64)), "nvfp4")
        >>> tensor = jax_fp4.torch.to_torchao(w)
        >>> type(tensor).__name__, tuple(tensor.shape)
        ('NVFP4Tensor', (8, 64))
    """
    from torchao.quantization.quantize_.common import KernelPreference

    mx_tensor, nvfp4_tensor = _torchao_classes()
    _check_exportable("to_torchao", w, (-1, -2))
    if w.ndim not in (2, 3):
        raise ValueError(f"to_torchao: torchao's tensors have two or three axes; `w` is {w}.")
    data, scales, factor = to_torch(w if w.axis == -1 else w.mT, copy=copy)
    data = data.view(torch.uint8)
    if factor is not None and factor.ndim == w.ndim - 1:
        raise ValueError(
            "to_torchao: `w` has a global scale per row, and torchao has one per matrix. "
            "Use to_torch, or pass the weights as they were before `concatenate`."
        )
    if factor is not None and factor.ndim == 1:
        factor = factor[:, None, None]
    if w.axis == -2:
        data, scales = data.mT, scales.mT
    if w.format == "nvfp4":
        found = nvfp4_tensor(data, scales, FORMATS[w.format].block_size, dtype, factor)
    else:
        settings = FORMATS[w.format].block_size, dtype, KernelPreference.EMULATED, None, False
        found = mx_tensor(data, scales, torch.float4_e2m1fn_x2, *settings)
    if found.shape != w.shape:  # torchao infers the block axis from strides, which one row hides.
        raise ValueError(f"to_torchao: torchao cannot represent {w}. Pass `w.mT` instead.")
    return found


def _torchao_classes() -> tuple[Any, Any]:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    return MXTensor, NVFP4Tensor


def _kind(value: Any) -> str:
    return str(value.dtype) if isinstance(value, torch.Tensor) else type(value).__name__


def _import(tensor: torch.Tensor, copy: bool) -> jax.Array:
    own = tensor.detach().clone() if copy else tensor.detach()
    return jax.dlpack.from_dlpack(own.contiguous())


def _import_bytes(tensor: torch.Tensor, copy: bool) -> jax.Array:
    return _import(tensor.view(torch.uint8), copy)


def _export(array: jax.Array, copy: bool) -> torch.Tensor:
    tensor = torch.from_dlpack(array)
    return tensor.clone() if copy else tensor


def _check_exportable(caller: str, w: FP4Array, axes: tuple[int, ...]) -> None:
    if not isinstance(w, FP4Array):
        raise TypeError(f"{caller}: `w` must be an FP4Array; got {type(w).__name__}.")
    if isinstance(w.data, jax.core.Tracer):
        raise TypeError(f"{caller}: `w` is being traced. Call it outside jit, grad and vmap.")
    if w.axis not in axes:
        raise ValueError(
            f"{caller}: `w` must have its blocks along axis {' or '.join(map(str, axes))}; got {w}."
            + (" Pass `w.mT`." if w.axis == -2 else "")
        )
    if w.shape[w.axis] % FORMATS[w.format].block_size:  # type: ignore[index]
        raise ValueError(
            f"{caller}: torch has no partial blocks, and the K of {w} is not a multiple of "
            f"{FORMATS[w.format].block_size}. Pad the dense weight with zeros before quantising it."
        )
    if len(w.data.devices()) > 1:
        raise ValueError(
            f"{caller}: `w` is on {len(w.data.devices())} devices. "
            "Bring it to one with `jax.device_put(w, device)`."
        )
