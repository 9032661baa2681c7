"""The files in which Hugging Face's PEFT stores LoRA adapters.

A folder holds `adapter_config.json` and `adapter_model.safetensors`. For a module whose weight is
`[N, K]`, the tensors are `base_model.model.MODULE.lora_A.weight`, of shape `[rank, K]`, and
`...lora_B.weight`, of shape `[N, rank]`.

A parameter that stacks E experts is named in `target_parameters`. Its tensors are `[E * rank, K]`
and `[N, rank * E]`, under the name of the module that holds it. If a module has several such
parameters, each earlier one's name has one more ".base_layer", and nothing else tells them apart.
"""

import collections
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_fp4._checkpoints import files, safetensors_file
from jax_fp4._checkpoints.save import save
from jax_fp4_kernels.core.atomic import staged

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
# The parameters of transformers' stacked experts, in the order in which its modules declare them.
EXPERT_PARAMETERS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")

_FIRST_FACTOR = re.compile(
    r"base_model\.model\.(?P<module>.*?)(?P<nesting>(\.base_layer)*)\.lora_A\.weight"
)
# These initialisations leave the base weights alone. Others, such as PiSSA's, subtract from them.
_PLAIN_INITIALIZATIONS = ("true", "false", "none", "gaussian", "orthogonal", "mica", "nora", "eva")
# PEFT turns on a variant of LoRA by an option with such a name, so new variants are refused too.
_VARIANT = re.compile(r"use_.*|.*_config|alora_invocation_tokens|layer_replication|lora_bias")
_HARMLESS = re.compile(r"use_rslora|(runtime|megatron|eva|loftq|corda|astra|lora_ga)_config")


class Pair(NamedTuple):
    """The adapter of one weight, whose update is `scale * b @ a`.

    Attributes:
        a: `[rank, K]`, or `[E, rank, K]` for a parameter that stacks experts.
        b: `[N, rank]` or `[E, N, rank]`.
    """

    a: np.ndarray
    b: np.ndarray
    scale: float


def read(folder: Path) -> tuple[dict[str, Pair], dict[str, Any]]:
    """The adapter of each module or stacked parameter, and the folder's settings."""
    for file in CONFIG, TENSORS:
        if not (folder / file).is_file():
            raise FileNotFoundError(
                f"lora.load: {folder / file} does not exist. Pass a folder that lora.save or "
                "PEFT's save_pretrained wrote, with safetensors."
            )
    config = _read_config(folder / CONFIG)
    # A config.json in this folder describes the base model, so its quantisation does not apply.
    stored, _ = safetensors_file.read_header(folder / TENSORS)
    if not stored:
        raise ValueError(
            f"lora.load: {folder / TENSORS} holds no tensors. Save the adapter again, and gather "
            "its weights first if training sharded them."
        )
    tensors = {name: np.asarray(tensor.read(), np.float32) for name, tensor in stored.items()}
    pairs = {}
    for key in filter(None, map(_FIRST_FACTOR.fullmatch, list(tensors))):
        a, b = (tensors.pop(name, None) for name in _keys(key["module"] + key["nesting"]))
        name = _parameter(folder, config, key["module"], key["nesting"].count("."))
        pairs[name.removesuffix(".weight")] = _pair(
            folder, config, name, name != key["module"], a, b
        )
    if tensors:
        raise ValueError(
            f"lora.load: {folder / TENSORS} holds {next(iter(tensors))!r}, which is not one of a "
            "pair of LoRA factors on a linear layer. Merge the adapter with PEFT, and quantise the "
            "result."
        )
    return pairs, config


def write(folder: Path, pairs: Mapping[str, Pair], base_model: str | None) -> None:
    """Writes the two files, each atomically. Other files in `folder` are left alone."""
    stacks = [name for name, pair in pairs.items() if pair.a.ndim == 3]
    config: dict[str, Any] = {"peft_type": "LORA", "base_model_name_or_path": base_model}
    config["target_modules"] = [name for name in pairs if name not in stacks]
    config["target_parameters"] = stacks or None
    tensors: dict[str, np.ndarray] = {}
    ranks, alphas = {}, {}
    for name, (a, b, scale) in pairs.items():
        module, rank = name, a.shape[-2]
        if name in stacks:
            module, _, own = name.rpartition(".")
            module += ".base_layer" * _nested_parameters(stacks, module)[::-1].index(own)
            a, b = a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        tensors |= dict(zip(_keys(module), (a, b), strict=True))
        alpha = float(f"{scale * rank:.12g}")
        ranks[name], alphas[name] = rank, int(alpha) if alpha.is_integer() else alpha
    for key, pattern, values in (
        ("r", "rank_pattern", ranks),
        ("lora_alpha", "alpha_pattern", alphas),
    ):
        ((config[key], _),) = collections.Counter(values.values()).most_common(1)
        config[pattern] = {f"^{re.escape(m)}": v for m, v in values.items() if v != config[key]}
    folder.mkdir(parents=True, exist_ok=True)
    with staged(folder / CONFIG) as stage:
        stage.write_text(json.dumps(config, indent=2) + "\n")
        save(folder / TENSORS, tensors)


