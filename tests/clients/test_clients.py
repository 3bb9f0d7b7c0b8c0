"""lm-eval and guidellm against a real server. `make test-clients` installs and runs them."""

import json
import os
import subprocess
import sys

import pytest
from commands import CHAT_MODEL, trained
from serving import Server

# The clients read local files and talk to the test's server alone.
OFFLINE = ["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"]

FACTS = [
    {"question": "The capital of France is", "choices": ["Paris", "a small fish"], "answer": 0},
    {"question": "One, two, three, four,", "choices": ["nine", "five"], "answer": 1},
    {"question": "A café sells", "choices": ["crème brûlée 😀", "coffee"], "answer": 1},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{' ' + choices[answer]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def server():
    with Server(trained(CHAT_MODEL), "--parallel", 4, "--ctx-size", 2048) as server:
        yield server


def run(folder, *arguments):
    environment = os.environ | dict.fromkeys(OFFLINE, "1")
    environment |= {"HF_DATASETS_CACHE": str(folder / "datasets")}
    command = [sys.executable, "-m", *map(str, arguments)]
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr


def evaluate(folder, backend, arguments):
    """For each task, what the model gave for each fact."""
    flags = ["--model", backend, "--model_args", arguments, "--device", "cpu", "--batch_size", 2]
    flags += ["--tasks", ",".join(TASKS), "--include_path", folder]
    run(folder, "lm_eval", "run", *flags, "--log_samples", "--output_path", folder / backend)
    results = {}
    for task in TASKS:
        [file] = (folder / backend).rglob(f"samples_{task}_*.jsonl")
        samples = sorted(map(json.loads, file.read_text().splitlines()), key=lambda s: s["doc_id"])
        results[task] = [reply for sample in samples for reply in sample["filtered_resps"]]
    return results


def test_lm_eval_scores_as_with_transformers(tmp_path):
    """In float32 throughout, so that a log-probability from a wrong place would show."""
    data = tmp_path / "facts.jsonl"
    data.write_text("".join(json.dumps(fact) + "\n" for fact in FACTS))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    common |= {"test_split": "test", "doc_to_text": "question"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))

    with Server(trained(CHAT_MODEL), "--device", "ref", "--ctx-size", 512) as server:
        arguments = f"model={server.model},base_url={server.url}/v1/completions"
        served = evaluate(tmp_path, "local-completions", arguments)
    expected = evaluate(tmp_path, "hf", f"pretrained={server.model},dtype=float32")
    assert served["write"] == expected["write"] and len(expected["write"]) == len(FACTS)
    scores, greedy = zip(*served["choose"], strict=True)
    expected_scores, expected_greedy = zip(*expected["choose"], strict=True)
    assert [*map(float, scores)] == pytest.approx([*map(float, expected_scores)], abs=1e-3)
    assert greedy == expected_greedy and len(set(greedy)) == 2


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_completes_a_run(server, tmp_path, route):
    options = {
        "--backend": f"kind=openai_http,target={server.url},request_format={route}",
        "--tokenizer": f"kind=huggingface_auto,model={server.model}",
        "--data": "kind=synthetic_text,prompt_tokens=16,output_tokens=8",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=4",
        "--output": f"kind=json,path={tmp_path / 'report.json'}",
    }
    run(tmp_path, "guidellm", "run", *[word for option in options.items() for word in option])
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert not requests["errored"] and not requests["incomplete"]
    assert [request["output_tokens"] for request in requests["successful"]] == [8] * 4
    assert all(request["time_to_first_token_ms"] > 0 for request in requests["successful"])
