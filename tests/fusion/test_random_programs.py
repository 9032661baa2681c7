"""Random small programs around products give the same values fused as with dense weights.

Sizes coincide on purpose, so that a row that is taken for a column has the right shape.
FUSION_SEEDS=start:stop runs other seeds.
"""

import os
import random

import jax
import jax.numpy as jnp
import pytest

import jax_fp4
from fusion.fusing import TF32, check, normal, packed, parameters, rms_norm
from harness import emulator

SEEDS = range(*map(int, os.environ.get("FUSION_SEEDS", "0:16").split(":")))
WIDTHS = (32, 64)

# Each takes a value `[..., width]`, another of that shape, and a vector with one entry a column.
# The first fourteen can be fused.
STEPS = [
    lambda x, y, v: x + y,
    lambda x, y, v: x * jnp.tanh(y),
    lambda x, y, v: jax.nn.silu(x) * y,
    lambda x, y, v: jax.nn.gelu(x, approximate=False) - y / 2,
    lambda x, y, v: x + v,
    lambda x, y, v: x / v,
    lambda x, y, v: jax.nn.relu(x) ** 2,
    lambda x, y, v: jax.nn.softplus(x),
    lambda x, y, v: jnp.clip(x, -v, 0.7),
    lambda x, y, v: jnp.where((x > 0) & (x < 1), x, x * x * x / (1 + x * x) * 2),
    lambda x, y, v: rms_norm(x, v),
    lambda x, y, v: x + rms_norm(y, v),
    lambda x, y, v: (x.reshape(-1, 8) @ normal(8, 8) / 3).reshape(x.shape),
    lambda x, y, v: jax.nn.standardize(x) * v + v,
    lambda x, y, v: x * y[..., :1],
    lambda x, y, v: x * y.mean(),
    lambda x, y, v: x - x.mean(0, keepdims=True) / 2,
    lambda x, y, v: x + jnp.resize(v, x.shape[:-1])[..., None],
    lambda x, y, v: x * jnp.resize(v, (len(x), *[1] * (x.ndim - 1))),
    lambda x, y, v: (x.reshape(-1, 16) * v[:16]).reshape(x.shape),
    lambda x, y, v: rms_norm(x.reshape(-1, 16), v[:16]).reshape(x.shape),
    lambda x, y, v: x.reshape(-1, x.shape[-1]).T.reshape(x.shape) + y,
    lambda x, y, v: jax.nn.softmax(x) * 8,
    lambda x, y, v: x[..., ::-1],
    lambda x, y, v: jax.checkpoint(jnp.tanh)(x) + jax.lax.stop_gradient(y),
]
# Each halves the width.
GATES = [
    lambda x, n: jax.nn.sigmoid(x[..., :n]) * x[..., n:],
    lambda x, n: jnp.tanh(x[..., 1::2]) * (x[..., ::2] + 1),
    lambda x, n: (lambda pairs: pairs[..., 1, :] * pairs[..., 0, :])(
        x.reshape(*x.shape[:-1], 2, n)
    ),
    lambda x, n: x[..., :n] - x[..., 1::2],
    lambda x, n: jnp.abs(x[..., 3 : n + 3]),
    lambda x, n: jnp.exp(-jnp.square(x[..., n:])),
    lambda x, n: x.reshape(2, *x.shape[:-1], n)[0] * 2,
]


def columns_first(x, w):
    y = jnp.einsum("kn,...k->n...", w, x)
    return jnp.moveaxis(y * jax.nn.sigmoid(y), 0, -1)


def draw(seed):
    """A program, its parameters and its input."""
    rng = random.Random(seed)
    shape = (*rng.choice([(1,), (5,), (32,), (2, 3), (1, 1), (2, 16)]), rng.choice(WIDTHS))
    widths, shapes, program = [shape[-1]], {}, []

    def pick(width=None):
        """One of the values so far, most often a recent one."""
        found = [i for i, own in enumerate(widths) if width in (None, own)]
        return found[max(len(found) - 1 - int(rng.expovariate(1.2)), 0)]

    for number in range(rng.randint(4, 10)):
        i, name, kind = pick(), f"p{number}", rng.random()
        width = widths[i]
        if kind < 0.4 or number == 1:
            if program and program[-1][0] is None and rng.random() < 0.6:  # A sibling.
                i = program[-1][1]
            shapes[name] = widths[i], (width := rng.choice(WIDTHS))
            program.append((None, i, i, name))
        elif kind < 0.55 and width == 64:
            gate, width = rng.choice(GATES), 32
            program.append((lambda x, y, v, gate=gate: gate(x, 32), i, i, None))
        else:
            shapes[name] = (width,)
            program.append((rng.choice(STEPS[:14] * 3 + STEPS[14:]), i, pick(width), name))
        widths.append(width)
    used = {i for _, i, _, _ in program}  # Not every step uses its second value.
    results = [i for i in range(len(widths)) if i not in used or rng.random() < 0.1]

    product = rng.choice([jnp.matmul, jnp.matmul, columns_first])

    def f(params, x):
        values = [x]
        for step, i, j, name in program:
            x, y, given = values[i], values[j], params.get(name)
            values.append(product(x, given) if step is None else step(x, y, given))
        return [values[i] for i in results]

    return f, parameters(**shapes), normal(*shape)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program(seed, launched):
    check(*draw(seed), format=("nvfp4", "mxfp4")[seed % 2], tolerance=1e-4)


@pytest.mark.parametrize("seed", SEEDS[::8])
def test_a_random_program_on_the_emulated_cuda_kernels(seed):
    with emulator.as_gpu():
        check(*draw(seed), tolerance=TF32)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_on_a_gpu(seed):
    check(*draw(seed), format=("nvfp4", "mxfp4")[seed % 2], tolerance=TF32)


def test_most_random_programs_fuse_something():
    fused = 0
    for f, params, x in map(draw, range(10)):
        fused += "fp4_fused" in str(jax.make_jaxpr(jax_fp4.intercept(f))(packed(f, params, x), x))
    assert fused >= 7
