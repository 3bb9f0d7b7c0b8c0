"""scripts/check_amd_code.py finds each fault in kernels that are compiled to have it."""

import runpy
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from paths import ROOT

SCRIPT = ROOT / "scripts" / "check_amd_code.py"
SOURCE = """
#define KERNEL __attribute__((global)) void
struct dim3;
extern "C" int hipLaunchKernel(const void *, dim3, dim3, void **, unsigned long, void *);
struct dim3 { unsigned x, y, z; };
typedef _Float16 Halves __attribute__((ext_vector_type(4)));
typedef float Sums __attribute__((ext_vector_type(4)));

KERNEL narrow_product(float *x) { *x *= *x; }
KERNEL attend_latents(Halves *a, Sums *c) {
#ifdef __GFX9__
    *c = __builtin_amdgcn_mfma_f32_16x16x16f16(a[0], a[1], *c, 0, 0, 0);
#endif
}
KERNEL spills(int *x) { volatile int held[99]; held[x[0]] = 1; x[0] = held[x[1]]; }
KERNEL shares(int *x) {
    __attribute__((shared)) volatile int held[1000];
    held[x[0]] = 1;
    x[0] = held[x[1]];
}
KERNEL converts(float *x) {
#ifdef __GFX9__
    *x = __builtin_amdgcn_cvt_f32_fp8(*x, 0);
#endif
}
"""

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ["clang++-22", "llvm-objdump-22"])),
    reason="needs the packages of `scripts/packages.sh install hip`",
)


def compile_faults(folder, *flags):
    (folder / "faults.cu").write_text(SOURCE)
    command = "clang++-22 -x hip -O2 -nogpuinc -nogpulib --offload-arch=gfx1151,gfx942,gfx950"
    subprocess.run([*command.split(), *flags, "-c", "faults.cu"], cwd=folder, check=True)
    return folder / "faults.o"


def report_on(hip_object):
    result = subprocess.run([sys.executable, SCRIPT, hip_object], capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    return result.stdout


def test_faults_of_kernels(tmp_path):
    hip_object = compile_faults(tmp_path)
    report = report_on(hip_object)
    for chip in "gfx1151", "gfx942", "gfx950":
        assert f"{chip}: narrow_product(float*) has no v_" in report
        assert f"{chip}: spills(int*) uses 400 bytes of scratch" in report
        assert f"{chip}: there is no kernel wide_product" in report
    assert "gfx942: attend_latents" not in report
    assert "has no v_mfma_f32_16x16x32_f16" in report
    assert "gfx942: converts(float*) has v_cvt_f32_fp8" in report
    for innocent in "shares", "subnormals", "waves":
        assert innocent not in report

    # The compiler itself refuses a kernel that is beyond the real limit.
    script = runpy.run_path(str(SCRIPT))
    kernels = script["read_objects"]([hip_object])["gfx942"]
    faults = script["check"](kernels, replace(script["CHIPS"]["gfx942"], shared_bytes=3999))
    assert "shares(int*) declares 4000 bytes of shared memory" in faults


def test_faults_of_flags(tmp_path):
    flags = "-mwavefrontsize64", "-Xclang", "-fdenormal-fp-math=preserve-sign"
    report = report_on(compile_faults(tmp_path, *flags))
    assert "gfx1151: shares(int*) has waves of 64" in report
    assert "gfx942: shares(int*) flushes float16's subnormals" in report
