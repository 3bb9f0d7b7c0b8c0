"""Reads the AMD code in HIP objects, and reports kernels that aren't what the docs say.

usage: check_amd_code.py OBJECT...
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Chip:
    wave_size: int
    shared_bytes: int
    instruction: str  # for one step of 16
    two_step_instruction: str


WMMA = "v_wmma_f32_16x16x16_f16"
MFMA = "v_mfma_f32_16x16x16_f16"
CHIPS = {
    "gfx1151": Chip(32, 64 << 10, WMMA, WMMA),
    "gfx942": Chip(64, 64 << 10, MFMA, MFMA),
    "gfx950": Chip(64, 160 << 10, MFMA, "v_mfma_f32_16x16x32_f16"),
}
PRODUCTS = {
    "attend_generated",
    "narrow_product",
    "narrow_groups",
    "wide_product",
    "route_row",
    "choose_and_go_up",
    "go_down_and_combine",
    "multiply_heads",
    "score_positions",
}
TWO_STEP_PRODUCTS = {"attend_prompt", "attend_latents"}
# No step of generated rows launches these. Any other kernel must stay in its registers.
MAY_SPILL = {"attend_prompt"}
KEEPS_SUBNORMALS = 3


@dataclass(frozen=True)
class Kernel:
    signature: str
    metadata: dict[str, str]
    instructions: set[str]
    float16_mode: int

    @property
    def name(self) -> str:
        return re.split(r"[<(]", self.signature)[0].split()[-1]


def run(tool: str, *arguments: str | Path) -> str:
    command = [f"{tool}-22", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def read_kernels(code_object: Path) -> Iterator[Kernel]:
    listing = run("llvm-objdump", "-D", "-j.text", "-j.rodata", "--no-show-raw-insn", code_object)
    parts = re.split(r"^[0-9a-f]+ <(\S+)>:$", listing, flags=re.MULTILINE)
    bodies = dict(zip(parts[1::2], parts[2::2], strict=True))
    notes = run("llvm-readelf", "--notes", code_object)
    entries = [
        dict(re.findall(r"^    \.(\w+): +(\S+)$", "    " + entry, re.MULTILINE))
        for entry in re.split(r"^  - (?=\.)", notes, flags=re.MULTILINE)[1:]
    ]
    if not entries:
        return
    signatures = run("llvm-cxxfilt", *(entry["name"] for entry in entries)).splitlines()
    for entry, signature in zip(entries, signatures, strict=True):
        (mode,) = re.findall(r"float_denorm_mode_16_64 (\d)", bodies[entry["symbol"]])
        instructions = set(re.findall(r"^\t(\w+)", bodies[entry["name"]], re.MULTILINE))
        yield Kernel(
            signature.replace("(anonymous namespace)::", ""), entry, instructions, int(mode)
        )


def unbundle(hip_object: Path, folder: Path) -> dict[str, Path]:
    """The code object of each chip. A file of only Hopper's kernels has none."""
    if ".hip_fatbin" not in run("llvm-readelf", "--sections", hip_object):
        return {}
    bundle = folder / "bundle"
    run("llvm-objcopy", f"--dump-section=.hip_fatbin={bundle}", hip_object, folder / "copy")
    outputs = {chip: folder / chip for chip in CHIPS}
    run(
        "clang-offload-bundler",
        "--unbundle",
        "--type=o",
        f"--input={bundle}",
        "--targets=" + ",".join(f"hipv4-amdgcn-amd-amdhsa--{chip}" for chip in CHIPS),
        *(f"--output={output}" for output in outputs.values()),
    )
    return outputs


def faults_of(kernel: Kernel, chip: Chip) -> Iterator[str]:
    metadata = kernel.metadata
    if kernel.name in PRODUCTS | TWO_STEP_PRODUCTS:
        wanted = chip.instruction if kernel.name in PRODUCTS else chip.two_step_instruction
        if wanted not in kernel.instructions:
            yield f"has no {wanted}"
    scratch_bytes = int(metadata["private_segment_fixed_size"])
    if kernel.name not in MAY_SPILL and (scratch_bytes or metadata["uses_dynamic_stack"] == "true"):
        yield f"uses {scratch_bytes} bytes of scratch, with {metadata['vgpr_spill_count']} spills"
    if int(metadata["group_segment_fixed_size"]) > chip.shared_bytes:
        yield f"declares {metadata['group_segment_fixed_size']} bytes of shared memory"
    if int(metadata["wavefront_size"]) != chip.wave_size:
        yield f"has waves of {metadata['wavefront_size']}"
    if kernel.float16_mode != KEEPS_SUBNORMALS:
        yield "flushes float16's subnormals"
    for instruction in sorted(kernel.instructions):
        if re.search("fp8|bf8|f8f6f4", instruction):
            yield f"has {instruction}, though FP8 differs from chip to chip"


def check(kernels: list[Kernel], chip: Chip) -> Iterator[str]:
    for name in sorted((PRODUCTS | TWO_STEP_PRODUCTS) - {kernel.name for kernel in kernels}):
        yield f"there is no kernel {name}"
    for kernel in kernels:
        yield from (f"{kernel.signature} {fault}" for fault in faults_of(kernel, chip))


def read_objects(hip_objects: Iterable[Path]) -> dict[str, list[Kernel]]:
    kernels: dict[str, list[Kernel]] = {chip: [] for chip in CHIPS}
    for hip_object in hip_objects:
        with tempfile.TemporaryDirectory() as folder:
            for chip, code_object in unbundle(hip_object, Path(folder)).items():
                kernels[chip] += read_kernels(code_object)
    return kernels


def main() -> int:
    n_faults = 0
    for chip, kernels in read_objects(map(Path, sys.argv[1:])).items():
        faults = list(check(kernels, CHIPS[chip]))
        n_multiplying = sum(kernel.name in PRODUCTS | TWO_STEP_PRODUCTS for kernel in kernels)
        print(f"{chip}: {len(kernels)} kernels, {n_multiplying} of which multiply matrices")
        for fault in faults:
            print(f"{chip}: {fault}")
        n_faults += len(faults)
    return int(n_faults > 0)


if __name__ == "__main__":
    sys.exit(main())
