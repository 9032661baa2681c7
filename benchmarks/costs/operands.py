"""Random buffers for a product on the GPU, and what it should give."""

import torch

from jax_fp4_kernels.core.problem import BLOCK, Matmul

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_SCALES = {"mxfp4": (117, 125), "nvfp4": (0x48, 0x7F)}


def buffers(p: Matmul) -> dict[str, torch.Tensor]:
    """The inputs and `out`. Rows pick their groups at random."""
    found = {}
    for buffer in (*p.inputs, *p.outputs):
        dtype, format = (
            getattr(torch, buffer.dtype),
            p.a.dtype if buffer.name[0] == "a" else p.b.dtype,
        )
        if buffer.name == "group_sizes":
            x = torch.randint(p.batch, (p.m,), device="cuda").bincount(minlength=p.batch)
        elif buffer.name.endswith("global"):
            x = (1 + torch.rand(buffer.shape, device="cuda")) / 4096
        elif dtype == torch.uint8:
            limits = _SCALES[format] if buffer.name.endswith("scales") else (0, 256)
            x = torch.randint(*limits, buffer.shape, dtype=dtype, device="cuda")
        else:
            x = torch.randn(buffer.shape, device="cuda")
        found[buffer.name] = x.to(dtype)
    return found


def _values(name: str, format: str, given: dict[str, torch.Tensor]) -> torch.Tensor:
    x = given[name]
    if format not in BLOCK:
        return x.float()
    table = torch.tensor([*_E2M1, *(-v for v in _E2M1)], device="cuda")
    codes = table[torch.stack([x & 15, x >> 4], -1).int()].view(*x.shape[:2], -1, BLOCK[format])
    stored = given[f"{name}_scales"]
    scales = (
        (stored - 127.0).exp2() if format == "mxfp4" else stored.view(torch.float8_e4m3fn).float()
    )
    factor = given[f"{name}_global"][..., None] if f"{name}_global" in given else 1
    return (codes * scales[..., None]).flatten(2) * factor


def product(p: Matmul, given: dict[str, torch.Tensor]) -> torch.Tensor:
    """In float32, for the plain layout and no epilogue. `quantize_a` is left out."""
    a, b = _values("a", p.a.dtype, given), _values("b", p.b.dtype, given)[..., : p.k]
    if not p.grouped:
        return a @ b.mT
    groups = a[0].split(given["group_sizes"].tolist())
    return torch.cat([x @ w.T for x, w in zip(groups, b, strict=True)])[None]
