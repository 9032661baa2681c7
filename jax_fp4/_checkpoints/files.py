"""Finds the files of a checkpoint, given a path or a Hugging Face id."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from jax_fp4._checkpoints.stored import Stored, fault

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
CONFIG, MISTRAL_CONFIG, MODELOPT_CONFIG = "config.json", "params.json", "hf_quant_config.json"

_HUB_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/[\w.-]+)(/(?P<gguf>.+\.gguf))?")
_FILE_SUFFIXES = (".safetensors", ".gguf", ".json", ".bin", ".pt", ".pth", ".ckpt")
_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<part>\d{1,6})-of-(?P<count>\d{1,6})(?P<suffix>\.\w+)")
_ANY_INDEX = "[!.]*.safetensors.index.json"  # Diffusers and Mistral give theirs other names.


def read_json(file: Path, as_written: bool = False) -> dict[str, Any]:
    """A JSON object, in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    Args:
        as_written: whether a number such as 4.0 stays a float, for a file that is to be written
            again. Otherwise it is read as the count 4.
    """
    text = file.read_bytes()
    try:
        found = json.loads(text, parse_float=float if as_written else _number)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}. It starts {text[:40]!r}.") from None
    if not isinstance(found, dict):
        raise ValueError(f"{file} must hold a JSON object; got {found!r:.60}")
    return found


def _number(text: str) -> float:
    return int(value) if (value := float(text)).is_integer() else value


def read_config(folder: Path) -> dict[str, Any]:
    """The model's config.json, or an empty dict if it has none."""
    return read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def locate(path: str | os.PathLike[str], revision: str | None, extras: Iterable[str] = ()) -> Path:
    """The file or folder on this machine.

    A download brings the weights, their configuration and the files that match `extras`.
    """
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ValueError(
            f"`path` must name a file, a folder or a Hugging Face model; got {path!r}."
        )
    local = Path(path).expanduser()
    if local.exists():
        if revision is not None:
            raise ValueError(f"`revision` is for Hugging Face ids, but {local} is a local path.")
        return local
    # What looks like a mistyped local path is never sent to the hub.
    hub = _HUB_ID.fullmatch(path) if isinstance(path, str) else None
    if hub is None or hub["repo"].endswith(_FILE_SUFFIXES) or Path(hub["owner"]).exists():
        raise FileNotFoundError(
            f"{local} does not exist. A Hugging Face id is a string, 'owner/model', whose owner "
            "is not also a folder in the working directory."
        )
    return _download(hub["repo"], hub["gguf"], revision, extras)


def _download(repo: str, gguf: str | None, revision: str | None, extras: Iterable[str]) -> Path:
    try:
        import huggingface_hub
    except ImportError as error:
        raise ImportError(
            f"{repo} is not a local path. To download it, run `pip install huggingface_hub`."
        ) from error

    def fetch(patterns: list[str], skip: str | None = None) -> Path:
        try:
            folder = huggingface_hub.snapshot_download(
                repo, revision=revision, allow_patterns=patterns, ignore_patterns=skip
            )
        except (OSError, ValueError) as error:
            raise OSError(
                f"{repo} is not a local path, and its download failed: {error}"
            ) from error
        return Path(str(folder))

    if gguf is not None:
        return fetch([part.as_posix() for part in numbered_parts(Path(gguf))]) / gguf
    # Repositories often hold a second copy of the weights, so fetch only those that will be read.
    folder = fetch([CONFIG, MISTRAL_CONFIG, MODELOPT_CONFIG, _ANY_INDEX, SINGLE], "*/*")
    if extras:
        fetch(list(extras))
    index = _find_index(folder)
    if index:
        fetch(sorted(set(_read_index(index).values())))
    elif not (folder / SINGLE).exists():
        fetch(["*.safetensors"], "*/*")
    return folder


def numbered_parts(file: Path) -> list[Path]:
    """Every file of the series for a name such as `model-00001-of-00003.gguf`, or else `file`."""
    name = _NUMBERED.fullmatch(file.name)
    count = int(name["count"]) if name else 0
    return list(_series(file, range(1, count + 1))) or [file]


def _series(file: Path, numbers: Iterable[int]) -> Iterator[Path]:
    if name := _NUMBERED.fullmatch(file.name):
        for number in numbers:
            part = f"{number:0{len(name['part'])}}"
            yield file.with_name(f"{name['stem']}-{part}-of-{name['count']}{name['suffix']}")


