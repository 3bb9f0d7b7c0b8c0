"""bench/limits.py, on a scripted program that stands in for a GPU."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

SCRIPT = Path(__file__).parents[2] / "bench" / "limits.py"
# Decoding reads at half the bandwidth, and prompts run at a quarter of 798 TFLOP/s.
PROGRAM = """#!{python} -S
import json, sys
if sys.argv[1] == "selftest":
    print(json.dumps(dict(device={device!r}, checks=[1, 2])))
    sys.exit({status})
is_prefill = sys.argv[sys.argv.index("-p") + 1] != "0"
rate = 1000 * int(sys.argv[sys.argv.index("--batch") + 1]) if "--batch" in sys.argv else 1000
row = dict(tokens_per_second=rate, spread=0.01, idle="clean", bandwidth_gb_per_second=3000)
row |= dict(gb_per_second=30 if is_prefill else 1500, gflop_per_second=199500)
print(json.dumps([row]))
"""


def limits(folder, device, *flags, status=0):
    program = folder / "penstock"
    program.write_text(PROGRAM.format(python=sys.executable, device=device, status=status))
    program.chmod(0o755)
    command = [sys.executable, SCRIPT, "--penstock", program, *flags]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_limit_is_set_by_the_scarcer_of_bytes_and_flops(tmp_path):
    chart = tmp_path / "chart.svg"
    result = limits(tmp_path, "cuda <H100 80GB HBM3>", "--chart", chart, "--growth")
    assert "| llama-3.1-8b | decode | 1,000 | 1% | 328 | 2,000 | bytes | 50% |" in result.stdout
    assert "| prefill of 2,048 | 1,000 | 1% | 56,040 | 4,000 | FLOPs | 25% |" in result.stdout
    assert "| decode, batch 100 | 100,000 | 50% | 0.100 | 0.100 |" in result.stdout
    words = list(ElementTree.parse(chart).getroot().itertext())
    assert "Tokens a second: cuda <H100 80GB HBM3>" in words and "328" in words


def test_another_card_needs_its_peak_and_gets_no_figures_of_the_peer(tmp_path):
    assert "give --peak-tflops" in limits(tmp_path, "cuda Other").stderr
    result = limits(tmp_path, "cuda Other", "--peak-tflops", "399")
    assert "| prefill of 2,048 | 1,000 | 1% |  | 2,000 | FLOPs | 50% |" in result.stdout


def test_nothing_is_timed_after_a_failed_self_test(tmp_path):
    result = limits(tmp_path, "cuda H200", status=1)
    assert result.returncode == 1 and "selftest" in result.stderr and not result.stdout
