"""Adapts pages and docstrings that are written to be read as plain files to the MkDocs site."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
# The site's pages that lie outside docs/ in the repository.
OUTSIDE = {
    "index.md": ROOT / "README.md",
    "changelog.md": ROOT / "CHANGELOG.md",
    "contributing.md": ROOT / "CONTRIBUTING.md",
}
_CODE = re.compile(r"`[^`]*`")
_CODE_OR_LINK = re.compile(r"```.*?```|`[^`]*`|\[([^]]*)\]\(([^)#:]+)(#[^)]*)?\)", re.DOTALL)


def on_files(files: Files, config: Any) -> Files:
    for name, path in OUTSIDE.items():
        files.append(File.generated(config, name, abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Points relative links at the site's pages. A link to a source file becomes plain text."""
    places = {path: DOCS / name for name, path in OUTSIDE.items()}

    def relink(found: re.Match[str]) -> str:
        text, link, anchor = found.groups("")
        if not link:
            return found[0]
        target = (Path(page.file.abs_src_path).parent / link).resolve()
        target = places.get(target, target)
        if target.is_relative_to(DOCS):
            relative = os.path.relpath(target, (DOCS / page.file.src_uri).parent)
            return f"[{text}]({relative}{anchor})"
        if not target.exists():
            logging.getLogger("mkdocs").warning("%s links to the missing %s", page.file, link)
        return text

    return _CODE_OR_LINK.sub(relink, markdown)


class Docstrings(griffe.Extension):
    """Hides members that are not public, and rewrites two conventions that griffe lacks."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        public = re.findall(r"\w+", " ".join(_CODE.findall((DOCS / "api.md").read_text("utf-8"))))
        for name in set(cls.members) - set(public):
            cls.del_member(name)

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = re.sub(r"^Example:", "Examples:", obj.docstring.value, flags=re.MULTILINE)
            # One entry may describe several arguments, as in `a, b: ...`.
            names = re.compile(r"^    \w+(, \w+)+:", re.MULTILINE)
            obj.docstring.value = names.sub(lambda found: found[0].replace(", ", ",\u00a0"), text)
