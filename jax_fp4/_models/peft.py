"""LoRA adapters in the files of Hugging Face's PEFT.

A folder holds `adapter_config.json` and `adapter_model.safetensors`. For a module whose weight is
`[N, K]`, the tensors are `base_model.model.MODULE.lora_A.weight [rank, K]` and `...lora_B.weight
[N, rank]`. Each layer or expert of a stack is a module of its own.
"""

import collections
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_fp4._arrays import paths
from jax_fp4._arrays.adapted import Adapted, factor_axes
from jax_fp4._arrays.array import FP4Array, outer_axes
from jax_fp4._checkpoints import files
from jax_fp4._checkpoints.load import load as load_arrays
from jax_fp4._checkpoints.save import save as save_arrays
from jax_fp4._models.names import Names, Source, listing, source, unboxed
from jax_fp4._models.weights import Layer, kernel_path, map_weights, named_weights
from jax_fp4_kernels.core.atomic import staged

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
# Under these options, the update is not `scale * B @ A` on the published weights.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
)
_CHANGED_BASE = ("pissa", "olora", "corda", "lora_ga")


def save(
    folder: str | os.PathLike[str],
    params: Any,
    names: Names = None,
    *,
    base_model: str | None = None,
) -> None:
    """Writes the adapters of a pytree or an NNX model as PEFT does, with their rank and alpha.

    Args:
        folder: made if it does not exist. Other files in it are left alone.
        names: the checkpoint's name for each weight, as in `jax_fp4.assign`. Without its last
            ".weight" or ".kernel", that is PEFT's module. By default the index of a stack follows
            "layers" or "experts". Transforms are not applied.
        base_model: the Hugging Face id to record.
    """
    tensors: dict[str, np.ndarray] = {}
    ranks: dict[str, float] = {}
    alphas: dict[str, float] = {}
    weights = named_weights(params)
    for path, w in zip(unboxed(weights).values(), weights.values(), strict=True):
        found = isinstance(w, Adapted) and _source("lora.save", names, path, w.batch_rank)
        if not found:
            continue
        if found.stack_rank != w.batch_rank:
            raise ValueError(
                f"lora.save: {path!r} has factors for each index of {w.batch_rank} axes, so "
                f"its name needs as many `{{}}`; got {found.name!r}. For one pair of factors, pass "
                "`batch_rank` to lora.add."
            )
        modules, rank = found.each(w.lora_a.shape), w.lora_a.shape[-1]
        a = np.asarray(w.lora_a).reshape(len(modules), -1, rank)
        b = np.asarray(w.lora_b).reshape(len(modules), rank, -1)
        for module, down, up in zip(modules, a, b, strict=True):
            if module in ranks:
                raise ValueError(f"lora.save: `names` gives {module!r} for two weights.")
            tensors |= dict(zip(_keys(module), (down.T.copy(), up.T.copy()), strict=True))
            alpha = float(f"{w.scale * rank:.12g}")
            ranks[module], alphas[module] = rank, int(alpha) if alpha.is_integer() else alpha
    if not tensors:
        raise ValueError(
            "lora.save: `params` has no adapters. Add them with lora.add or nnx.add_lora."
        )
    config: dict[str, Any] = {"peft_type": "LORA", "base_model_name_or_path": base_model}
    for key, pattern, values in (
        ("r", "rank_pattern", ranks),
        ("lora_alpha", "alpha_pattern", alphas),
    ):
        ((config[key], _),) = collections.Counter(values.values()).most_common(1)
        config[pattern] = {f"^{re.escape(m)}": v for m, v in values.items() if v != config[key]}
    config["target_modules"] = list(ranks)

    home = Path(folder).expanduser()
    home.mkdir(parents=True, exist_ok=True)
    with staged(home / _CONFIG) as stage:
        stage.write_text(json.dumps(config, indent=2) + "\n")
        save_arrays(home / _TENSORS, tensors)


