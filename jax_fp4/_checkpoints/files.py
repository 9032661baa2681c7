"""From a path or a Hugging Face id to a checkpoint's files and their tensors."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from jax_fp4._checkpoints.stored import Stored, fault

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"

_HUB_ID = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/[\w.-]+)(/(?P<gguf>.+\.gguf))?")
_FILE_SUFFIXES = (".safetensors", ".gguf", ".json", ".bin", ".pt", ".pth", ".ckpt")
_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<part>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.\w+)")


def read_json(file: Path) -> dict[str, Any]:
    """A JSON object, in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        found = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{file} must hold a JSON object; got {found!r:.60}")
    return found


def locate(path: str | os.PathLike[str], revision: str | None, extras: Iterable[str] = ()) -> Path:
    """The file or folder on this machine. A download also brings files that match `extras`."""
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
    folder = fetch(["config.json", "hf_quant_config.json", INDEX, SINGLE, *extras], "*/*")
    if (folder / INDEX).exists():
        fetch(sorted(set(_read_index(folder / INDEX).values())))
    elif not (folder / SINGLE).exists():
        fetch(["*.safetensors"], "*/*")
    return folder


def numbered_parts(file: Path) -> list[Path]:
    """Every file of the series for a name such as `model-00001-of-00003.gguf`, or else `file`."""
    name = _NUMBERED.fullmatch(file.name)
    if name is None:
        return [file]
    return [
        file.with_name(f"{name['stem']}-{part:05}-of-{name['count']}{name['suffix']}")
        for part in range(1, int(name["count"]) + 1)
    ] or [file]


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
        # The name is judged, not what it resolves to: Hugging Face's cache links every file out.
        if shard.startswith("/") or ".." in PurePosixPath(shard).parts or set(shard) & set("\\:"):
            raise fault(index, name, f"is mapped to {shard!r}, which is outside the folder.")
    return places


def shards(path: Path) -> dict[Path, list[str]]:
    """The safetensors files to read, each with the tensors that an index promises it has."""
    if path.is_dir() and os.path.lexists(path / INDEX):
        path /= INDEX
    if path.name.endswith(".index.json"):
        promised: dict[Path, list[str]] = {}
        for name, shard in _read_index(path).items():
            promised.setdefault(path.parent / shard, []).append(name)
        for file, names in promised.items():
            if not file.is_file():
                raise FileNotFoundError(
                    f"{file} is missing; {path.name} says that it holds tensor {names[0]!r}. "
                    "Download the whole checkpoint."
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
    if not any("-00000-of-" in file.name for file in files):  # A few writers count from zero.
        require(part for file in files for part in numbered_parts(file))
    return {file: [] for file in files}


def merge(tensors: dict[str, Stored], more: Iterable[Stored]) -> None:
    """Adds one file's tensors to those of the files before it."""
    for tensor in more:
        if tensor.name in tensors:
            raise tensor.fault(f"is also in {tensors[tensor.name].file}. Keep one of them.")
        tensors[tensor.name] = tensor
