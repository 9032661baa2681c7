"""The files that belong to a model besides its weights, such as its tokeniser and its licence.

A model's folder often holds other things too, such as logs, prompts and settings. So only files
with the names that the libraries read are copied, and never through a link to some other place.
"""

import fnmatch
import json
import os
import shutil
from pathlib import Path, PurePosixPath

from jax_fp4._checkpoints import files

_NAMES = (
    *("generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "entity_vocab.json", "tekken.json"),
    *("tokenizer.model", "tokenizer.model.v?", "spiece.model", "spm.model", "sentencepiece*.model"),
    *("tiktoken.model", "*.tiktoken", "source.spm", "target.spm", "normalizer.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"),
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    *(
        name + suffix
        for name in ("LICEN[SC]E", "[Ll]icen[sc]e", "NOTICE", "USE_POLICY", "USAGE_POLICY")
        for suffix in ("", ".txt", ".md", "-APACHE*", "-MIT", "-MODEL", "-CODE")
    ),
)
_TEMPLATES = "additional_chat_templates/*.jinja"
# A module of a sentence-transformers model, such as `1_Pooling`, has these besides `_NAMES`.
_IN_A_MODULE = (files.CONFIG, "router_config.json", files.SINGLE, "pytorch_model.bin")
DOWNLOAD_PATTERNS = (*_NAMES, _TEMPLATES, "[0-9]*_*/*")


def find(folder: Path) -> tuple[list[str], list[str]]:
    """The paths within `folder` to copy, and those that are left out because they are links."""
    found = _matching(folder, "*", _NAMES) + _matching(folder, _TEMPLATES, ("*",))
    for module in _modules(folder):
        found += _matching(module, "**/*", _NAMES + _IN_A_MODULE)
    own = {file: _is_own(file, folder) for file in sorted(found) if not file.is_dir()}
    names = {file.relative_to(folder).as_posix(): is_own for file, is_own in own.items()}
    return [name for name in names if names[name]], [name for name in names if not names[name]]


def copy(name: str, folder: Path, output: Path) -> None:
    """Copies the file at the path `name` within `folder`. What was private stays private."""
    source, target = folder / name, output / name
    parents = [folder / parent for parent in Path(name).parents]
    target.parent.mkdir(source.parent.stat().st_mode | 0o700, parents=True, exist_ok=True)
    shutil.copyfile(source, create_like(target, source, *parents))


def create_like(file: Path, *sources: Path) -> Path:
    """Creates an empty file that others can read only if they can read all of `sources`.

    A folder among `sources` counts as readable by those who may enter it.
    """
    mode = 0o666
    for source in sources:
        own = source.stat().st_mode
        mode &= (own & 0o111) * 0o7 if source.is_dir() else own
    file.touch(mode | 0o600, exist_ok=False)
    return file


def _matching(folder: Path, glob: str, patterns: tuple[str, ...]) -> list[Path]:
    """The paths that `glob` finds and whose names match, without hidden files and folders."""
    visible = (path for path in folder.glob(glob) if "/." not in f"/{path.relative_to(folder)}")
    return [path for path in visible if any(fnmatch.fnmatchcase(path.name, p) for p in patterns)]


def _modules(folder: Path) -> list[Path]:
    """The subfolders that a sentence-transformers model lists."""
    file = folder / "modules.json"
    if not file.is_file() or not _is_own(file, folder):
        return []
    try:
        paths = [PurePosixPath(module["path"]) for module in json.loads(file.read_bytes())]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(f"{file} must be a JSON list of modules, each with a 'path'.") from None
    if outside := next((p for p in paths if p.is_absolute() or ".." in p.parts), None):
        raise ValueError(f"{file} names the module '{outside}', which is outside the folder.")
    return [folder / path for path in paths if path.parts]


def _is_own(file: Path, folder: Path) -> bool:
    """Whether `file` lies in `folder`, or links into the `blobs` of Hugging Face's cache."""
    if not file.is_file():
        return False
    if file.resolve().is_relative_to(folder.resolve()):
        return True
    if not file.is_symlink():
        return False
    store = (file.parent / os.readlink(file)).parent.resolve()
    return store.name == "blobs" and folder.resolve().is_relative_to(store.parent)
