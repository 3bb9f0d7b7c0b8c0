"""penstock selftest, and the first start of a GPU that no one has verified."""

import json
import os
import re
import subprocess

import pytest
from commands import penstock, penstock_json
from paths import DRIVERS, PENSTOCK, ROOT
from ranks import OPEN_MPI, needs_open_mpi
from watching import PROGRAM, compiled_kernels, failures, launched_by, selftest, watched

CARD = "cuda (A Made-Up Card)"
H100 = "cuda (NVIDIA H100 80GB HBM3)"
TINY = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "vocab_size": 16}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32}


@pytest.fixture(scope="module")
def kernels():
    return compiled_kernels()


def fault_in(kernels, name, fault="idle"):
    (address,) = [address for address, each in kernels.items() if re.match(name, each)]
    return {"WATCH_FAULT": fault, "WATCH_KERNEL": address}


# ---- The command ----


def test_it_passes_on_the_emulation_and_launches_every_kernel(kernels):
    report, launched = launched_by()
    assert not failures(report) and report["complete"]
    assert sorted(name for address, name in kernels.items() if address not in launched) == []
    assert len(kernels) > 150
    names = [check["name"] for check in report["checks"]]
    assert len(set(names)) == len(names)
    assert all(
        0 < check["worst_error"] <= check["limit"] for check in report["checks"] if check["limit"]
    )


def test_it_has_a_model_of_every_family():
    families = (ROOT / "src/models/families.c").read_text()
    builders = {}
    for name, builder in re.findall(r'"([\w-]+)", \.build = (\w+)', families):
        builders.setdefault(builder, set()).add(name)
    models = "".join(path.read_text() for path in (ROOT / "src/measure/selftest").glob("*.c"))
    assert len(builders) > 10
    assert [
        names for names in builders.values() if not any(f'"{n}"' in models for n in names)
    ] == []


@pytest.mark.shows_effect("quick")
def test_the_cpu_passes_the_quick_checks():
    report = penstock_json("selftest", "--quick")
    names = [check["name"] for check in report["checks"]]
    assert report["version"] == 1 and report["passed"] and report["device"].startswith("cpu")
    assert "models/gpt2-f16" in names and "models/llama-f32" not in names


@pytest.mark.shows_effect("only")
def test_the_report_names_the_build_and_no_folder():
    result = penstock("selftest", "--only", "models/gpt2-f16")
    text = result.stdout.decode()
    notes = subprocess.check_output(["readelf", "--notes", PENSTOCK], text=True)
    assert result.returncode == 0 and not result.stderr
    assert f"Build ID: {re.search(r'^build +([0-9a-f]{16})$', text, re.M)[1]}" in notes
    assert re.search(r"^models/gpt2-f16 +ok +0\.00\d+ +0\.01 ", text, re.M)
    assert "2 passed and 0 failed" in text and not re.search(r"(^|\s)[/~]", text)

    result = penstock("selftest", "--only", "model/")
    assert result.returncode == 2 and b"no check's name starts with model/" in result.stderr


def test_a_device_that_does_not_open_fails_the_first_check():
    result = penstock("selftest", "--device", "hip", "--json")
    report = json.loads(result.stdout)
    if report["device"]:
        pytest.skip("this machine has an AMD GPU")
    assert result.returncode == 1 and not report["complete"] and len(report["checks"]) == 1
    assert failures(report)["open"].startswith("device hip: ")


@pytest.mark.parametrize(
    "kernel, check",
    [
        ("add_slices", "products/f16"),
        ("narrow_groups<Fp8Tile>", "products/fp8"),
        ("choose_positions", "indexer/one-head"),
        ("summarize", "sampler/64-tokens"),
        ("go_down_and_combine<HalfTile>", "formats/f16"),
        ("keep", "speculation/drafts"),
        ("fill_pages", "measuring"),
    ],
)
def test_a_kernel_that_does_nothing_fails_its_check(kernels, kernel, check):
    assert list(failures(selftest("--only", check, **fault_in(kernels, kernel)))) == [check]


@pytest.mark.parametrize(
    "fault, words", [("crash", "crashed: Abort"), ("poison", "illegal memory")]
)
def test_a_fault_is_named_and_spoils_no_other_check(kernels, fault, words):
    report = selftest("--only", "products/f", **fault_in(kernels, "dequantise<HalfTile>", fault))
    results = [(check["name"], check["passed"]) for check in report["checks"]]
    assert results == [("open", True), ("products/f16", False), ("products/fp8", True)]
    assert words in failures(report)["products/f16"] and report["complete"]


@pytest.mark.shows_effect("check-timeout")
def test_a_hang_is_named_and_ends_the_report():
    result = watched("selftest", "--check-timeout", 1, WATCH_FAULT="hang")
    assert re.search(r"products/f16 +FAILED.*\n +it hung: no result after 1 s", result.stdout)
    assert result.returncode == 1 and "1 failed" in result.stdout and "not run" in result.stdout


# ---- The first start ----


