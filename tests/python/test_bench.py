"""penstock bench: what it reports and refuses. How fast anything runs is not tested."""

import json

import pytest
from commands import assert_refused, penstock, penstock_json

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
N_WEIGHTS = VOCABULARY * WIDTH + LAYERS * (4 * WIDTH * WIDTH + 3 * WIDTH * INNER)
CACHE_BYTES_PER_TOKEN = LAYERS * 2 * WIDTH * 2


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "shape.json"
    path.write_text(json.dumps(CONFIG))
    return path


def test_each_test_runs_at_each_batch_size(config):
    flags = ["-p", 40, "-n", 5, "--depth", 30, "--batch", "1,3"]
    results = penstock_json("bench", "--config", config, *flags)
    tests = [(result["test"], result["batch"], result["tokens"]) for result in results]
    assert tests == [("prefill", 1, 40), ("prefill", 3, 40), ("decode", 1, 5), ("decode", 3, 5)]
    for result in results:
        low, median, high = (result["tokens_per_second" + end] for end in ["_min", "", "_max"])
        assert 0 < low <= median <= high
        assert result["spread"] == pytest.approx((high - low) / median, abs=1e-6)
        assert result["device"].startswith("cpu") and result["bandwidth_gb_per_second"] > 0
        assert result["weights_bytes"] == N_WEIGHTS * 4.5 / 8
        assert result["cache_bytes"] == 3 * 64 * CACHE_BYTES_PER_TOKEN
        # The bandwidth test's far larger buffer must not count.
        assert 0 < result["peak_bytes"] < 50e6
    # The five decoded rows see 31 to 35 positions.
    bytes_per_token = results[2]["gb_per_second"] * 1e9 / results[2]["tokens_per_second"]
    assert bytes_per_token == pytest.approx(N_WEIGHTS * 4.5 / 8 + 33 * CACHE_BYTES_PER_TOKEN)


def test_the_table_has_a_row_for_a_test(config):
    result = penstock("bench", "--config", config, "-p", 8, "-n", 0)
    header, row, gap, *_ = result.stdout.decode().splitlines()
    assert "tokens/s" in header and row.split()[:4] == ["prefill", "1", "8", "0"] and not gap


def test_bad_input_gets_one_line(config):
    assert_refused(penstock("bench", "--config", config, "-p", 0, "-n", 0), "nothing to measure")
    assert_refused(penstock("bench", "--config", config, "-m", "."), "not both")
    assert_refused(penstock("bench", "--config", config, "-p", 300), "301", "256")


def test_a_model_too_large_is_refused_before_allocation(config):
    huge = {"hidden_size": 32768, "intermediate_size": 131072, "num_attention_heads": 256}
    config.write_text(json.dumps(CONFIG | huge | {"num_hidden_layers": 500}))
    result = penstock("bench", "--config", config, "--bits", 16, "-p", 8, "-n", 0)
    assert_refused(result, "GB needed", "GB available")
