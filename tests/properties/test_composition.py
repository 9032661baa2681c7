"""Random stacks of grad, vmap and scan, over every product and layer, on every kind of mesh, give
what the same stack gives over the dense program on one device.

A case follows from its seed alone. `COMPOSITION_SEEDS=100:400` runs others.
"""

import dataclasses
import functools
import math
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_fp4
import oracle
from jax_fp4._arrays.array import assemble

# 39 and 110 have functions as activations, and 823 maps a layer's gradient over a sharded axis.
SEEDS = [*range(8), 39, 110, 823]
if "COMPOSITION_SEEDS" in os.environ:
    SEEDS = range(*map(int, os.environ["COMPOSITION_SEEDS"].split(":")))

# Each array's axes, by letter. Weights have their blocks along the capital ones.
SIZES = dict(b=6, t=12, n=18, k=96, h=6, e=6, c=2, f=96, g=192, r=2, j=16)
PROGRAMS = {
    "matmul": dict(x="btk", w="Kn", bias="n", out="btn"),
    "batched": dict(x="btk", w="bKn", bias="n", out="btn"),
    "left": dict(x="kt", w="nK", out="nt"),
    "einsum": dict(x="thj", w="HJn", bias="n", out="tn"),
    "dot_general": dict(x="tk", w="Khn", bias="hn", out="thn"),
    "grouped": dict(x="tk", w="eKn", bias="en", sizes="e", out="tn"),
    "mlp": dict(x="btk", w="Kg", down="Fn", bias="g", down_bias="n", out="btn"),
    "moe": dict(
        x="tk", w="eKg", down="eFn", bias="eg", down_bias="en", ids="tc", factors="tc", out="tn"
    ),
}
MESHES = [(2, 2), (2, 3), (3, 2), (1, 6), (2, 1)]
MODES = {
    "automatic": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
    "manual": (AxisType.Auto, AxisType.Auto),
}


GAINS = jnp.linspace(0.5, 2, SIZES["g"])


def fusable(hidden):
    gate, up = jnp.split(hidden * GAINS, 2, axis=-1)
    return jax.nn.softplus(gate) * (up + jax.lax.stop_gradient(jnp.tanh(up)))


def not_fusable(hidden):
    return jax.nn.softmax(hidden)[..., 1::2]


@dataclasses.dataclass
class Case:
    """`transforms` go from the outermost inwards. Each names the arrays that it acts on."""

    program: str
    axes: dict
    format: str
    quantize_a: str | None
    weights: str  # "frozen", "adapted" or "trained"
    activation: object
    transforms: list
    mode: str
    mesh: tuple

    @property
    def is_layer(self):
        return "down" in self.axes

    def is_packed(self, name):
        return name in ("w", "down") and self.weights != "trained"

    def stacked(self, name):
        """The indices of the transforms that give an array a leading axis."""
        return [
            i for i, (kind, names) in enumerate(self.transforms) if kind != "grad" and name in names
        ]


def draw(seed):
    rng, program = random.Random(seed), list(PROGRAMS)[seed % len(PROGRAMS)]
    axes = {n: own for n, own in PROGRAMS[program].items() if "bias" not in n or rng.random() < 0.6}
    may_train = "down" not in axes and program != "left"
    weights = rng.choice(["frozen", "frozen", "adapted", *["trained"] * 2 * may_train])
    quantize_a = (
        None if program == "left" else rng.choice([None, None, None, "mxfp4", "nvfp4", "fp8"])
    )
    inputs = [name for name in axes if name != "out"]
    kinds = rng.choices(["grad", "vmap", "scan"], [2, 2, 1], k=rng.randint(1, 3))
    if quantize_a or weights == "trained":  # A second derivative holds quantised values constant.
        kinds = list(dict.fromkeys(kinds))
    transforms = []
    for kind in kinds:
        names = inputs
        if kind == "grad":
            names = [n for n in inputs if n not in ("sizes", "ids")]
            names = [n for n in names if n not in ("w", "down") or weights != "frozen"]
        transforms.append((kind, rng.sample(names, rng.randint(1, len(names)))))
    mode = rng.choice(["automatic", "explicit", "explicit", "mixed", "manual"])
    choices = (oracle.FORMATS, ("silu", "gelu", "gpt_oss"), MESHES)
    format, activation, mesh = map(rng.choice, choices)
    activation = rng.choice([activation, activation, fusable, not_fusable])
    if (mode, weights) == ("manual", "trained"):
        format = "mxfp4"  # An NVFP4 shard would get a global scale of its own.
    return Case(program, axes, format, quantize_a, weights, activation, transforms, mode, mesh)


