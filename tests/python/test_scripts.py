"""The checks that CI relies on can fail, and a missing package is named."""

import os
import shutil
import subprocess
import sys

import pytest
from paths import ROOT


def check_tree(script, files, folder):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    command = [sys.executable, ROOT / "scripts" / script, folder]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_layer_check_finds_each_kind_of_fault(tmp_path):
    sources = {
        "src/base/settings.c": 'const char *home(void) { return getenv("HOME"); }',
        "src/base/low.h": "#include <stdio.h>",
        "src/base/up.c": '#include "base/low.h"\n#include "cli/high.h"',
        "src/base/relative.c": '#  include "../cli/high.h"',
        "src/cli/high.h": '#include "base/low.h"\n#define HOME getenv("HOME")',
        "src/cli/other.c": 'secure_getenv("A");\nchar **all = environ;\n__environ;\nenvironment;',
        "src/stray/new.c": "",
    }
    result = check_tree("check_layers.py", sources, tmp_path)
    assert result.returncode == 1
    assert [line.split(": ")[0] for line in result.stdout.splitlines()] == [
        "src/base/relative.c:1",
        "src/base/up.c:2",
        "src/cli/high.h:2",
        *(f"src/cli/other.c:{line}" for line in [1, 1, 2, 3]),  # the first is Linux's too
        "src/stray/new.c",
    ]


def test_the_layer_check_keeps_linux_in_one_file(tmp_path):
    linux = [
        "#include <sys/eventfd.h>",
        "sched_getaffinity (0, sizeof set, &set);",
        'open("/proc/self/status", 0); /* "',
        '*/ read_number("/sys", "x");',
        'send(to, "/*", 2, MSG_NOSIGNAL);',
        "pthread_setname_np(self, name);",
    ]
    others = '/* eventfd() and\n /proc */ ops->splice(a); int syscall; f("/system"); // pipe2(a)\n'
    sources = {
        "src/base/system_linux.c": "\n".join(linux),
        "src/base/system_portable.c": others + "\n".join(linux),
    }
    result = check_tree("check_layers.py", sources, tmp_path)
    assert result.returncode == 1
    assert [line.split(": ")[0] for line in result.stdout.splitlines()] == [
        f"src/base/system_portable.c:{line}" for line in range(3, 9)
    ]


REAL_NAMES = """\
`--threads`, `--rounds` and `PENSTOCK_THREADS`, the `threads` setting, `PENSTOCK_*`, `PENSTOCK_GPU`
[a page](settings.md#flags), `src/base/low.h`, `low.h`, `src/base/*.h`, `src/base/NAME.h`, src/base.
`nsys stats --report x` and https://example.org/src/none.c
penstock run --treads 1
penstock: unknown flag --treads; did you mean --threads?
| Tools | 20 <!-- MAX_TOOLS = 20 --> |
| vLLM | Penstock |
| `--max-model-len` | `--threads` |
"""
FALSE_NAMES = [
    ("Use `--thread 2`.", "--thread"),
    ("penstock run --rounds 2", "--rounds"),
    ("nsys profile --report x -- penstock run --trace", "--trace"),
    ("PENSTOCK_THREAD=2", "PENSTOCK_THREAD"),
    ("Set `HF_CACHE`.", "HF_CACHE"),
    ("The `thread` setting", "thread"),
    ('ps_settings_set(settings, "cores", "2", &error)', "cores"),
    ("See src/base/gone.c.", "src/base/gone.c"),
    ("`gone.h` has it", "gone.h"),
    ("`src/base/*.cu`", "src/base/*.cu"),
    ("[a page](gone.md#top)", "gone.md"),
    ("[a heading](docs/settings.md#flag)", "docs/settings.md#flag"),
    ("[this page's](#flags)", "#flags"),
    ("| Tools | 2 <!-- MAX_TOOLS = 2 --> |", "2"),
    ("| `--max-num-seqs` | in a table of another kind |", "--max-num-seqs"),
]


def test_the_docs_check_finds_each_kind_of_name_that_does_not_exist(tmp_path):
    files = {
        "docs/settings.md": "# Flags\n<!-- make docs -->\n| `--threads N` | `PENSTOCK_THREADS` |",
        "docs/real.md": REAL_NAMES,
        "README.md": "\n".join(line for line, _ in FALSE_NAMES),
        "CMakeLists.txt": "set(PENSTOCK_GPU auto CACHE STRING)",
        "bench/compare.py": 'parser.add_argument("--rounds")',
        "src/base/low.h": "enum { MAX_TOOLS = 20 };",
    }
    result = check_tree("check_docs.py", files, tmp_path)
    assert result.returncode == 1
    found = [(line.split(": ")[0], line.split()[-1]) for line in result.stdout.splitlines()]
    assert found == [(f"README.md:{i}", name) for i, (_, name) in enumerate(FALSE_NAMES, start=1)]


@pytest.mark.skipif(not shutil.which("apt-get"), reason="needs Debian or Ubuntu")
def test_make_names_the_command_that_installs_a_missing_library(tmp_path):
    no_libraries = {"PATH": os.environ["PATH"], "PKG_CONFIG_LIBDIR": str(tmp_path)}
    command = ["make", "-C", ROOT, f"BUILD={tmp_path}/build"]
    result = subprocess.run(command, env=no_libraries, capture_output=True, text=True)
    assert result.returncode != 0
    (line,) = [line for line in result.stderr.splitlines() if "apt-get install" in line]
    assert "libjson-c-dev" in line and "cmake" not in line
    assert not (tmp_path / "build").exists()
