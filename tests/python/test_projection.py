"""bench/project_parallel.py: its arithmetic on made-up times, and its measuring under emulation."""

import json
import subprocess
import sys

import pytest
from commands import table_rows
from paths import DRIVERS, ROOT

GLM = json.loads((ROOT / "bench/shapes/glm-5.json").read_text())


def run(*arguments):
    command = [sys.executable, ROOT / "bench/project_parallel.py", *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def project(folder, times, *flags):
    path = folder / "times.json"
    path.write_text(json.dumps(times))
    result = run("project", path, *flags)
    assert result.returncode == 0 and "**A projection**" in result.stdout, result.stderr
    return table_rows(result.stdout)[2:]


def test_a_projection_that_was_worked_out_by_hand(tmp_path):
    """Each row's one pick is on the second rank half of the time, and an expert takes 2.7 ms."""
    config = {"hidden_size": 1000, "moe_intermediate_size": 1600, "vocab_size": 500_000}
    config |= {"n_routed_experts": 2, "num_experts_per_tok": 1, "n_shared_experts": 0}
    config |= {"first_k_dense_replace": 2}
    common = {"ranks": 2, "batch": 1, "tokens": 1000, "depth": 5, "bandwidth": 1e9, "device": "x"}
    rows = [
        common | {"test": test, "layers": layers, "ms": 1 + layers, "weights_bytes": layers * 1e9}
        for test in ("prefill", "decode")
        for layers in (3, 6)
    ]
    times = {"config": config, "rows": rows}
    prompt, step = project(tmp_path, times, "--layers", 12, "--links", "slow:1:996")
    # 25 sums of two moves of 2 MB, or of one of 4 kB; and 1 MB of logits.
    assert prompt == ["2", "12", "A prompt of 1,000", "13.0", "0.0", "151.8", "6,068"]
    assert (step[3], step[5]) == ("13.0", "27.0")
    assert float(step[4]) == pytest.approx(10 * 2.7 / 2, rel=0.05)


def test_a_shard_is_timed_alone(tmp_path):
    small = {"vocab_size": 64, "hidden_size": 64, "first_k_dense_replace": 0, "index_topk": 8}
    small |= {"num_attention_heads": 2, "q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 64}
    small |= {"qk_nope_head_dim": 64, "index_n_heads": 1, "moe_intermediate_size": 64}
    small |= {"n_routed_experts": 4, "num_experts_per_tok": 1}
    (tmp_path / "config.json").write_text(json.dumps(GLM | small))
    flags = ["--program", DRIVERS / "shard_times_emulated", "--ranks", 2]
    flags += ["--batch", 1, "--depth", 4, "--prompt", 2, "--tokens", 1]
    result = run("measure", "--config", tmp_path / "config.json", *flags)
    assert result.returncode == 0, result.stderr
    times = json.loads(result.stdout)
    assert [(row["test"], row["layers"]) for row in times["rows"]] == [
        (test, layers) for layers in (1, 4) for test in ("prefill", "decode")
    ]
    assert times["rows"][0]["weights_bytes"] < times["rows"][2]["weights_bytes"]
    assert [row[2] for row in project(tmp_path, times)] == ["A prompt of 2", "1 at depth 4"]
