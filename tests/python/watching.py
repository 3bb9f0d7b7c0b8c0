"""The program on an emulated GPU, whose kernels tests/watched/watcher.cpp watches or breaks.

As a script it makes each kernel idle in turn, and fails if the self-test then passes. That takes
some minutes, so the tests try only a few.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from commands import ENVIRONMENT
from paths import DRIVERS, ROOT

PROGRAM = DRIVERS / "penstock_emulated"
# Only several ranks, or hipBLASLt, need the kernels of these files. They have tests of their own.
ELSEWHERE = ["exchange.cu", "gemm_ends.cu"]
# The emulation lacks the instructions of these.
ELSEWHERE += [
    "attention_prompt_tiles.cu",
    "product_batch.cu",
    "product_prompt.cu",
    "product_ring.cu",
]
# It only reads memory, to be timed.
WITHOUT_RESULT = "read_zeros"


def watched(*arguments, program=PROGRAM, **variables):
    usual = {"PENSTOCK_DEVICE": "auto", "PENSTOCK_CHECK_TIMEOUT": 0}
    variables = {name: str(value) for name, value in (usual | variables).items()}
    command = [program, *map(str, arguments)]
    return subprocess.run(
        command, env=ENVIRONMENT | variables, capture_output=True, text=True, timeout=900
    )


def selftest(*flags, **variables):
    result = watched("selftest", "--json", *flags, **variables)
    report = json.loads(result.stdout)
    assert result.returncode == (0 if report["passed"] else 1), result.stderr
    return report


def failures(report):
    return {check["name"]: check["message"] for check in report["checks"] if not check["passed"]}


def compiled_kernels():
    """Each instance of each kernel in the program's file, by address."""
    sources = (ROOT / "src/backends/gpu/kernels").glob("*.cu*")
    text = "".join(path.read_text() for path in sources if path.name not in ELSEWHERE)
    names = re.findall(r"^KERNEL\(.*?\)\s+void (\w+)", text, re.M | re.S)
    assert len(names) == len(re.findall(r"^KERNEL\(", text, re.M))
    symbol = rf"^0*(\w+) t (?:void )?((?:{'|'.join(names)})(?:<.*>)?)\(\w+\)$"
    symbols = subprocess.check_output(["nm", "--demangle", PROGRAM], text=True)
    symbols = re.sub(r"\(anonymous namespace\)::|.*lambda.*", "", symbols)
    kernels = dict(re.findall(symbol, symbols, re.M))
    unmatched = set(names) - {name.split("<")[0] for name in kernels.values()}
    assert not unmatched, unmatched
    return kernels


def launched_by(*flags, **variables):
    """The report, and the addresses of the kernels that ran."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        return selftest(*flags, WATCH_LOG=log, **variables), set(log.read_text().split())


def main():
    kernels = compiled_kernels()
    users = {address: [] for address in kernels}
    for check in selftest(WATCH_FAULT="crash")["checks"]:  # a quick way to their names
        report, launched = launched_by("--only", check["name"])
        assert report["passed"], failures(report)
        for address in launched & set(kernels):
            users[address].append((report["seconds"], check["name"]))
    unnoticed = []
    for address, name in kernels.items():
        reports = (
            selftest("--only", user, WATCH_FAULT="idle", WATCH_KERNEL=address)
            for _, user in sorted(users[address])
        )
        failed = next(filter(None, map(failures, reports)), {})
        print(name, "->", *failed, flush=True)
        if not failed and name != WITHOUT_RESULT:
            unnoticed.append(name)
    sys.exit(f"unnoticed: {unnoticed}" if unnoticed else 0)


if __name__ == "__main__":
    main()
