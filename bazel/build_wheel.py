"""Builds the same wheel as pip does, from files that Bazel has built in place of CMake.

Usage: build_wheel.py FOLDER PYPROJECT FILE...
"""

import json
import os
import re
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from scikit_build_core.build import build_wheel


def main(folder: Path, pyproject: Path, *files: Path) -> None:
    # The module needs a jaxlib at least as new as the headers that it was compiled with.
    text, count = re.subn(r'"jaxlib>=.*?"', f'"jaxlib>={version("jaxlib")}"', pyproject.read_text())
    if count != 1:
        raise SystemExit(f"{pyproject} must have one `jaxlib>=` dependency, and has {count}.")
    text += "\n[tool.scikit-build.wheel.force-include]\n"
    text += "".join(f"{json.dumps(str(file))} = {json.dumps(file.name)}\n" for file in files)

    with tempfile.TemporaryDirectory() as copy:
        ignored = shutil.ignore_patterns("bazel-out", "external")
        shutil.copytree(pyproject.parent, copy, ignore=ignored, dirs_exist_ok=True)
        os.chdir(copy)
        Path("pyproject.toml").write_text(text)
        # Bazel compiles the module for one Python, so the wheel must not claim the stable ABI.
        settings = {"wheel.cmake": "false", "wheel.platlib": "true", "wheel.py-api": ""}
        build_wheel(str(folder), settings)


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
