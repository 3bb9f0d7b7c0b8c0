"""What the build makes of a ROCm installation. The trees are made up, and so is their compiler."""

import os
import subprocess

import pytest
from paths import ROOT

HEADER = "include/hip/hip_runtime.h"
# It has no gfx950, as in ROCm 6.2.
CLANG = """#!/bin/sh
case "$*" in *gfx950*) echo "clang: error: invalid target ID 'gfx950'" >&2; exit 1 ;; esac
"""
REPORT = f"""cmake_minimum_required(VERSION 3.22)
include("{ROOT}/cmake/rocm.cmake")
find_rocm()
foreach(name rocm_root rocm_fault hip_command hip_library hip_targets)
  message(STATUS "${{name}}=${{${{name}}}}")
endforeach()
"""


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def install(root, clang="lib/llvm/bin", lib="lib", bitcode="amdgcn/bitcode"):
    for name in [HEADER, f"{lib}/libamdhip64.so", f"{bitcode}/ocml.bc"]:
        write(root / name)
    write(root / clang / "clang++", CLANG)
    return root


@pytest.fixture
def machine(tmp_path):
    write(tmp_path / "a machine/bin/hipconfig", "#!/bin/sh\n")
    return tmp_path / "a machine"


def find(machine, *flags, **variables):
    write(machine / "report.cmake", REPORT)
    flags = [f"-DCMAKE_SYSROOT={machine}", "-DCMAKE_LIBRARY_ARCHITECTURE=x86_64-linux-gnu", *flags]
    result = subprocess.run(
        ["cmake", *flags, "-P", "report.cmake"],
        cwd=machine,
        env={"PATH": f"{machine}/bin:{os.environ['PATH']}", **variables},
        capture_output=True,
        text=True,
        check=True,
    )
    found = dict(line[3:].split("=", 1) for line in result.stdout.splitlines())
    return {**found, "warnings": " ".join(result.stderr.split())}


@pytest.mark.parametrize(
    "place, clang, lib, bitcode",
    [
        ("opt/rocm", "llvm/bin", "lib", "amdgcn/bitcode"),
        ("opt/rocm-7.1.0", "lib/llvm/bin", "lib", "lib/llvm/amdgcn/bitcode"),
        ("opt/rocm/core-7.12", "lib/llvm/bin", "lib", "lib/llvm/amdgcn/bitcode"),
        ("usr", "lib/llvm-21/bin", "lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu/amdgcn/bitcode"),
        ("usr", "lib64/rocm/llvm/bin", "lib64", "lib64/amdgcn/bitcode"),
    ],
)
def test_each_layout_is_found(machine, place, clang, lib, bitcode):
    root = install(machine / place, clang, lib, bitcode)
    write(machine / "usr/lib/llvm-9/bin/clang++")
    found = find(machine)
    command = found["hip_command"].split(";")
    assert command[:2] == [f"{root}/{clang}/clang++", f"--rocm-path={root}"]
    assert command[-1] == f"--rocm-device-lib-path={root}/{bitcode}"
    assert found["hip_library"] == f"{root}/{lib}/libamdhip64.so"


def test_the_order_of_installations(machine):
    assert find(machine)["rocm_root"] == ""
    for place in ["usr", "opt/rocm-6.9.0", "opt/rocm-6.10.0", "opt/rocm"]:
        root = install(machine / place)
        assert find(machine)["rocm_root"] == str(root)
    named = install(machine / "named")
    write(machine / "bin/hipconfig", f"#!/bin/sh\n[ $1 != --rocmpath ] || echo '{named}'\n")
    assert find(machine)["rocm_root"] == str(named)
    assert find(machine, ROCM_PATH=f"{machine}/usr")["rocm_root"] == f"{machine}/usr"
    assert "ROCM_PATH is passed over" in find(machine, ROCM_PATH="/nonexistent")["warnings"]


def test_targets_are_those_asked_for_or_installed_or_the_three(machine):
    install(machine / "opt/rocm")
    found = find(machine)
    assert found["hip_targets"] == "gfx1151;gfx942"
    assert "left out" in found["warnings"] and "invalid target ID 'gfx950'" in found["warnings"]

    for node, version in enumerate([0, 90010, 110501, 90010]):
        properties = machine / f"sys/class/kfd/kfd/topology/nodes/{node}/properties"
        write(properties, f"simd_count 80\ngfx_target_version {version}\nvendor_id 4098\n")
    assert find(machine)["hip_targets"] == "gfx90a;gfx1151"
    asked = find(machine, "-DPENSTOCK_HIP_ARCHITECTURES=gfx1100,gfx942")
    assert asked["hip_targets"] == "gfx1100;gfx942"
    assert "gfx950" in find(machine, "-DPENSTOCK_HIP_ARCHITECTURES=gfx942;gfx950")["rocm_fault"]


def test_what_an_installation_lacks_is_named(machine):
    root = install(machine / "opt/rocm")
    assert "/no/clang" in find(machine, "-DPENSTOCK_HIP_COMPILER=/no/clang")["rocm_fault"]
    (root / "lib/libamdhip64.so").unlink()
    assert "libamdhip64.so" in find(machine)["rocm_fault"]
