"""/metrics, as Prometheus's own parser reads it."""

import math
import re

import pytest
from paths import ROOT
from prometheus_client.parser import text_string_to_metric_families
from serving import Server

COMPLETIONS = "/v1/completions"
NAME = 'a "tiny"\\model'
STEP_SECONDS = 0.012


@pytest.fixture(scope="module")
def server(tiny_model):
    """After replies of 4 tokens to a prompt of 70, of 3 to the same, and of 4 to one of 5."""
    flags = ["--alias", NAME, "--parallel", 1, "--cache-tokens", 320]
    with Server(tiny_model, *flags, scripted=True) as server:
        server.script("abc", step_ms=round(STEP_SECONDS * 1000))
        for prompt, limit in [("x" * 70, 9), ("x" * 70, 3), ("y" * 5, 9)]:
            assert server.post(COMPLETIONS, {"prompt": prompt, "max_tokens": limit}).status == 200
        server.families = list(text_string_to_metric_families(server.get("/metrics").text))
        yield server


def value(server, name, **labels):
    samples = [sample for family in server.families for sample in family.samples]
    (found,) = [s for s in samples if s.name == name and labels.items() <= s.labels.items()]
    return found.value


def test_counts(server):
    expected = {
        "vllm:prompt_tokens_total": 145,
        "vllm:prefix_cache_queries_total": 145,
        "vllm:prefix_cache_hits_total": 64,
        "vllm:generation_tokens_total": 11,
        "vllm:num_preemptions_total": 0,
        "vllm:num_requests_running": 0,
        "vllm:num_requests_waiting": 0,
        "vllm:kv_cache_usage_perc": 0,
        "vllm:request_prompt_tokens_sum": 145,
        "vllm:request_generation_tokens_sum": 11,
        "vllm:request_max_num_generation_tokens_sum": 11,
        "llamacpp:prompt_tokens_total": 81,
        "llamacpp:tokens_predicted_total": 11,
        "llamacpp:n_busy_slots_per_decode": 1,
    }
    assert {name: value(server, name) for name in expected} == expected
    assert value(server, "llamacpp:n_tokens_max_total") == 74  # the parser adds the suffix
    for reason, count in {"stop": 2, "length": 1, "abort": 0, "error": 0}.items():
        assert value(server, "vllm:request_success_total", finished_reason=reason) == count
    for bound, count in {"2.0": 0, "5.0": 1, "50.0": 1, "100.0": 3}.items():
        assert value(server, "vllm:request_prompt_tokens_bucket", le=bound) == count


def test_times_add_up(server):
    def seconds(name):
        return value(server, f"vllm:{name}_seconds_sum")

    queue, prefill, decode = (seconds(f"request_{n}_time") for n in ["queue", "prefill", "decode"])
    assert prefill >= 3 * STEP_SECONDS and decode >= 8 * STEP_SECONDS and queue > 0
    assert seconds("time_to_first_token") == pytest.approx(queue + prefill)
    assert seconds("inter_token_latency") == pytest.approx(decode)
    assert seconds("request_inference_time") == pytest.approx(prefill + decode)
    assert seconds("e2e_request_latency") == pytest.approx(queue + prefill + decode)
    assert value(server, "llamacpp:prompt_tokens_seconds") == pytest.approx(81 / prefill)
    assert value(server, "llamacpp:predicted_tokens_seconds") == pytest.approx(11 / decode)


def test_histograms_and_labels(server):
    histograms = [family for family in server.families if family.type == "histogram"]
    assert len(histograms) == 11
    for family in histograms:
        buckets = [(float(s.labels["le"]), s.value) for s in family.samples if "le" in s.labels]
        bounds, counts = map(list, zip(*buckets, strict=True))
        assert bounds == sorted(set(bounds)) and bounds[-1] == math.inf and counts == sorted(counts)
        count = 8 if "inter_token" in family.name else 3
        assert counts[-1] == value(server, f"{family.name}_count") == count
    for family in server.families:
        labels = {"model_name": NAME, "engine": "0"} if family.name.startswith("vllm:") else {}
        assert all(labels.items() <= sample.labels.items() for sample in family.samples)


def test_gauges_during_a_step_and_aborts(server):
    server.script("a", repeats=True, stalls=True)
    with server.send("POST", COMPLETIONS, {"prompt": "z" * 90, "n": 3}):
        server.wait_for(lambda: server.metric("vllm:num_requests_running") == 1)
        assert server.metric("llamacpp:requests_processing") == 1
        assert server.metric("vllm:num_requests_waiting") == 2
        assert server.metric("llamacpp:requests_deferred") == 2
        assert server.metric("vllm:kv_cache_usage_perc") == pytest.approx(3 / 10)
        server.script("a", repeats=True, step_ms=50)
    server.wait_for(lambda: server.metric("vllm:request_success_total", finished_reason="abort"))
    assert server.metric("vllm:request_success_total", finished_reason="abort") == 3
    assert server.metric("vllm:num_requests_waiting") == 0


def test_the_manual_lists_them_all(tiny_model):
    with Server(tiny_model, "--speculate", "lookup") as server:
        served = re.findall(r"^# TYPE (\S+)", server.get("/metrics").text, re.MULTILINE)
    listed = re.findall(r"`(\w+:\w+)`", (ROOT / "docs/metrics.md").read_text())
    assert set(listed) == set(served)
