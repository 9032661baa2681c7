"""The formats in NumPy, from their definitions. It shares no arithmetic with the package.

Decoding and products are float64. Quantising is float32 where the recipe's rounding depends on it.
"""

import ml_dtypes
import numpy as np

FORMATS = ("mxfp4", "nvfp4")
BLOCK = {"mxfp4": 32, "nvfp4": 16}
RULES = {"mxfp4": ("floor", "rceil", "even", "mse"), "nvfp4": ("nearest", "mse")}
GRID = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
F32 = np.float32


def scale_values(scales, format):
    byte = np.asarray(scales).astype(np.int64)
    if format == "mxfp4":
        return np.where(byte == 255, np.nan, 2.0 ** (byte - 127))
    exponent, fraction = byte // 8 % 16, byte % 8 / 8
    size = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    return np.where(byte % 128 == 127, np.nan, size)  # The sign bit is ignored.


def decode(data, scales, format, global_scale=None, k=None):
    """Plain `data [..., K/2]` and `scales [..., K/block]` as float64 `[..., k]`."""
    data = np.asarray(data)
    codes = np.empty((*data.shape[:-1], 2 * data.shape[-1]), np.uint8)
    codes[..., 0::2], codes[..., 1::2] = data % 16, data // 16
    values = np.where(codes < 8, 1, -1) * GRID[codes % 8]
    values = values * scale_values(scales, format).repeat(BLOCK[format], axis=-1)
    if global_scale is not None:
        values = values * _trailing(np.asarray(global_scale, np.float64), values.ndim)
    return values[..., :k]


def values(w):
    """The float64 values of a plain FP4Array, in its logical shape."""
    assert w.layout == "plain"
    axes = np.atleast_1d(w.axis)
    extents = [w.shape[axis] for axis in axes]
    stored = decode(w.data, w.scales, w.format, w.global_scale, int(np.prod(extents)))
    return np.moveaxis(stored.reshape(*stored.shape[:-1], *extents), range(-len(axes), 0), axes)


def quantize(x, format, rule=None, global_scale=None, noise=None, square=False):
    """`(data, scales, global_scale)` of `x [..., rows, K]`, as `decode` takes them.

    `global_scale` is None (one per matrix), "row" or a value. With `noise`, uniform in [0, 1) and
    shaped as `x`, scales round up and a magnitude rounds up where the noise is below its fraction.
    """
    blocks = _blocks(x, format)

    def shared(reduce, values):
        if not square:
            return values
        rows = np.arange(values.shape[-2])
        return reduce.reduceat(values, rows[:: BLOCK[format]], -2)[..., rows // BLOCK[format], :]

    finite = shared(np.logical_and, np.isfinite(blocks).all(-1))
    blocks = np.where(finite[..., None], blocks, F32(0))
    amax = shared(np.maximum, np.abs(blocks).max(-1))
    if format == "mxfp4":
        g = None
        scales = _e8m0(amax, "rceil" if noise is not None else rule or "floor")
    else:
        g = _global_scale(amax, global_scale)
        wanted = np.clip(amax / F32(6) / _trailing(g, amax.ndim), F32(2**-6), F32(448))
        scales = wanted.astype(ml_dtypes.float8_e4m3fn).view(np.uint8).astype(np.int64)
        if noise is not None:
            scales += scale_values(scales, format) < wanted

    def scaled(scales):
        s = scale_values(scales, format)[..., None]
        if g is None:
            return blocks / s
        return blocks * (F32(1) / _trailing(g, blocks.ndim) / s.astype(F32))

    if rule == "mse":  # The first of equal errors wins, so the usual scale is tried first.
        steps, low, high = (
            ((0, 1, -1), 0, 254) if g is None else ((0, -2, -1, 1, 2, 3, 4, 5, 6), 8, 126)
        )
        tried = np.stack([np.clip(scales + step, low, high) for step in steps])
        errors = []
        for candidate in tried:
            y = np.abs(scaled(candidate)).astype(np.float64)
            errors.append(
                ((GRID[_nearest(y)] - y) ** 2).sum(-1) * scale_values(candidate, format) ** 2
            )
        scales = np.take_along_axis(tried, np.argmin(shared(np.add, np.stack(errors)), 0)[None], 0)[
            0
        ]

    y = scaled(scales)
    size = np.minimum(np.abs(y).astype(np.float64), 6)
    if noise is None:
        codes = _nearest(size)
    else:
        below = np.minimum(np.searchsorted(GRID, size, "right") - 1, 6)
        codes = below + (_blocks(noise, format) < (size - GRID[below]) / np.diff(GRID)[below])
    codes = (codes + 8 * np.signbit(y)).reshape(*amax.shape[:-1], amax.shape[-1] * BLOCK[format])
    scales = np.where(finite, scales, 255 if format == "mxfp4" else 127)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).astype(np.uint8), scales.astype(np.uint8), g


