"""`penstock inspect`, and what its estimate does to the commands that load a model."""

import json
import math
import re
import resource
import subprocess

import hybrids
import latents
import pytest
from commands import ENVIRONMENT, assert_refused, penstock, penstock_json
from paths import PENSTOCK, ROOT

LLAMA = ["--config", ROOT / "bench/shapes/llama-3.1-8b.json"]
PARTS = ["weights_bytes", "cache_bytes", "activation_bytes"]


def run(*arguments, limit=None, **variables):
    return subprocess.run(
        [PENSTOCK, *map(str, arguments)],
        env=ENVIRONMENT | variables,
        capture_output=True,
        preexec_fn=limit and (lambda: resource.setrlimit(resource.RLIMIT_AS, (limit, limit))),
        timeout=300,
    )


def inspect(*flags, **options):
    result = run("inspect", "--json", *flags, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_parts_are_what_the_shape_implies():
    estimate = inspect(*LLAMA, "--bits", 4, "--ctx-size", 8192, "--parallel", 3)
    assert estimate["weights_bytes"] == pytest.approx(8_030_261_248 * 4.5 / 8, rel=0.005)
    assert estimate["cache_bytes"] == 3 * 8192 * 32 * 2 * 8 * 128 * 2
    assert estimate["cache_groups"]["kv"] == estimate["cache_bytes"]
    assert estimate["total_bytes"] == round(1.2 * sum(estimate[part] for part in PARTS))
    assert estimate["fits"] == (estimate["total_bytes"] <= estimate["free_bytes"])

    # A token reads all but the embedding.
    step_bytes = (8_030_261_248 - 128256 * 4096) * 4.5 / 8
    speed = estimate["bandwidth_gb_per_second"] * 1e9 / step_bytes
    assert estimate["max_tokens_per_second"] == pytest.approx(speed, rel=0.005)
    slowdown = 1 + estimate["cache_bytes"] / 3 / step_bytes
    assert estimate["max_tokens_per_second_when_full"] == pytest.approx(speed / slowdown, rel=0.005)


@pytest.mark.parametrize(
    ("config", "groups"),
    [(hybrids.GRANITE, {"kv", "states"}), (latents.GLM52, {"latents", "index_keys"})],
)
def test_each_cache_group_is_listed(config, groups, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    estimate = inspect("--config", tmp_path / "config.json")
    assert {name for name, size in estimate["cache_groups"].items() if size} == groups
    assert sum(estimate["cache_groups"].values()) == estimate["cache_bytes"]


@pytest.mark.shows_effect("activation-mult", "headroom-factor")
def test_each_factor_scales_its_part():
    flags = [*LLAMA, "-c", 1024]
    bare = inspect(*flags, PENSTOCK_ACTIVATION_MULT="1", PENSTOCK_HEADROOM_FACTOR="1")
    assert bare["total_bytes"] == bare["expected_peak_bytes"] == sum(bare[part] for part in PARTS)
    assert inspect(*flags)["activation_bytes"] == 2 * bare["activation_bytes"]
    large = inspect(*flags, PENSTOCK_ACTIVATION_MULT="5", PENSTOCK_HEADROOM_FACTOR="3")
    assert large["total_bytes"] == 3 * (bare["total_bytes"] + 4 * bare["activation_bytes"])
    huge = inspect(*flags, PENSTOCK_ACTIVATION_MULT="1000000", PENSTOCK_HEADROOM_FACTOR="1000000")
    assert huge["total_bytes"] > 10**18 and not huge["fits"]


def test_the_largest_context_fits_and_a_page_more_does_not(tiny_model):
    flags = ["-m", tiny_model, "--parallel", 2]
    flags += ["--device-memory", inspect(*flags, "-c", 1000)["total_bytes"] + 100]
    assert inspect(*flags)["max_ctx_size"] == 1024
    assert inspect(*flags, "-c", 1024)["fits"] and not inspect(*flags, "-c", 1025)["fits"]


def test_a_server_with_its_default_slots_can_be_inspected(tiny_model):
    assert inspect("-m", tiny_model)["parallel"] == 1
    assert inspect("-m", tiny_model, "--parallel", 0)["parallel"] == 64


def test_a_context_beyond_the_model_is_estimated_with_a_notice():
    result = run("inspect", *LLAMA, "-c", 1 << 30)
    assert result.returncode == 0 and b"beyond the model's limit of 131072" in result.stderr
    assert b"KV cache" in result.stdout and b"It doesn't fit." in result.stdout


@pytest.mark.shows_effect("device-memory", "force")
def test_loading_follows_the_estimate(tiny_model):
    generate = ["generate", "-m", tiny_model, "-p", "hi", "-n", 4, "--seed", 1]
    estimate = inspect("-m", tiny_model, "-c", 8192)
    needed, total = sum(estimate[part] for part in PARTS), estimate["total_bytes"]
    expected = penstock(*generate).stdout

    def notices(*flags):
        result = penstock(*generate, *flags)
        assert result.returncode == 0 and result.stdout == expected
        return result.stderr.decode()

    assert "context: 8192 of the model's" in notices("--device-memory", total + 1)
    assert "warning" not in notices("--device-memory", total + 1)
    assert "warning" not in notices("-c", 8192, "--device-memory", total)
    for size in (total - 1, needed):
        assert "fits only without headroom" in notices("-c", 8192, "--device-memory", size)
    tight = ["-c", 8192, "--device-memory", needed - 1]
    assert_refused(penstock(*generate, *tight), "needed", "available", "at most 8160", "--force")
    assert "doesn't fit" in notices(*tight, "--force")


@pytest.mark.parametrize("command", ["run", "serve --port 0", "bench", "profile"])
def test_every_command_refuses_what_cannot_fit(command, tiny_model):
    result = penstock(*command.split(), "-m", tiny_model, "--device-memory", 1000)
    assert result.returncode == 1 and b"1.0 kB available" in result.stderr


def test_a_limit_on_the_address_space_counts():
    limit = 3 << 30
    assert limit / 2 < inspect(*LLAMA, limit=limit)["free_bytes"] < limit
    result = run("bench", *LLAMA, limit=limit)
    assert_refused(result, "not enough memory", "weights 4.5 GB")
    needed, available = re.search(rb"(\S+) GB needed.* (\S+) GB available", result.stderr).groups()
    assert float(available) < limit / 1e9 < 4.5 <= float(needed)


@pytest.mark.usefixtures("small_device")
def test_the_benchmark_reserves_what_inspect_says(tiny_model):
    [test] = penstock_json("bench", "-m", tiny_model, "-p", 511, "-n", 0, "--repeats", 1)
    estimate = inspect("-m", tiny_model, "-c", 512)
    assert math.isclose(test["estimate_bytes"], estimate["expected_peak_bytes"], rel_tol=0.001)
