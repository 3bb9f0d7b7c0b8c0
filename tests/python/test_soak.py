"""bench/soak.py's short run, in which no time and no size of memory is judged."""

import shlex
import subprocess
import sys

from commands import ENVIRONMENT
from paths import PENSTOCK, ROOT


def soak(penstock, *flags):
    command = [sys.executable, "-S", ROOT / "bench/soak.py", "--quick", "--penstock", penstock]
    return subprocess.run([*command, *flags], capture_output=True, text=True, env=ENVIRONMENT)


def test_the_server_keeps_its_promises():
    result = soak(PENSTOCK)
    assert result.returncode == 0 and result.stdout.endswith("Passed\n"), result


def test_the_soak_sees_other_tokens_and_a_roomy_cache(tmp_path):
    """Only the server for the solo runs has `--parallel 1`."""
    script = tmp_path / "penstock"
    script.write_text(
        '#!/bin/sh\ncase "$*" in *"--parallel 1 "*) set -- "$@" --presence-penalty 1 ;; esac\n'
        f'exec {shlex.quote(str(PENSTOCK))} "$@"\n'
    )
    script.chmod(0o755)
    result = soak(script, "--cache-tokens", "262144")
    assert result.returncode == 1, result
    for words in ["a reply differs from its solo run", "the cache never was too small"]:
        assert f"VIOLATION: {words}" in result.stdout
