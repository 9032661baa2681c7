"""Random buffers for a product on the GPU, and what it should give."""

import torch

from jax_fp4_kernels.core.format import FORMATS
from jax_fp4_kernels.core.problem import Dgrad, Matmul

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_SCALES = {"mxfp4": (117, 125), "nvfp4": (0x48, 0x7F)}


def buffers(p: Matmul | Dgrad) -> dict[str, torch.Tensor]:
    """The inputs. Rows pick their groups at random, in the same way in every run."""
    torch.manual_seed(0)
    found = {}
    for buffer in p.inputs:
        dtype = getattr(torch, buffer.dtype)
        if buffer.name == "group_sizes":
            x = torch.randint(p.batch, (p.m,), device="cuda").bincount(minlength=p.batch)
        elif buffer.name.endswith("global"):
            x = (1 + torch.rand(buffer.shape, device="cuda")) / 4096
        elif dtype == torch.uint8:
            limits = _SCALES[p.b.dtype] if buffer.name.endswith("scales") else (0, 256)
            x = torch.randint(*limits, buffer.shape, dtype=dtype, device="cuda")
        else:
            x = torch.randn(buffer.shape, device="cuda")
        found[buffer.name] = x.to(dtype)
    return found


def _weights(format: str, given: dict[str, torch.Tensor]) -> torch.Tensor:
    x, stored = given["b"], given["b_scales"]
    table = torch.tensor([*_E2M1, *(-v for v in _E2M1)], device="cuda")
    codes = table[torch.stack([x & 15, x >> 4], -1).int()].view(
        *x.shape[:2], -1, FORMATS[format].block_size
    )
    scales = stored.view(getattr(torch, FORMATS[format].scale_dtype)).float()
    factor = given["b_global"][..., None] if "b_global" in given else 1
    return (codes * scales[..., None]).flatten(2) * factor


def product(p: Matmul | Dgrad, given: dict[str, torch.Tensor]) -> torch.Tensor:
    """In float32, for dense activations, the plain layout and no epilogue or `quantize_a`."""
    w = _weights(p.b.dtype, given)[..., : p.k]
    a, b = (given["cotangent"], w) if isinstance(p, Dgrad) else (given["a"], w.mT)
    if not p.grouped:
        return a.float() @ b
    groups = a[0].float().split(given["group_sizes"].tolist())
    return torch.cat([x @ w for x, w in zip(groups, b, strict=True)])[None]