def series_ends(file: Path) -> list[Path]:
    """The shards numbered 0 and N, for a name such as `model-00001-of-0000N.safetensors`."""
    name = _NUMBERED.fullmatch(file.name)
    return list(_series(file, [0, int(name["count"])])) if name else []


def is_one_of_several(path: Path) -> bool:
    """Whether `path` is a safetensors file that holds only a part of its checkpoint."""
    if path.is_dir() or path.suffix != ".safetensors":
        return False
    index = _find_index(path.parent)
    listed = set(_read_index(index).values()) if index else set()
    return len(numbered_parts(path)) > 1 or {path.name} < listed


def _require_whole_series(files: list[Path]) -> None:
    """`files` is sorted, so the first of a series has its lowest number."""
    seen = set()
    for file in files:
        name = _NUMBERED.fullmatch(file.name)
        if name and (series := name.group("stem", "count")) not in seen:
            seen.add(series)
            first = min(int(name["part"]), 1)
            require(_series(file, range(first, first + int(name["count"]))))


def require(files: Iterable[Path]) -> None:
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing. Download the whole checkpoint.")


def _read_index(index: Path) -> dict[str, str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(f"{index} has no 'weight_map' from tensor names to files.")
    for name, shard in places.items():
        if not isinstance(shard, str) or not shard or "\0" in shard:
            raise fault(index, name, f"must be mapped to a file name; got {shard!r}.")
        # Links are not resolved here, since every file in Hugging Face's cache is a link.
        if shard.startswith("/") or ".." in PurePosixPath(shard).parts or set(shard) & set("\\:"):
            raise fault(index, name, f"is mapped to {shard!r}, which is outside the folder.")
    return places


def _find_index(folder: Path) -> Path | None:
    if os.path.lexists(folder / INDEX):
        return folder / INDEX
    others = list(folder.glob(_ANY_INDEX))
    return others[0] if len(others) == 1 and not (folder / SINGLE).exists() else None


def shards(path: Path) -> dict[Path, list[str]]:
    """The safetensors files to read, each with the tensors that an index promises it has."""
    index = _find_index(path) if path.is_dir() else path
    if index and index.name.endswith(".index.json"):
        promised: dict[Path, list[str]] = {}
        for name, shard in _read_index(index).items():
            promised.setdefault(index.parent / shard, []).append(name)
        for file, names in promised.items():
            if not file.is_file():
                raise FileNotFoundError(
                    f"{file} is missing; {index.name} says that it holds tensor {names[0]!r}. "
                    "Download the whole checkpoint. If the index was copied from another "
                    "checkpoint, such as the dense original, delete it."
                )
        return dict(sorted(promised.items()))
    if not path.is_dir():
        return {path: []}

    # macOS leaves a hidden "._" twin beside each file that it copies.
    files = sorted(path.glob(SINGLE)) or sorted(path.glob("[!.]*.safetensors"))
    if not files:
        raise FileNotFoundError(
            f"{path} has no .safetensors file. Name a GGUF file by its own path. "
            "PyTorch's .bin and .pt files are pickles, which are never opened."
        )
    require(files)
    _require_whole_series(files)
    return {file: [] for file in files}


def current(tensors: dict[str, Stored], homes: dict[str, Path]) -> list[Stored]:
    """One shard's tensors, without those that the index sends to another shard.

    Args:
        homes: the file that the index gives for each tensor.
    """
    moved = {
        name for name, tensor in tensors.items() if homes.get(name, tensor.file) != tensor.file
    }
    # The scales of a replaced weight are stale too, even where the new one has none.
    stale = {name.removesuffix("weight") for name in moved if name.endswith(".weight")}
    return [
        tensor
        for name, tensor in tensors.items()
        if name not in moved and (name in homes or name[: name.rfind(".") + 1] not in stale)
    ]


def merge(tensors: dict[str, Stored], more: Iterable[Stored]) -> None:
    """Adds one file's tensors to those of the files before it."""
    for tensor in more:
        if tensor.name in tensors:
            raise tensor.fault(
                f"is also in {tensors[tensor.name].file}. Load one of the files by its own path."
            )
        tensors[tensor.name] = tensor
