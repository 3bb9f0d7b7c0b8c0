"""bench/collect.py, at tiny sizes."""

import json
import subprocess
import sys
import tarfile

import pytest
from checkpoints import LLAMA
from commands import ENVIRONMENT
from hybrids import GRANITE
from latents import GLM52
from paths import DRIVERS, PENSTOCK, ROOT
from ranks import OPEN_MPI, needs_open_mpi

# Runs the command, and writes a trace that suits its plain run.
TRACER = """
import json, pathlib, subprocess, sys
folder = pathlib.Path(sys.argv[sys.argv.index("-d") + 1])
subprocess.run([*sys.argv[sys.argv.index("--") + 1 :], "-o", folder], check=True)
run = json.loads((folder / "run.json").read_text())
names = ([f"k{i}" for i in range(len(run["step"]) - 1)] + ["draw"]) * 20
rows = [f"{name},{100 * i + 100},{100 * i + 190}" for i, name in enumerate(names)]
header = "Kernel_Name,Start_Timestamp,End_Timestamp"
(folder / "amd_kernel_trace.csv").write_text("\\n".join([header, *rows]))
"""


@pytest.fixture
def collect(tmp_path, small_device):
    folder = tmp_path / "someone's files"
    folder.mkdir()
    hybrid, sparse, archive = folder / "hybrid.json", folder / "sparse.json", folder / "out.tar.gz"
    hybrid.write_text(json.dumps(GRANITE))
    sparse.write_text(json.dumps(GLM52 | {"indexer_types": None}))

    def run(*flags, program=PENSTOCK, **variables):
        # -S leaves it only the standard library.
        command = [sys.executable, "-S", ROOT / "bench/collect.py", "--quick", "-o", archive]
        command += ["--ssm-configs", hybrid, "--dense-config", hybrid, "--sparse-config", sparse]
        command += ["--penstock", program, *flags]
        result = subprocess.run(
            command, env=ENVIRONMENT | variables, capture_output=True, text=True
        )
        with tarfile.open(archive) as opened:
            assert {member.uname for member in opened} == {""}
            files = {m.name.split("/", 1)[1]: opened.extractfile(m).read().decode() for m in opened}
        assert not [n for n, text in files.items() if "someone" in text or str(ROOT) in text]
        commands = json.loads(files["index.json"])["commands"]
        return result, files, {entry["output"]: entry["result"] for entry in commands}

    return run


def test_one_archive_has_every_measurement(collect):
    result, files, results = collect("--device", "cpu")
    assert result.returncode == 0 and set(results.values()) == {"ok"}, result.stdout
    assert json.loads(files["selftest-best.json"])["passed"]
    assert len(json.loads(files["sampler.json"])["cells"]) == 12
    assert any(name.startswith("tuning/cpu") for name in files)
    assert json.loads(files["ssm-hybrid.json"])[0]["ratio"] > 0
    fused, unfused = (
        json.loads(files[f"ssm-hybrid-{side}/run.json"])["step"] for side in ["fused", "unfused"]
    )
    assert len(unfused) > len(fused) and "ssm-hybrid-fused/profile.html" in files
    assert "| 8 |" in files["next_n-indexer.md"] and "5 native" in files["next_n-throughput.md"]


@needs_open_mpi
def test_several_ranks_are_compared_with_one_and_timed(collect, tmp_path):
    config = tmp_path / "dense.json"
    sizes = {"vocab_size": 600, "hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    config.write_text(json.dumps(LLAMA | sizes))
    flags = ["--device", "cpu", "--parts", "ranks", "--tp", "2"]
    flags += ["--dense-config", config, "--ssm-configs", config, "--sparse-config", config]
    result, files, _ = collect(*flags, PENSTOCK_MPIRUN=OPEN_MPI)
    assert result.returncode == 0, result.stdout
    assert set(json.loads(files["ranks-dense.json"])) == {"prompt", "generated"}
    assert "2 ranks" in json.loads(files["ranks-dense-speed.json"])[0]["device"]

    wrong = tmp_path / "other weights on two ranks"
    wrong.write_text(
        '#!/bin/sh\ncase "$*" in serve*"--tp 2"*) set -- "$@" --bits 8;; esac\n'
        f'exec "{PENSTOCK}" "$@"\n'
    )
    wrong.chmod(0o755)
    result, files, _ = collect(*flags, program=wrong, PENSTOCK_MPIRUN=OPEN_MPI)
    assert result.returncode == 1 and "differ from one rank's" in files["ranks-dense.log"]


def test_on_amd_it_imports_traces_and_goes_on_after_a_failure(collect, tmp_path):
    tracer = tmp_path / "rocprofv3"
    tracer.write_text(f"#!{sys.executable} -S{TRACER}")
    tracer.chmod(0o755)
    (tmp_path / "broken.json").write_text("{")
    flags = ["--rocprofv3", tracer, "--dense-config", tmp_path / "broken.json"]
    result, files, results = collect(
        *flags,
        "--parts",
        "kernels",
        "ssm",
        program=DRIVERS / "penstock_emulated",
        WATCH_CARD="hip (X)",
    )
    assert [name for name, text in results.items() if text != "ok"] == ["kernels.json"]
    assert result.returncode == 1 and "broken.json" in files["kernels.log"]
    assert "rocprofv3" in files["ssm-hybrid-unfused/summary.json"]


def test_a_hang_and_a_missing_gpu_still_leave_an_archive(collect):
    emulated = {"program": DRIVERS / "penstock_emulated"}
    flags = ["--device", "hip", "--parts", "kernels", "--timeout", "1"]
    _, _, results = collect(*flags, **emulated, WATCH_FAULT="hang")
    assert results["kernels.json"] == "stopped after 1 s"
    result, _, results = collect(**emulated, WATCH_CARD="cpu")
    assert results == {"device.json": "no GPU"} and "--device cpu" in result.stdout
