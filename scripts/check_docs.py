"""Checks that the flags, variables, settings, files, headings and limits in the docs exist."""

import fnmatch
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

FOLDERS = ".ci bench cmake docs examples include python scripts src tests".split()
# Their flags, up to the end of the command or a bare "--", aren't ours to know.
OTHER_PROGRAMS = "cc cmake ctest curl docker mpirun nsys pip rocprofv3".split()
# Nor is the first column of a table that one of these heads.
OTHER_ENGINES = ["vLLM", "mlxcel"]

FLAG = re.compile(r"(?<![\w#-])--[a-z][\w-]*")
VARIABLE = re.compile(r"\b(?:PENSTOCK|LLAMA|HF)_[A-Z0-9_]*[A-Z0-9](?![\w*])")
SETTING = re.compile(r'`([a-z][\w-]*)` setting|ps_settings_set\(\w+, "([^"]+)"')
OTHER_COMMAND = re.compile(rf"(?:^|`)(?:{'|'.join(OTHER_PROGRAMS)}) .*?(?: -- |`|$)")
OWN_COMMAND = re.compile(r"(?:^|[` ]|build/)penstock [a-z][^`|]*")
SHOWN_AS_UNKNOWN = re.compile(r"unknown (?:flag|variable) ([\w-]+);")
PATH = re.compile(rf"(?<![\w/.-])(?:{'|'.join(map(re.escape, FOLDERS))})/[\w./*-]*[\w*]")
SOURCE_NAME = re.compile(r"`([\w/*-]+\.(?:c|h|cpp|cu|cuh|py|sh|js|md|cmake))(?<!llama\.cpp)`")
LINK = re.compile(r"\]\(([^)#:]*)(?:#([^)]*))?\)")
OTHER_TABLE = re.compile(rf"^\| (?:{'|'.join(OTHER_ENGINES)}) \| Penstock \|\n(?:\|.*\n?)+", re.M)
FIRST_CELL = re.compile(r"^\|[^|]*", re.M)
QUOTED_CODE = re.compile(r"<!-- (.*?) -->(?=.*\|$)")
PLACEHOLDER = re.compile(r"\b[A-Z]{2,}\b")


@dataclass
class Names:
    flags: set[str]
    script_flags: set[str]
    variables: set[str]
    settings: set[str]
    paths: list[str]
    code: str


def text_of(root: Path, *patterns: str) -> str:
    paths = [path for pattern in patterns for path in root.glob(pattern)]
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def real_names(root: Path) -> Names:
    # A test holds these tables to the code's.
    tables = text_of(root, "docs/settings.md").partition("<!-- make docs")[2]
    first_cells = "\n".join(re.findall(r"^\| [^|]*", tables, re.M))
    build_and_package = text_of(root, "CMakeLists.txt", "cmake/*.cmake", "python/**/*.py")
    paths = [*root.iterdir(), *(path for name in FOLDERS for path in (root / name).rglob("*"))]
    return Names(
        flags={"--help", "--version", *FLAG.findall(first_cells)},
        script_flags=set(re.findall(r'"(--[\w-]+)"', text_of(root, "bench/*.py", "scripts/*.py"))),
        variables=set(VARIABLE.findall(tables + build_and_package)),
        settings=set(re.findall(r"`(?:--)?([a-z][\w-]*)", first_cells)),
        paths=[f"/{path.relative_to(root)}" for path in paths],
        code=text_of(root, "src/**/*.[ch]"),
    )


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def missing_in(line: str, page: Path, names: Names) -> Iterator[tuple[str, str]]:
    """The kind and the name of each thing that the line names in vain."""
    line = OTHER_COMMAND.sub(" ", line)
    given_to_penstock = FLAG.findall(" ".join(OWN_COMMAND.findall(line)))
    for flag in FLAG.findall(line):
        if flag not in names.flags and (
            flag in given_to_penstock or flag not in names.script_flags
        ):
            yield "flag", flag
    for variable in VARIABLE.findall(line):
        if variable not in names.variables:
            yield "variable", variable
    for setting in map("".join, SETTING.findall(line)):
        if setting.replace("_", "-") not in names.settings:
            yield "setting", setting
    from_root = PATH.findall(line)
    for path in dict.fromkeys(from_root + SOURCE_NAME.findall(line)):
        pattern = ("/" if path in from_root else "*/") + PLACEHOLDER.sub("*", path)
        if not fnmatch.filter(names.paths, pattern):
            yield "file", path
    for target, anchor in LINK.findall(line):
        linked = page.parent / target if target else page
        if not linked.exists():
            yield "file", target
        elif anchor and anchor not in anchors_of(linked):
            yield "heading", f"{target}#{anchor}"
    for definition in QUOTED_CODE.findall(line):
        if not re.search(rf"\b{re.escape(definition)}(?= ?[,;}})\n]| +/\*)", names.code):
            yield "definition", definition


def faults_in(root: Path, page: Path, names: Names) -> Iterator[str]:
    text = page.read_text(encoding="utf-8")
    text = OTHER_TABLE.sub(lambda table: FIRST_CELL.sub("|", table[0]), text)
    meant_to_be_wrong = SHOWN_AS_UNKNOWN.findall(text)
    for number, line in enumerate(text.splitlines(), start=1):
        for kind, name in missing_in(line, page, names):
            if name not in meant_to_be_wrong:
                yield f"{page.relative_to(root)}:{number}: there is no {kind} {name}"


def main(root: Path) -> int:
    names = real_names(root)
    pages = [root / "README.md", *sorted(root.glob("docs/**/*.md"))]
    faults = [fault for page in pages for fault in faults_in(root, page, names)]
    print("\n".join(faults) or f"{len(pages)} pages name only what exists")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
