"""The checks that CI relies on can fail, and a missing package is named."""

import os
import shutil
import subprocess
import sys

import pytest
from paths import ROOT


def test_the_layer_check_finds_each_kind_of_fault(tmp_path):
    sources = {
        "src/base/settings.c": 'const char *home(void) { return getenv("HOME"); }',
        "src/base/low.h": "#include <stdio.h>",
        "src/base/up.c": '#include "base/low.h"\n#include "cli/high.h"',
        "src/base/relative.c": '#  include "../cli/high.h"',
        "src/cli/high.h": '#include "base/low.h"\n#define HOME getenv("HOME")',
        "src/stray/new.c": "",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    command = [sys.executable, ROOT / "scripts/check_layers.py", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert [line.split(": ")[0] for line in result.stdout.splitlines()] == [
        "src/base/relative.c:1",
        "src/base/up.c:2",
        "src/cli/high.h:2",
        "src/stray/new.c",
    ]


@pytest.mark.skipif(not shutil.which("apt-get"), reason="needs Debian or Ubuntu")
def test_make_names_the_command_that_installs_a_missing_library(tmp_path):
    no_libraries = {"PATH": os.environ["PATH"], "PKG_CONFIG_LIBDIR": str(tmp_path)}
    command = ["make", "-C", ROOT, f"BUILD={tmp_path}/build"]
    result = subprocess.run(command, env=no_libraries, capture_output=True, text=True)
    assert result.returncode != 0
    (line,) = [line for line in result.stderr.splitlines() if "apt-get install" in line]
    assert "libjson-c-dev" in line and "cmake" not in line
    assert not (tmp_path / "build").exists()
