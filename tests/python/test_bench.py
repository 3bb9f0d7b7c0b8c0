"""penstock bench: what it reports and refuses. How fast anything runs is not tested."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
from commands import ENVIRONMENT, PRINTED_ERROR, assert_refused, penstock, penstock_json
from paths import PENSTOCK

WIDTH, INNER, VOCABULARY, LAYERS = 64, 128, 256, 2
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 256,
    "tie_word_embeddings": True,
}
MIXTURE = {"model_type": "mixtral", "num_local_experts": 16, "num_experts_per_tok": 3}
SHAPES = Path(__file__).parents[2] / "bench" / "shapes"
N_WEIGHTS = VOCABULARY * WIDTH + LAYERS * (4 * WIDTH * WIDTH + 3 * WIDTH * INNER)
CACHE_BYTES_PER_TOKEN = LAYERS * 2 * WIDTH * 2

pytestmark = pytest.mark.usefixtures("small_device")


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "shape.json"
    path.write_text(json.dumps(CONFIG))
    return path


def test_each_test_runs_at_each_batch_size(config, monkeypatch):
    monkeypatch.delitem(ENVIRONMENT, "PENSTOCK_DEVICE_MEMORY")
    flags = ["-p", 40, "-n", 5, "--depth", 30, "--batch", "1,3"]
    results = penstock_json("bench", "--config", config, *flags)
    tests = [(result["test"], result["batch"], result["tokens"]) for result in results]
    assert tests == [("prefill", 1, 40), ("prefill", 3, 40), ("decode", 1, 5), ("decode", 3, 5)]
    for result in results:
        low, median, high = (result["tokens_per_second" + end] for end in ["_min", "", "_max"])
        assert 0 < low <= median <= high
        rounding = 4 * PRINTED_ERROR * high / median  # of the four figures
        assert result["spread"] == pytest.approx((high - low) / median, abs=rounding)
        assert result["device"].startswith("cpu") and result["bandwidth_gb_per_second"] > 0
        assert result["weights_bytes"] == N_WEIGHTS * 4.5 / 8
        assert result["cache_bytes"] == 3 * 64 * CACHE_BYTES_PER_TOKEN
        # The bandwidth test's far larger buffer must not count.
        assert 0 < result["peak_bytes"] < 50e6
    # The five decoded rows see 31 to 35 positions.
    bytes_per_token = results[2]["gb_per_second"] * 1e9 / results[2]["tokens_per_second"]
    assert bytes_per_token == pytest.approx(N_WEIGHTS * 4.5 / 8 + 33 * CACHE_BYTES_PER_TOKEN)


@pytest.mark.parametrize("changes", [{}, MIXTURE], ids=["dense", "experts"])
def test_flops_are_those_that_torch_counts(config, changes):
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoConfig, AutoModelForCausalLM

    config.write_text(json.dumps(CONFIG | changes))
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**CONFIG | changes),
        attn_implementation="eager",
        experts_implementation="eager",
    )
    # One row at a time, since eager attention also multiplies what a row can't see.
    cache, rows, tails = None, [], []
    for _ in range(8):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            cache = model(torch.tensor([[1]]), past_key_values=cache).past_key_values
        counts = {name: sum(ops.values()) for name, ops in counter.get_flop_counts().items()}
        after_attention = ("lm_head", f"{LAYERS - 1}.mlp", f"{LAYERS - 1}.self_attn.o_proj")
        rows.append(counts["Global"] - sum(n for name, n in counts.items() if "rotary" in name))
        tails.append(sum(n for name, n in counts.items() if name.endswith(after_attention)))

    flags = ["-p", 5, "-n", 3, "--depth", 5, "--batch", 2]
    prefill, decode = (
        result["gflop_per_second"] * 1e9 / result["tokens_per_second"]
        for result in penstock_json("bench", "--config", config, *flags)
    )
    assert prefill == pytest.approx((sum(rows[:5]) - sum(tails[:4])) / 5)
    assert decode == pytest.approx(sum(rows[5:]) / 3)


@pytest.mark.parametrize("device", ["cpu", "ref"])
def test_the_bandwidth_test_keeps_within_the_devices_memory(config, device):
    command = ["prlimit", f"--data={128 << 20}", PENSTOCK, "bench", "--config", config]
    command += ["--device", device, "--device-memory", "32MiB", "-p", "8", "-n", "0", "--json"]
    (result,) = json.loads(subprocess.check_output(command, env=ENVIRONMENT))
    assert result["bandwidth_gb_per_second"] > 0


def test_the_table_has_a_row_for_a_test(config):
    result = penstock("bench", "--config", config, "-p", 8, "-n", 0)
    header, row, gap, *_ = result.stdout.decode().splitlines()
    assert "tokens/s" in header and row.split()[:4] == ["prefill", "1", "8", "0"] and not gap


def test_a_dense_model_reports_no_experts(config):
    (result,) = penstock_json("bench", "--config", config, "-p", 8, "-n", 0)
    assert not [key for key in result if "expert" in key]


@pytest.mark.parametrize("device", ["cpu", "ref"])
def test_one_row_touches_its_own_experts_alone(config, device):
    config.write_text(json.dumps(CONFIG | MIXTURE))
    flags = ["--config", config, "--device", device, "-p", 1, "-n", 0, "--repeats", 3]
    (result,) = penstock_json("bench", *flags)
    assert (result["experts"], result["experts_touched"]) == (LAYERS * 16, LAYERS * 3)
    assert result["expert_evenness"] == pytest.approx(3 / 16)
    table = penstock("bench", *flags)
    assert table.stdout.decode().splitlines()[1].split()[-5:-1] == ["6", "of", "32", "19%"]
    assert b"stay in floats" not in table.stderr  # only the routers do


@pytest.mark.parametrize("shape", ["granite-4.0-h-tiny", "nemotron-3-nano", None])
def test_random_routers_spread_tokens_over_the_experts(config, shape):
    """In many layers, since random ones make the rows more alike in each."""
    if shape:
        keys = json.loads((SHAPES / f"{shape}.json").read_bytes())
        keys |= {"mamba_n_heads": 8, "mamba_num_heads": 8, "mamba_d_state": 16, "n_groups": 1}
        keys |= {"shared_intermediate_size": 128, "moe_shared_expert_intermediate_size": 128}
    else:
        keys = CONFIG | MIXTURE | {"num_hidden_layers": 32, "num_local_experts": 64}
    keys |= {"hidden_size": 256, "vocab_size": 4096, "num_attention_heads": 4}
    config.write_text(json.dumps(keys | {"intermediate_size": 64, "moe_intermediate_size": 64}))
    flags = ["-p", 128, "-n", 128, "--repeats", 1, "--device-memory", "256MiB"]
    for result in penstock_json("bench", "--config", config, *flags):
        assert result["experts_touched"] > 0.85 * result["experts"]
        assert result["expert_evenness"] > 0.7


def test_bad_input_gets_one_line(config):
    assert_refused(penstock("bench", "--config", config, "-p", 0, "-n", 0), "nothing to measure")
    assert_refused(penstock("bench", "--config", config, "-m", "."), "not both")
    assert_refused(penstock("bench", "--config", config, "-p", 300), "301", "256")


def test_a_model_too_large_is_refused_before_allocation(config, monkeypatch):
    monkeypatch.delitem(ENVIRONMENT, "PENSTOCK_DEVICE_MEMORY")
    huge = {"hidden_size": 32768, "intermediate_size": 131072, "num_attention_heads": 256}
    config.write_text(json.dumps(CONFIG | huge | {"num_hidden_layers": 500}))
    result = penstock("bench", "--config", config, "--bits", 16, "-p", 8, "-n", 0)
    assert_refused(result, "TB needed", "GB available")


@pytest.mark.shows_effect("ab")
def test_ab_runs_each_side_in_turns_with_its_own_settings(config):
    sides = ["--threads 2 -n 3", f"PENSTOCK_DEVICE=ref batch=2 --config '{config}'"]
    result = penstock("bench", "--config", config, "-p", 0, "-n", 4, "--ab", *sides, "--json")
    turns = [line[-1] for line in result.stderr.decode().splitlines() if line.startswith("run ")]
    assert turns == list("ABABAB")
    (row,) = json.loads(result.stdout)
    a, b = row["a"], row["b"]
    assert [a["settings"], b["settings"]] == sides
    assert (a["tokens"], a["batch"], b["tokens"], b["batch"]) == (3, 1, 4, 2)
    assert "2 threads" in a["device"] and b["device"].startswith("ref")
    for side in a, b:
        median = statistics.median(side["runs"])
        assert len(side["runs"]) == 3 and side["tokens_per_second"] == median
        assert side["spread"] == pytest.approx((max(side["runs"]) - min(side["runs"])) / median)
    assert row["ratio"] == pytest.approx(b["tokens_per_second"] / a["tokens_per_second"])
    assert row["ratio_min"] <= row["ratio"] <= row["ratio_max"]


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--ab", "--unfused ssm"], ["--ab"]),
        (["--ab", "", "--unfused smm"], ["side B", "smm"]),
        (["--ab", "--port 1", ""], ["side A", "--port"]),
        (["--ab", "fast", ""], ["side A", "fast"]),
        (["--ab", "", "-m 'a"], ["side B", "quote"]),
        (["--ab", "-m $(true)", ""], ["side A", "$(true)"]),
        (["--ab", "", "-p 0"], ["same tests"]),
        (["--ab", "", "", "--repeats", 2], ["3 or more"]),
    ],
)
def test_ab_refuses_bad_sides(config, flags, words):
    assert_refused(penstock("bench", "--config", config, *flags), *words)


@pytest.mark.shows_effect("idle-retries")
@pytest.mark.parametrize("n_retries", [0, 1])
def test_a_rival_on_the_same_core_is_never_called_clean(config, n_retries):
    pinned = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    command = [*pinned, PENSTOCK, "bench", "--config", config, "-p", "0", "-n", "2", "--json"]
    spin = [*pinned, sys.executable, "-uc", "print()\nwhile True: pass"]
    with subprocess.Popen(spin, stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            command += ["--idle-retries", str(n_retries)]
            result = subprocess.run(command, env=ENVIRONMENT, capture_output=True)
        finally:
            rival.kill()
    (row,) = json.loads(result.stdout)
    if row["idle"] == "unknown":
        pytest.skip(row["idle_reason"])
    assert row["idle"] == "contended"
    assert row["attempts"] == row["contended_attempts"] == 1 + n_retries
    assert (b"trying again" in result.stderr) == bool(n_retries)


def test_a_model_that_embeds_is_timed_on_whole_contexts_and_never_decodes(config):
    flags = ["bench", "--config", config, "--pooling", "mean", "--batch", "1,3", "--repeats", 1]
    results = penstock_json(*flags, "-p", CONFIG["max_position_embeddings"])
    tests = [(result["test"], result["batch"], result["tokens"]) for result in results]
    assert tests == [("prefill", 1, 256), ("prefill", 3, 256)]
    assert_refused(penstock(*flags, "-p", 0), "embeds", "no decoding")


@pytest.mark.parametrize("flags", [["-n", 70, "--synthetic"], ["-n", 0, "--next-n", 4]])
def test_a_deep_batch_needs_only_its_windows(config, flags):
    sliding = {"model_type": "mistral", "sliding_window": 33, "max_position_embeddings": 2048}
    config.write_text(json.dumps(CONFIG | sliding))
    sizes = ["-p", 0, "--depth", 1000, "--batch", 2, "--step-tokens", 64, "--repeats", 1]
    [result] = penstock_json("bench", "--config", config, *sizes, *flags)
    assert result["cache_bytes"] == (2 * 96 + 64) * CACHE_BYTES_PER_TOKEN