def make(case, name, seed):
    """An array for our program, and the same values for the dense one."""
    own, lead = case.axes[name], (2,) * len(case.stacked(name))
    shape, rng = lead + tuple(SIZES[axis.lower()] for axis in own), np.random.default_rng(seed)
    if name in ("sizes", "ids"):
        return (rng.integers(-1, 6 if name == "sizes" else 7, shape, np.int32),) * 2
    if not case.is_packed(name):
        return (oracle.random_dense(seed, shape, np.float32)[0] / 4,) * 2
    axes = tuple(i - len(own) for i, axis in enumerate(own) if axis.isupper())
    outer = [size for i, size in enumerate(shape, -len(shape)) if i not in axes]
    stored = (*outer, math.prod(shape[i] for i in axes))
    data, scales, factor = oracle.random_parts(
        seed, stored, case.format, "row" if seed % 2 else "matrix"
    )
    w = assemble(data, scales - np.uint8(4 * (factor is None)), factor, case.format, shape, axes)
    dense = {"base": oracle.values(w).astype(np.float32)}
    if case.weights != "adapted":
        return w, dense
    shapes = (lead + tuple(SIZES[axis] for axis in part) for part in factor_axes(own))
    a, b = (rng.standard_normal(each, np.float32) / 4 for each in shapes)
    return jax_fp4.lora.Adapted(w, a, b, 0.5), dense | {"factors": (a, b)}


def factor_axes(own):
    batch = "".join(axis for axis in own if axis in "be")
    summed = "".join(axis.lower() for axis in own if axis.isupper())
    return f"{batch}{summed}r", f"{batch}r" + "".join(
        a for a in own if a not in batch + summed.upper()
    )


def ours(case, arrays):
    x, w, options = arrays["x"], arrays["w"], {"quantize_a": case.quantize_a}
    if case.is_layer:
        options |= {"gate_up_bias": arrays.get("bias"), "down_bias": arrays.get("down_bias")}
        routing = [arrays[name] for name in ("ids", "factors") if name in arrays]
        layer = getattr(jax_fp4, case.program)
        return layer(x, w, arrays["down"], *routing, activation=case.activation, **options)
    options |= {
        "bias": arrays.get("bias"),
        "quantize_b": case.format if case.weights == "trained" else None,
    }
    if case.program == "grouped":
        return jax_fp4.grouped_matmul(x, w, arrays["sizes"], **options)
    if case.program == "einsum":
        return jax_fp4.einsum("thj,hjn->tn", x, w, **options)
    if case.program == "dot_general":
        return jax_fp4.dot_general(x, w, (((1,), (0,)), ((), ())), **options)
    return w @ x if case.program == "left" else jax_fp4.matmul(x, w, **options)


def rounded(x, format, axes, global_scale):
    """The oracle's rounding along `axes`, with a straight-through gradient."""

    def on_host(x):
        moved = np.moveaxis(np.asarray(x), axes, range(-len(axes), 0))
        rows = moved.reshape(*moved.shape[: -len(axes)], -1)
        if global_scale is None and axes[0] == 0:  # All the axes after K are one matrix.
            rows = rows.reshape(-1, rows.shape[-1])
        values = oracle.quantized(rows, format, global_scale=global_scale).reshape(moved.shape)
        return np.moveaxis(values, range(-len(axes), 0), axes).astype(np.float32)

    fixed = jax.lax.stop_gradient(x)
    return x - fixed + jax.pure_callback(on_host, fixed, fixed, vmap_method="sequential")


def dense_program(case, arrays):
    def product(x, x_axes, name, out):
        own, w = case.axes[name], arrays[name]
        summed = [axis.lower() for axis in own if axis.isupper()]
        if case.weights == "trained":
            w = rounded(w, case.format, [own.lower().index(axis) for axis in summed], None)
        else:
            w = w["base"]
        values = x
        if case.quantize_a:
            values = rounded(x, case.quantize_a, [x_axes.index(axis) for axis in summed], "row")
        y = jnp.einsum(f"{x_axes},{own.lower()}->{out}", values, w)
        if case.weights == "adapted":
            spec = f"{x_axes},{','.join(factor_axes(own))}->{out}"
            y += 0.5 * jnp.einsum(spec, x, *arrays[name]["factors"])
        return y + arrays.get("bias" if name == "w" else "down_bias", 0)

    x, x_axes, out = arrays["x"], case.axes["x"], case.axes["out"]
    if case.program == "grouped":
        ends = jnp.cumsum(jnp.maximum(arrays["sizes"], 0))
        expert = (jnp.arange(len(x))[:, None] >= ends).sum(1)
        return jnp.einsum(
            "te,ten->tn", jax.nn.one_hot(expert, len(ends)), product(x, x_axes, "w", "ten")
        )
    if not case.is_layer:
        return product(x, x_axes, "w", out)
    lead = "te" if case.program == "moe" else "bt"
    hidden = product(x, x_axes, "w", f"{lead}g")
    is_named = isinstance(case.activation, str)
    hidden = oracle.gated(hidden, case.activation, jnp) if is_named else case.activation(hidden)
    y = product(hidden, f"{lead}f", "down", f"{lead}n")
    if case.program == "mlp":
        return y
    return jnp.einsum(
        "tce,tc,ten->tn", jax.nn.one_hot(arrays["ids"], SIZES["e"]), arrays["factors"], y
    )