class Machine:
    """Its card is one that no one has verified."""

    def __init__(self, folder):
        self.config = folder / "config.json"
        self.config.write_text(json.dumps(TINY))
        self.variables = {"WATCH_CARD": CARD, "XDG_CACHE_HOME": folder / "a cache"}
        self.passes = folder / "a cache/penstock/selftest"

    def run(self, *arguments, **variables):
        return watched(*arguments, **self.variables | variables)

    def start(self, *flags, **variables):
        lengths = ["-p", 0, "-n", 1, "--repeats", 1]
        return self.run("bench", "--config", self.config, "--json", *lengths, *flags, **variables)

    def create_twice(self, **variables):
        return self.run(self.config, program=DRIVERS / "create_watched", **variables)


@pytest.fixture
def machine(tmp_path, small_device):
    return Machine(tmp_path)


@pytest.fixture
def flaw(kernels):
    """It fails the first check, and no step of the tiny model needs it."""
    return fault_in(kernels, "add_slices")


def device_of(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)[0]["device"]


def test_a_pass_is_kept_for_its_card_driver_and_build(machine, flaw, tmp_path):
    first = machine.start()
    assert device_of(first) == CARD and first.stderr.count(f"checking {CARD}") == 1
    (file,) = machine.passes.iterdir()
    stored = json.loads(file.read_text())
    build = selftest("--only", "open")["build"]
    assert stored == {"version": 1, "device": CARD, "driver": "none", "build": build}

    # With a flaw, the device shows whether the checks ran.
    again = machine.start(**flaw)
    assert device_of(again) == CARD and "checking" not in again.stderr
    assert device_of(machine.start(WATCH_DRIVER="2", **flaw)).startswith("cpu")
    assert device_of(machine.start(WATCH_CARD=f"{CARD} 2", **flaw)).startswith("cpu")
    rebuilt = tmp_path / "rebuilt"
    rebuilt.write_bytes(PROGRAM.read_bytes().replace(bytes.fromhex(build), b"another!"))
    rebuilt.chmod(0o755)
    assert device_of(machine.start(program=rebuilt, **flaw)).startswith("cpu")

    for damaged in ["", "[", "\0" * 9, json.dumps(stored | {"version": 2})]:
        file.write_text(damaged)
        assert device_of(machine.start(**flaw)).startswith("cpu")
    file.unlink()
    os.mkfifo(file)
    assert device_of(machine.start(**flaw)).startswith("cpu")


@pytest.mark.parametrize(
    "fault, words",
    [("idle", "gives 0 for"), ("crash", "crashed"), ("poison", "illegal"), ("hang", "hung")],
)
def test_a_gpu_that_fails_gives_way_to_the_cpu(machine, fault, words):
    result = machine.start(WATCH_FAULT=fault, PENSTOCK_CHECK_TIMEOUT=int(fault == "hang"))
    assert device_of(result).startswith("cpu") and not machine.passes.exists()
    assert re.search(f"the GPU is not used: .*self-test.*products/f16: .*{words}", result.stderr)


@pytest.mark.shows_effect("no-selftest")
def test_a_gpu_that_is_asked_for_is_refused_unless_the_checks_are_off(machine, flaw):
    for name in ["cuda", "hip"]:
        result = machine.start("--device", name, **flaw)
        assert result.returncode == 1 and not result.stdout
        assert f"penstock: device {name}: it failed the self-test" in result.stderr
    assert device_of(machine.start("--no-selftest", **flaw)) == CARD


@needs_open_mpi
def test_each_rank_checks_its_card_and_none_gives_way_to_the_cpu(machine, flaw, tmp_path):
    launcher = tmp_path / "mpirun"
    launcher.write_text(f'#!/bin/sh\nWATCH_CARD="{CARD}" exec {OPEN_MPI} "$@"\n')
    launcher.chmod(0o755)
    result = machine.start("--tp", 2, WATCH_CARD=H100, PENSTOCK_MPIRUN=launcher, **flaw)
    assert result.returncode == 1 and not result.stdout
    assert "a rank's GPU: it failed the self-test" in result.stderr
    assert "2 ranks" in device_of(machine.start("--tp", 2, "--no-selftest", **flaw))


def test_a_verified_gpu_and_commands_that_run_nothing_on_one_are_not_checked(machine, flaw):
    for result in [
        machine.start(WATCH_CARD=H100, **flaw),
        machine.start("--device", "cpu", **flaw),
        machine.run("inspect", "--config", machine.config, **flaw),
    ]:
        assert result.returncode == 0 and "checking" not in result.stderr


def test_the_library_checks_once_and_only_logs(machine):
    result = machine.create_twice(WATCH_FAULT="poison")
    assert result.returncode == 0 and not result.stderr
    assert result.stdout.count("log: checking") == 1 and result.stdout.count("engine: cpu") == 2
    assert re.search("log: the GPU is not used: .*illegal memory", result.stdout)


def test_a_cache_that_cannot_be_written_is_harmless(machine):
    result = machine.create_twice(XDG_CACHE_HOME=machine.config)
    assert result.stdout.count("log: checking") == result.stdout.count("checked again") == 1
    assert result.stdout.count(f"engine: {CARD}") == 2
