"""Runs every measurement that Penstock lacks for a new GPU, and leaves one archive to send.

selftest: every kernel against the reference, with the best kernels and the portable ones
sampler:  the table of `penstock tune sampler`
ssm:      the fused mixer against the unfused one, and a profile of each
kernels:  prompts and decoding with the best kernels against the portable ones
next_n:   the indexer at each next_n, and decoding with and without speculation
ranks:    with --tp N, that many cards against one, and their speed

All weights are random, so nothing is downloaded. A part that fails doesn't stop the others.
"""

import argparse
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from common import HERE, PENSTOCK, Row, positive

ARCHIVE_VERSION = 1
SHAPES = HERE / "shapes"
# What --quick adds.
QUICK: dict[str, list[object]] = {
    "selftest": ["--quick"],
    "tune": ["--seconds", 0, "--repeats", 1],
    "decode": ["-n", 4],
    "prompt": ["-p", 32],
    "indexer": ["--batch", 1, "--depth", 60, "--repeats", 1],
    "throughput": ["--workloads", "40:20", "--concurrency", 2, "--tokens", 8],
}


class Collector:
    """Commands run in `folder`, and all that they leave there goes into the archive."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options = options
        self.folder = folder
        self.device: str = options.device
        self.commands: list[Row] = []
        # A GPU that fails a check is still measured, and the user's own settings play no part.
        self.environment = {k: v for k, v in os.environ.items() if not is_engine_setting(k)}
        self.environment |= {"PENSTOCK_NO_SELFTEST": "1", "PENSTOCK_TUNING_DIR": "tuning"}

    def quick(self, *names: str) -> list[object]:
        return [flag for name in names for flag in QUICK[name]] if self.options.quick else []

    def run(self, output: str, *command: object) -> bool:
        """Standard output goes to the file `output`, and standard error to a log beside it."""
        words = [str(word) for word in command]
        path = self.folder / output
        log_path = path.with_suffix(".log")
        entry: Row = {"output": output, "command": words, "result": "interrupted"}
        self.commands.append(entry)
        print(f"{output}: ", end="", flush=True)
        start = time.monotonic()
        with path.open("wb") as out, log_path.open("wb") as log:
            try:
                status = self.wait_for(words, out.fileno(), log.fileno())
                entry["result"] = f"status {status}" if status else "ok"
            except subprocess.TimeoutExpired:
                entry["result"] = f"stopped after {self.options.timeout} s"
            except OSError as error:
                entry["result"] = f"not started: {error.strerror}"
        entry["seconds"] = round(time.monotonic() - start, 1)
        passed: bool = entry["result"] == "ok"
        last_lines = [] if passed else log_path.read_text(errors="replace").splitlines()[-1:]
        print(entry["result"], *last_lines, sep="; ", flush=True)
        return passed

    def wait_for(self, words: list[str], out: int, log: int) -> int:
        process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=log,
            cwd=self.folder,
            env=self.environment,
            start_new_session=True,
        )
        try:
            return process.wait(self.options.timeout)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            raise

    def penstock(self, *arguments: object) -> list[object]:
        return [self.options.penstock, *arguments, "--device", self.device, "--json"]

    def find_device(self) -> bool:
        """Settles "auto". A CPU would take hours over these sizes, so it must be asked for."""
        if not self.run("device.json", *self.penstock("selftest", "--only", "open")):
            return False
        report = json.loads((self.folder / "device.json").read_bytes())
        print(report["device"])
        if self.device == "auto":
            self.device = report["device"].split()[0]
            if self.device not in ("cuda", "hip"):
                print(report["notice"] or "There is no GPU. To measure the CPU, say --device cpu.")
                self.commands[-1]["result"] = "no GPU"
                return False
        return True

    def selftest(self) -> None:
        for kernels in ("best", "portable"):
            flags = ["--kernels", kernels, *self.quick("selftest")]
            self.run(f"selftest-{kernels}.json", *self.penstock("selftest", *flags))

    def sampler(self) -> None:
        flags = ["--csv", "sampler.csv", *self.quick("tune")]
        self.run("sampler.json", *self.penstock("tune", "sampler", *flags))

    def profile(self, name: str, flags: list[object]) -> None:
        command = self.penstock("profile", *flags)
        if self.device != "hip":
            self.run(f"{name}.json", *command, "-o", name)
            return
        plain, traced = f"{name}-plain", f"{name}-traced"
        if not self.run(f"{plain}.json", *command, "--no-trace", "-o", plain):
            return
        tracer = [self.options.rocprofv3, "--kernel-trace", "--output-format", "csv"]
        self.run(f"{traced}.txt", *tracer, "-d", traced, "-o", "amd", "--", *command, "--no-trace")
        for trace in list(self.folder.glob(f"{traced}/**/*kernel_trace.csv"))[:1]:
            importing = [self.options.penstock, "profile", "import", trace, plain, "-o", name]
            if self.run(f"{name}.json", *importing, "--json"):
                trace.unlink()

    def ssm(self) -> None:
        for config in self.options.ssm_configs:
            name, flags = f"ssm-{config.stem}", ["--config", config, *self.quick("decode")]
            sides = ["-p", 0, "--ab", "--unfused ssm", ""]
            self.run(f"{name}.json", *self.penstock("bench", *flags, *sides))
            self.profile(f"{name}-unfused", [*flags, "--unfused", "ssm"])
            self.profile(f"{name}-fused", flags)

    def kernels(self) -> None:
        flags = ["--config", self.options.dense_config, *self.quick("decode", "prompt")]
        self.run("kernels.json", *self.penstock("bench", *flags, "--ab", "--kernels portable", ""))

    def next_n(self) -> None:
        script = [sys.executable, "-B", HERE / "sparse.py", "--penstock", self.options.penstock]
        script += ["--config", self.options.sparse_config, "--device", self.device]
        self.run("next_n-indexer.md", *script, "indexer", *self.quick("indexer"))
        flags = ["--repeats", 1, *self.quick("throughput")]
        self.run("next_n-throughput.md", *script, "throughput", *flags)

    def ranks(self) -> None:
        options = self.options
        if options.tp == 1:
            return
        script = [sys.executable, "-B", HERE / "compare_ranks.py", "--penstock", options.penstock]
        script += ["--device", self.device, "--tp", options.tp]
        for config in dict.fromkeys([options.dense_config, *options.ssm_configs]):
            self.run(f"ranks-{config.stem}.json", *script, config)
        for config in dict.fromkeys([options.dense_config, options.sparse_config]):
            flags = ["--config", config, "--tp", options.tp, *self.quick("decode", "prompt")]
            self.run(f"ranks-{config.stem}-speed.json", *self.penstock("bench", *flags))

    def write_archive(self, archive: tarfile.TarFile) -> None:
        """It names neither the user nor the user's folders."""
        index = {"version": ARCHIVE_VERSION, "quick": self.options.quick, "commands": self.commands}
        (self.folder / "index.json").write_text(
            json.dumps(index, indent=1, ensure_ascii=False), "utf-8", "surrogateescape"
        )
        options = self.options
        files = [options.penstock, options.dense_config, options.sparse_config, sys.executable]
        folders = [Path(file).parent for file in [*files, *options.ssm_configs]]
        private = {os.fsencode(path) for path in [self.folder, HERE, Path.home(), *folders]}
        for path in sorted(self.folder.rglob("*")):
            if not path.is_file():
                continue
            data = path.read_bytes()
            for prefix in sorted(private - {b"/"}, key=len, reverse=True):
                data = data.replace(prefix + b"/", b".../")
            member = tarfile.TarInfo(f"penstock-report/{path.relative_to(self.folder)}")
            member.size, member.mtime = len(data), int(path.stat().st_mtime)
            archive.addfile(member, io.BytesIO(data))