def _keys(module: str) -> tuple[str, str]:
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


def _read_config(file: Path) -> dict[str, Any]:
    config = files.read_json(file)
    refused = [
        k for k, v in config.items() if v and _VARIANT.fullmatch(k) and not _HARMLESS.fullmatch(k)
    ]
    if str(config.get("init_lora_weights")).lower() not in _PLAIN_INITIALIZATIONS:
        refused.append("init_lora_weights")
    if config.get("peft_type") != "LORA":
        refused.append("peft_type")
    if refused:
        raise ValueError(
            f"lora.load: {file} has {refused[0]}={config.get(refused[0])!r:.100}. Only plain LoRA "
            "on unchanged base weights can be read. Merge the adapter with PEFT, and quantise the "
            "result."
        )

    def require(key: str, is_valid: bool, wanted: str) -> None:
        if not is_valid:
            raise ValueError(
                f"lora.load: {file}: `{key}` must be {wanted}; got {config.get(key)!r:.100}."
            )

    for key, pattern in ("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"):
        require(key, _is_number(config.get(key)), "a finite number")
        special = config.get(pattern) or {}
        is_valid = isinstance(special, dict) and all(map(_is_number, special.values()))
        require(pattern, is_valid and all(map(_is_regex, special)), "patterns with finite numbers")
    require("use_rslora", config.get("use_rslora") in (None, False, True), "true or false")
    targets = config.get("target_parameters") or []
    is_valid = isinstance(targets, list) and all(isinstance(target, str) for target in targets)
    require("target_parameters", is_valid, "a list of names")
    return config


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _is_regex(pattern: str) -> bool:
    try:
        return bool(re.compile(f"({pattern})"))
    except re.error:
        return False


def _nested_parameters(targets: list[str], module: str) -> list[str]:
    """The parameters of `module` that `targets` names, the most deeply nested first."""
    split = (target.rpartition(".") for target in targets)
    own = {
        name: None for parent, _, name in split if f".{module}".endswith(f".{parent}".rstrip("."))
    }
    return sorted(own, key=lambda name: (*EXPERT_PARAMETERS, name).index(name))


def _parameter(folder: Path, config: Mapping[str, Any], module: str, depth: int) -> str:
    """The parameter that a pair of tensors is for, or `module` if it is a plain linear layer."""
    targets = config.get("target_parameters") or []
    if not module.endswith("experts"):  # A bare name would otherwise match every module.
        targets = [target for target in targets if "." in target]
    own = _nested_parameters(targets, module)
    if not own and not depth:
        return module
    if depth >= len(own) or (len(own) > 1 and not set(own) <= set(EXPERT_PARAMETERS)):
        raise ValueError(
            f"lora.load: {folder / CONFIG} does not show which parameter of {module!r} each pair "
            f"of factors is for; `target_parameters` gives {own}. Merge the adapter with PEFT, and "
            "quantise the result."
        )
    return f"{module}.{own[-1 - depth]}"


def _pair(
    folder: Path, config: Mapping[str, Any], name: str, is_parameter: bool, a: Any, b: Any
) -> Pair:
    def setting(key: str, pattern: str) -> Any:
        special = (config.get(pattern) or {}).items()
        return next((v for p, v in special if re.fullmatch(rf"(.*\.)?({p})", name)), config[key])

    rank, where = setting("r", "rank_pattern"), f"lora.load: {folder}: the factors of {name!r}"
    if b is None or a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1] or not a.size or not b.size:
        raise ValueError(
            f"{where} must have shapes [rank, K] and [N, rank]; got {a.shape} and "
            f"{getattr(b, 'shape', None)}."
        )
    is_stack = is_parameter and not name.endswith(".weight")
    if type(rank) is not int or rank < 1 or (len(a) % rank if is_stack else len(a) != rank):
        raise ValueError(
            f"{where} have {len(a)} rows, but `r` and `rank_pattern` in {CONFIG} give a rank of "
            f"{rank}. The scale depends on the rank, so restore the file that was saved with them."
        )
    if not np.isfinite(a).all() or not np.isfinite(b).all():
        raise ValueError(f"{where} hold NaN or infinity. Use an earlier checkpoint.")
    if is_stack:
        a, b = a.reshape(-1, rank, a.shape[1]), b.reshape(len(b), rank, -1).transpose(2, 0, 1)
    divisor = math.sqrt(rank) if config.get("use_rslora") else rank
    return Pair(a, b, setting("lora_alpha", "alpha_pattern") / divisor)
