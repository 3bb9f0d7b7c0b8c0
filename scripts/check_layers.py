"""Checks that a folder includes only those above it, and that one file reads the environment."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = [
    "include",
    "src/base",
    "src/format",
    "src/text",
    "src/plan",
    "src/models",
    "src/backends",
    "src/cache",
    "src/engine",
    "src/measure",
    "src/server",
    "src/cli",
]
ENVIRONMENT_READER = Path("src/base/settings.c")
SUFFIXES = {".c", ".h", ".cpp", ".cu", ".cuh", ".inc"}

INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)[>"]')
ENVIRONMENT = re.compile(r"(?<![a-zA-Z0-9])(?:getenv|environ)\b")


def layer_of(path: Path) -> int | None:
    return next((i for i, layer in enumerate(LAYERS) if path.is_relative_to(layer)), None)


def included_layer(root: Path, source: Path, name: str) -> int | None:
    """The layer of the file that the compiler would find; None for a system header."""
    for folder in (source.parent, "include", "src"):
        header = (root / folder / name).resolve()
        if header.is_file() and header.is_relative_to(root):
            return layer_of(header.relative_to(root))
    return None


def faults_in(root: Path, source: Path) -> Iterator[str]:
    layer = layer_of(source)
    if layer is None:
        yield f"{source}: its folder is not in the list of layers"
        return
    lines = (root / source).read_text(encoding="utf-8").splitlines()
    for number, line in enumerate(lines, start=1):
        include = INCLUDE.match(line)
        target = included_layer(root, source, include[1]) if include else None
        if target is not None and target > layer:
            yield f"{source}:{number}: {LAYERS[layer]} may not include {LAYERS[target]}"
        if source != ENVIRONMENT_READER and ENVIRONMENT.search(line):
            yield f"{source}:{number}: only {ENVIRONMENT_READER} may read the environment"


def main(root: Path) -> int:
    paths = [*root.glob("include/**/*"), *root.glob("src/**/*")]
    sources = sorted(path.relative_to(root) for path in paths if path.suffix in SUFFIXES)
    faults = [fault for source in sources for fault in faults_in(root, source)]
    print("\n".join(faults) or f"{len(sources)} files keep to their layers")
    return 1 if faults or not sources else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