def load(
    folder: str | os.PathLike[str],
    params: Any,
    names: Names = None,
    *,
    dtype: DTypeLike = jnp.float32,
) -> Any:
    """A copy of a pytree or an NNX model whose FP4 weights have the adapters of a PEFT folder.

    Rank and alpha come from the folder, with `rank_pattern`, `alpha_pattern` and `use_rslora`. An
    adapter that was there before is replaced.

    Args:
        names: as in `save`.
        dtype: of the adapters.

    Raises:
        ValueError: if a tensor fits no FP4 weight, or the folder holds a variant such as DoRA.
    """
    home = Path(folder).expanduser()
    for file in _CONFIG, _TENSORS:
        if not (home / file).is_file():
            raise FileNotFoundError(
                f"lora.load: {home / file} does not exist. Pass a folder that lora.save or PEFT's "
                "save_pretrained wrote, with safetensors."
            )
    config, tensors = _checked(home / _CONFIG), dict(load_arrays(home / _TENSORS, progress=False))
    used: set[str] = set()
    plain = unboxed(named_weights(params))

    def loaded(path: str, x: Any) -> Any:
        path, w = (kernel_path(path), x._weight()) if isinstance(x, Layer) else (path, x)
        if not isinstance(w, FP4Array | Adapted):
            return x
        base = w.base if isinstance(w, Adapted) else w
        # Its leading axes may count layers or experts, or be heads that share one pair of factors.
        for batch_rank in range(len(outer_axes(base))):
            found = _source("lora.load", names, plain[path], batch_rank)
            modules = found.each([base.shape[axis] for axis in outer_axes(base)]) if found else []
            if found and (keys := {key for m in modules for key in _keys(m)} & tensors.keys()):
                used.update(keys)
                with paths.naming("lora.load", path):
                    w = _adapted(base, found.stack_rank, modules, tensors, config, dtype)
                return _with_adapter(x, w)
        return _with_adapter(x, w)

    result = map_weights(loaded, params)
    if spare := [key for key in tensors if key not in used]:
        raise ValueError(
            f"lora.load: some tensors in {home} belong to no FP4 weight of `params`. Give `names` "
            "if the model's paths differ from the checkpoint's, and quantise every weight that has "
            "an adapter." + listing("Left over", spare)
        )
    return result


def _with_adapter(old: Any, w: FP4Array | Adapted) -> Any:
    """`w`, or if `old` is a layer, a copy of it that has `w`'s adapter."""
    if not isinstance(old, Layer):
        return w
    layer = jax.tree.map(lambda leaf: leaf, old)
    if isinstance(w, Adapted):
        layer._set_adapter(w)
    return layer


def _source(caller: str, names: Names, path: str, batch_rank: int) -> Source | None:
    """The module of the weight at `path`. A default name gets `batch_rank` places for indices."""
    found = source(caller, names, path)
    if found is None:
        return None
    module = re.sub(r"\.(weight|kernel)$", "", found.name)
    if batch_rank and found.name == path.replace("/", "."):
        module, count = re.subn(r"\b(layers|experts)\b(?!\.\d)", r"\1.{}", module, count=batch_rank)
        module += ".{}" * (batch_rank - count)
    return Source(module)


def _keys(module: str) -> tuple[str, str]:
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


def _checked(file: Path) -> dict[str, Any]:
    config = files.read_json(file)
    variants = [key for key in _VARIANTS if config.get(key)]
    variants += ["init_lora_weights"] * str(config.get("init_lora_weights")).startswith(
        _CHANGED_BASE
    )
    variants += ["peft_type"] * (config.get("peft_type") != "LORA")
    if variants:
        raise ValueError(
            f"lora.load: {file} has {variants[0]}={config.get(variants[0])!r}, and only plain LoRA "
            "on linear modules can be read. Merge the adapter with PEFT, and quantise the result."
        )
    if not isinstance(config.get("lora_alpha"), int | float):
        raise ValueError(
            f"lora.load: {file} must give `lora_alpha`; got {config.get('lora_alpha')!r}."
        )
    return config


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    special = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(special, config["lora_alpha"]) / (
        math.sqrt(rank) if config.get("use_rslora") else rank
    )


def _adapted(
    base: FP4Array,
    batch_rank: int,
    modules: list[str],
    tensors: Mapping[str, Any],
    config: Mapping[str, Any],
    dtype: DTypeLike,
) -> Adapted:
    """Within a stack, a smaller or absent adapter is padded with zeros."""
    k, n = (
        math.prod(shape) // len(modules) for shape in factor_axes(base, base.shape, 1, batch_rank)
    )
    pairs = {}
    for i, module in enumerate(modules):
        down, up = (tensors.get(key) for key in _keys(module))
        if down is None and up is None:
            continue
        shapes = [getattr(x, "shape", None) for x in (down, up)]
        if down is None or up is None or shapes != [(len(down), k), (n, len(down))]:
            raise ValueError(
                f"the factors of {module!r} must have shapes [rank, {k}] and [{n}, rank] for "
                f"{base}; got {shapes[0]} and {shapes[1]}."
            )
        pairs[i] = np.asarray(down, np.float32).T, np.asarray(up, np.float32).T
    rank = max(len(up) for _, up in pairs.values())
    scales = {i: _scale(config, modules[i], len(up)) for i, (_, up) in pairs.items()}
    scale = max(scales.values(), key=abs) or 1.0
    a, b = (
        np.zeros((len(modules), k, rank), np.float32),
        np.zeros((len(modules), rank, n), np.float32),
    )
    for i, (down, up) in pairs.items():
        a[i, :, : len(up)], b[i, : len(up)] = down, scales[i] / scale * up
    a_shape, b_shape = factor_axes(base, base.shape, rank, batch_rank)
    return Adapted(
        base, jnp.asarray(a.reshape(a_shape), dtype), jnp.asarray(b.reshape(b_shape), dtype), scale
    )