PARTS = {
    part.__name__: part
    for part in [
        Collector.selftest,
        Collector.sampler,
        Collector.ssm,
        Collector.kernels,
        Collector.next_n,
        Collector.ranks,
    ]
}


def is_engine_setting(variable: str) -> bool:
    kept = ["PENSTOCK_THREADS", "PENSTOCK_IDLE_RETRIES", "PENSTOCK_CHECK_TIMEOUT"]
    return variable.startswith(("PENSTOCK_", "LLAMA_ARG_")) and variable not in kept


def existing_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text).resolve()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--output", "-o", type=Path, default=Path("penstock-report.tar.gz"))
    add("--device", choices=["auto", "cpu", "cuda", "hip"], default="auto")
    add("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    add("--tp", type=positive, default=1, help="cards for the ranks part, which needs MPI")
    add("--quick", action="store_true", help="a trial run, too short for its times to count")
    add("--timeout", type=positive, default=3600, help="seconds for each command")
    add("--penstock", type=existing_file, default=str(PENSTOCK))
    add("--rocprofv3", default=shutil.which("rocprofv3") or "/opt/rocm/bin/rocprofv3")
    hybrids = [SHAPES / "granite-4.0-h-tiny.json", SHAPES / "nemotron-3-nano.json"]
    add("--ssm-configs", type=existing_file, nargs="+", default=hybrids)
    add("--dense-config", type=existing_file, default=SHAPES / "llama-3.1-8b.json")
    add("--sparse-config", type=existing_file, default=SHAPES / "glm-5.json")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            tarfile.open(options.output, "w:gz") as archive,
            tempfile.TemporaryDirectory() as folder,
        ):
            collector = Collector(options, Path(folder).resolve())
            try:
                with suppress(KeyboardInterrupt):
                    for name in options.parts if collector.find_device() else []:
                        PARTS[name](collector)
            finally:
                collector.write_archive(archive)
    except OSError as error:
        sys.exit(f"collect.py: {error}")
    failed = [entry["output"] for entry in collector.commands if entry["result"] != "ok"]
    print(f"\nPlease send {options.output}" + (", failures included." if failed else "."))
    if failed:
        sys.exit(f"collect.py: failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
