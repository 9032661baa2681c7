"""Another tool's safetensors checkpoint: its tensors and its quantisation settings."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jax_fp4._checkpoints import files
from jax_fp4._checkpoints.stored import Entry, Stored

# Gives the weight whose data is this tensor, or None if it is not such a tensor.
Reader = Callable[[Stored], Entry | None]


class UnknownScheme(Exception):
    """A setting that is not understood, and the layer that it is for, if the file says."""

    def __init__(self, setting: str, layer: str = "") -> None:
        super().__init__(setting)
        self.layer = layer


class Checkpoint:
    """Everything that a dialect needs to read a checkpoint.

    Attributes:
        metadata: the metadata of the shards' headers, merged.
        layout: `load`'s argument.
        is_one_shard: whether the checkpoint has other shards, which were not read.
        model_config: the contents of config.json, which are empty if there is none.
        config: the quantisation settings, which are empty if there are none.
        source: the files that they come from, for messages.
    """

    def __init__(
        self, tensors: dict[str, Stored], metadata: dict[str, Any], path: Path, layout: str | None
    ) -> None:
        folder = files.folder_of(path)
        self.tensors, self.metadata, self.folder, self.layout = tensors, metadata, folder, layout
        self.is_one_shard = files.is_one_of_several(path)
        self.model_config = files.read_config(folder)
        self.source, self.config = quantization_config(folder)
        if not self.config and "quantization_config" in metadata:
            self.source = f"{next(iter(tensors.values())).file}'s header"
            self.config = _settings(self.source, parse_json(metadata["quantization_config"]))

    @property
    def method(self) -> Any:
        return self.config.get("quant_method")

    def has(self, *suffixes: str) -> bool:
        return any(name.endswith(suffixes) for name in self.tensors)

    def find(self, *names: str) -> Stored | None:
        return next((self.tensors[name] for name in names if name in self.tensors), None)

    def companion(self, data: Stored, *names: str) -> Stored:
        """The tensor, under one of `names`, that `data` cannot be decoded without."""
        found = self.find(*names)
        if found is None:
            raise data.fault(
                f"is quantised, but tensor {names[0]!r} is missing. If the checkpoint has shards, "
                "load their folder. Otherwise its scheme is not one that jax_fp4 reads."
            )
        return found


def quantization_config(folder: Path) -> tuple[str, dict[str, Any]]:
    """Where `folder` describes a quantisation, and the description, which may be empty."""
    source = ""
    config: dict[str, Any] = {}
    if (file := folder / files.CONFIG).exists():
        source, config = str(file), _settings(file, _find_settings(files.read_json(file)))
    # params.json is a common name, so one that is not Mistral's is ignored.
    file = folder / files.MISTRAL_CONFIG
    if not config and file.is_file() and isinstance(params := parse_json(file.read_bytes()), dict):
        source, config = str(file), _settings(file, _find_settings(params))
    # ModelOpt's own file completes its entry in config.json, or one left from an FP8 original.
    file = folder / files.MODELOPT_CONFIG
    if file.exists() and config.get("quant_method") in (None, "modelopt", "modelopt_fp4", "fp8"):
        source = f"{source} with {file.name}" if config else str(file)
        config = _settings(file, files.read_json(file)) | config
    return source, config


def _find_settings(config: dict[str, Any]) -> Any:
    if dig(config, "quantization", "bits"):  # MLX's, which overrides what the original had.
        return config["quantization"]
    for section in config, *config.values():  # Multimodal models nest their language model's.
        if found := dig(section, "quantization_config") or dig(section, "compression_config"):
            experts = {"expert_dtype": section["expert_dtype"]} if "expert_dtype" in section else {}
            return experts | found if isinstance(found, dict) else found
    return {}


def _settings(source: object, found: Any) -> dict[str, Any]:
    if isinstance(found, dict) and isinstance(found.get("quantization"), dict):
        found = found | found["quantization"]
    if not isinstance(found, dict):
        raise ValueError(f"{source}: quantization_config must be an object; got {found!r:.100}.")
    return found


def parse_json(text: Any) -> Any:
    """The value, or `text` itself if it is not JSON, which the caller's checks then quote."""
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return text


def dig(config: Any, *keys: str) -> Any:
    """`config[keys[0]][keys[1]]...`, or None if any of these is missing."""
    for key in keys:
        config = config.get(key) if isinstance(config, dict) else None
    return config


def expect(config: Any, layer: str = "", **allowed: tuple[Any, ...]) -> None:
    """Raises unless each setting has one of its allowed values. None allows it to be absent."""
    for key, values in allowed.items():
        if dig(config, key) not in values:
            wanted = " or ".join(repr(value) for value in values if value is not None)
            raise UnknownScheme(f"{key} is {dig(config, key)!r:.100} and not {wanted}", layer)


def sections(config: Any, key: str) -> dict[str, Any]:
    found = dig(config, key) or {}
    if not isinstance(found, dict):
        raise UnknownScheme(f"{key} is {found!r:.100}")
    return found


def tile(key: str, sizes: Any) -> tuple[int, int]:
    """The rows and columns that share a scale, from the setting `key`."""
    match sizes:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise UnknownScheme(f"{key} gives tiles of {sizes!r:.100}")