def trainable(x):
    if isinstance(x, jax_fp4.lora.Adapted):
        return x.lora_a, x.lora_b
    return x["factors"] if isinstance(x, dict) else x


def with_trainable(x, new):
    if isinstance(x, jax_fp4.lora.Adapted):
        return dataclasses.replace(x, lora_a=new[0], lora_b=new[1])
    return x | {"factors": new} if isinstance(x, dict) else new


def transformed(kind, names, f, arrays):
    if kind == "grad":

        def loss(moving):
            out = f(arrays | {name: with_trainable(arrays[name], x) for name, x in moving.items()})
            return sum(jnp.square(y).mean() for y in jax.tree.leaves(out))

        return jax.grad(loss)({name: trainable(arrays[name]) for name in names})
    stacks = {name: arrays[name] for name in names}
    if kind == "vmap":
        return jax.vmap(lambda one: f(arrays | one))(stacks)
    return jax.lax.scan(lambda _, one: (None, f(arrays | one)), None, stacks)[1]


def specs_of(x, own, lead, cut):
    """The shardings of an array's leaves. `cut` maps the letters of some axes to mesh axes."""
    if isinstance(x, jax_fp4.lora.Adapted):
        a, b = (specs_of(None, part, lead, cut) for part in factor_axes(own))
        return dataclasses.replace(x, base=specs_of(x.base, own, lead, cut), lora_a=a, lora_b=b)
    spec = P(*lead, *(cut.get(axis.lower()) for axis in own))
    return jax_fp4.shardings(x, spec) if isinstance(x, jax_fp4.FP4Array) else spec


def in_shard_map(case, arrays):
    """A layer on shards of its tokens, or a product on shards of its columns."""
    cut = {"t" if case.is_layer else "n": "b"}
    in_specs = {name: specs_of(x, case.axes[name], (), cut) for name, x in arrays.items()}
    out_specs = specs_of(None, case.axes["out"], (), cut)
    return jax.shard_map(functools.partial(ours, case), in_specs=(in_specs,), out_specs=out_specs)(
        arrays
    )


def place(case, arrays, mesh, rng):
    """Randomly sharded arrays. Axes with the same letter usually agree, as in a real model."""
    free = ["a", "b"]
    maps = [i for i, (kind, _) in enumerate(case.transforms) if kind == "vmap"]
    mapped = {}
    if maps and mesh.shape["a"] == 2 and rng.random() < 0.4:
        mapped = {rng.choice(maps): free.pop(0)}

    def random_cut(letters):
        cut = {}
        for axis in rng.sample(free, len(free)):
            letter = rng.choice([*letters, None])
            cut[letter] = (*cut.get(letter, ()), axis)
        return cut | ({"g": cut["f"]} if "f" in cut and "g" not in cut else {})

    shared, placed = random_cut(sorted(set("".join(case.axes.values()).lower()))), {}
    for name, x in arrays.items():
        own, lead = case.axes[name], [mapped.get(i) for i in case.stacked(name)]
        for cut in shared if rng.random() < 0.7 else random_cut(own.lower()), {}:
            try:
                specs = specs_of(x, own, lead, cut)
                placed[name] = jax.device_put(
                    x, jax.tree.map(lambda s: NamedSharding(mesh, s), specs)
                )
                break
            except ValueError:  # The size does not divide, or the cut would be inside a block.
                continue
    return placed


@pytest.mark.skipif(jax.device_count() < 6, reason="needs six devices")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_composition_equals_the_dense_program(seed):
    case = draw(seed)
    names = [name for name in case.axes if name != "out"]
    made = {name: make(case, name, 8 * seed + i + seed // 8) for i, name in enumerate(names)}

    def stack(f):
        for kind, names in reversed(case.transforms):
            f = functools.partial(transformed, kind, names, f)
        return jax.jit(f)

    with jax.default_matmul_precision("highest"):
        want = stack(functools.partial(dense_program, case))({n: x[1] for n, x in made.items()})
    devices = jax.devices()[: math.prod(case.mesh)]
    mesh = jax.make_mesh(case.mesh, ("a", "b"), axis_types=MODES[case.mode], devices=devices)
    with jax.set_mesh(mesh):
        arrays = place(case, {name: x[0] for name, x in made.items()}, mesh, random.Random(seed))
        got = stack(functools.partial(in_shard_map if case.mode == "manual" else ours, case))(
            arrays
        )

    tolerance = 1e-4 if jax.default_backend() == "cpu" else 1e-2
    for y, expected in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert y.shape == expected.shape, case
        y, expected = np.asarray(y, np.float64), np.asarray(expected, np.float64)
        assert np.linalg.norm(y - expected) <= tolerance * np.linalg.norm(expected) < np.inf, case