def noise(seeds, k):
    """What stochastic rounding draws for `[..., k]` elements, from a 32-bit seed for each row."""
    mask = 2**32 - 1
    pairs = np.arange(-(-k // 2), dtype=np.uint64)
    h = (seeds.view(np.uint32)[..., None] + pairs * 0x9E3779B9) & mask
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        h = ((h ^ h >> shift) * factor) & mask
    return (65535 - h.astype("<u4").view("<u2")[..., :k]) / 65536


def hadamard(x):
    """The signed, orthonormal 16-point transform along the last axis, as a float64 product."""
    i = np.arange(16)
    matrix = (-1.0) ** (np.bitwise_count(i[:, None] & i) + (0x4B71 >> i[:, None] & 1)) / 4
    return (np.asarray(x).astype(np.float64).reshape(-1, 16) @ matrix).reshape(x.shape)


def quantized(x, format, rule=None, global_scale=None):
    """The float64 values of `x [..., K]` once quantised. `format` may also be "fp8"."""
    if format != "fp8":
        data, scales, g = quantize(x, format, rule, global_scale)
        return decode(data, scales, format, g, np.shape(x)[-1])
    codes, scale = quantize_fp8(x)
    return codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64) * scale[..., None]


def quantize_fp8(x):
    """E4M3 bytes and each row's float32 scale: 1 for a row of zeros, NaN for one not finite."""
    x = np.asarray(x).astype(F32)
    finite = np.isfinite(x).all(-1)
    x = np.where(finite[..., None], x, F32(0))
    amax = np.abs(x).max(-1)
    scale = np.where(amax == 0, F32(1), np.maximum(amax / F32(448), F32(2**-126)))
    codes = np.clip(x / scale[..., None], -448, 448).astype(ml_dtypes.float8_e4m3fn)
    return codes.view(np.uint8), np.where(finite, scale, F32(np.nan))


def random_parts(seed, shape, format, global_scale="matrix"):
    """Random plain `(data, scales, global_scale)` for `shape [..., rows, K]`; K may be ragged.

    NVFP4's global scale is None, "tensor", "matrix" or "row". MXFP4 has none.
    """
    rng = np.random.default_rng(seed)
    *outer, k = shape
    blocks = -(-k // BLOCK[format])
    codes = rng.integers(0, 16, (*outer, blocks * BLOCK[format]), np.uint8)
    codes[..., k:] = 0
    low, high = (120, 131) if format == "mxfp4" else (0x24, 0x54)
    scales = rng.integers(low, high, (*outer, blocks), np.uint8)
    g = None
    if format == "nvfp4" and global_scale is not None:
        covered = {"tensor": (), "matrix": outer[:-1], "row": outer}[global_scale]
        g = np.asarray(2 ** rng.uniform(-7, -2, covered), F32)
    return codes[..., 0::2] + 16 * codes[..., 1::2], scales, g


def random_fp4(seed, shape, format, global_scale="matrix", layout="plain"):
    """An FP4Array of `shape [..., rows, K]` with `axis=-1`, and its float64 values."""
    import jax.numpy as jnp

    from jax_fp4._arrays.array import assemble

    data, scales, g = random_parts(seed, shape, format, global_scale)
    leaves = [x if x is None else jnp.asarray(x) for x in (*tiled(data, scales, layout), g)]
    w = assemble(*leaves, format, tuple(shape), layout=layout)
    return w, decode(data, scales, format, g, shape[-1])


def random_dense(seed, shape, dtype=ml_dtypes.bfloat16):
    """A NumPy array whose size varies along rows and between them, and its float64 values."""
    rng = np.random.default_rng(seed)
    *outer, k = shape
    sizes = 2 ** rng.uniform(-2, 2, (*outer, -(-k // 16))).repeat(16, axis=-1)[..., :k]
    x = (rng.standard_normal(shape) * sizes).astype(dtype)
    return x, x.astype(np.float64)


def tiled(data, scales, layout):
    """Plain parts as the leaves of `layout`, byte by byte, with NaN in the scales' padding."""
    if layout == "plain":
        return data, scales
    rows, blocks = scales.shape[-2:]
    r, c = np.indices((rows, blocks))
    if layout == "blocked":
        grid = (-(-rows // 128), -(-blocks // 4), 512)
        return data, _scatter(
            scales, grid, 255, r // 128, c // 4, r % 32 * 16 + r % 128 // 32 * 4 + c % 4
        )
    grid = (-(-rows // 256) * 8, -(-blocks // 8), 256)
    within = c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16
    scales = _scatter(scales, grid, 255, r // 32, c // 8, within)
    r, c = np.indices(data.shape[-2:])
    grid = (-(-rows // 16), blocks + blocks % 2, 256)
    return _scatter(data, grid, 0, r // 16, c // 16, r % 16 * 16 + c % 16), scales


def gated(hidden, activation, xp=np):
    """`[..., F]` from `[..., 2 F]`. With `xp=jax.numpy` it can be differentiated."""
    if activation == "gpt_oss":
        gate, up = xp.minimum(hidden[..., 0::2], 7), xp.clip(hidden[..., 1::2], -7, 7)
        return gate * (1 + xp.tanh(0.851 * gate)) / 2 * (up + 1)
    gate, up = xp.split(hidden, 2, axis=-1)
    inner = gate / 2 if activation == "silu" else (2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)
    return gate * (1 + xp.tanh(inner)) / 2 * up


def assert_product(got, a, b, tolerance=1e-5, bias=None):
    """`got` is `a @ b + bias`, each element within `tolerance` of its terms' total size."""
    want, bound = np.matmul(a, b), np.matmul(np.abs(a), np.abs(b))
    if bias is not None:
        bias = np.asarray(bias).astype(np.float64)
        want, bound = want + bias, bound + np.abs(bias)
    got = np.asarray(got).astype(np.float64)
    assert got.shape == want.shape, f"shape {got.shape}, expected {want.shape}"
    wrong = ~((np.abs(got - want) <= tolerance * bound) | (np.isnan(got) & np.isnan(want)))
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} elements are wrong; the first, at {np.argwhere(wrong)[0]}, "
        f"is {got[wrong][0]}, expected {want[wrong][0]}"
    )


def _scatter(x, grid, fill, *index):
    out = np.full((*x.shape[:-2], *grid), fill, np.uint8)
    out[(..., *index)] = x
    return out


def _trailing(prefix, ndim):
    return prefix.reshape(prefix.shape + (1,) * (ndim - prefix.ndim))


def _blocks(x, format):
    x = np.asarray(x).astype(F32)
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % BLOCK[format])])
    return x.reshape(*x.shape[:-1], x.shape[-1] // BLOCK[format], BLOCK[format])


def _nearest(size):
    """The code of the grid point nearest to each size; on a tie, the even one."""
    order = np.array([0, 2, 4, 6, 1, 3, 5, 7])
    return order[np.abs(np.minimum(size, 6)[..., None] - GRID[order]).argmin(-1)]


def _e8m0(amax, rule):
    if rule == "rceil":
        fraction, exponent = np.frexp(amax / F32(6))
        byte = 127 + exponent - (fraction == 0.5)
    else:
        fraction, exponent = np.frexp(amax)
        byte = 124 + exponent + ((fraction >= 0.875) if rule == "even" else 0)
    return np.where(amax == 0, 0, np.maximum(byte, 0))


def _global_scale(amax, given):
    if given is not None and not isinstance(given, str):
        return np.asarray(given, F32)
    largest = amax.max(-1 if given == "row" or amax.ndim == 1 else (-2, -1))
    return np.where(largest == 0, F32(1), np.maximum(largest / F32(2688), F32(2**-120)))
