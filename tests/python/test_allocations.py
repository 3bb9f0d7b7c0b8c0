"""Fails allocations in turn, while models load and during requests (docs/faults.md)."""

import json
import os
import re
import subprocess

from allocation_scenarios import write_scenarios
from commands import ENVIRONMENT
from paths import DRIVERS

PROGRAM = DRIVERS / "allocations" / "fail_allocations"
# What differs between any two replies to one request: ids and times.
ACCIDENTS = r'Date: .*|Content-Length: \d+|"(\w*id|signature)":"[^"]*"'
ACCIDENTS += r'|"(created\w*|completed_at|\w+_ms|\w+_per_second)":[^,}]+'
# What depends on how far an earlier request came.
CACHED = r'"(\w*cache\w*|input_tokens|prompt_n|id_slot)":\d+'


def read_reply(text):
    """The text with its chunks joined, and whether it came to its end."""
    head, _, body = text.partition("\r\n\r\n")
    if "Transfer-Encoding: chunked" not in head:
        return text, bool(text)
    return head + "".join(body.split("\r\n")[1::2]), body.endswith("0\r\n\r\n")


def essence(text, accidents=ACCIDENTS):
    reply, is_whole = read_reply(text)
    return re.sub(accidents, "", reply), is_whole


def tells_of_memory(text, expected):
    """Without memory for a message, a server may only give its status or hang up. What a stream
    said before it failed must be right."""
    if not expected.startswith("HTTP/") or " error: " in text[:20]:
        return text.startswith("memory error: ")
    reply, is_whole = essence(text)
    if reply.startswith("HTTP/1.1 5"):
        return "memory" in reply or reply.endswith("\r\n\r\n") or "<HTML>" in reply
    said, _, last = reply.removesuffix("data: [DONE]\n\n").removesuffix("\n\n").rpartition("\n\n")
    if not is_whole:
        return essence(expected)[0].startswith(reply)
    return "out of memory" in last and essence(expected)[0].startswith(said)


def find_fault(run, untouched):
    if not run["has_ended"]:
        return f"the process ended, by signal {run['signal']}"
    if run["n_leaked"]:
        return f"{run['n_leaked']} blocks, mappings, threads or descriptors leaked"
    first, expected = run["first"], untouched["first"]
    if essence(first) != essence(expected) and not tells_of_memory(first, expected):
        return f"the answer is wrong: {first}"
    second, expected = (essence(r["second"], f"{ACCIDENTS}|{CACHED}") for r in (run, untouched))
    return second != expected and f"the answer afterwards is wrong: {run['second']}"


def describe(run, fault):
    command = ["addr2line", "--functions", "--exe", PROGRAM]
    offsets = "".join(f"{offset - 1:x}\n" for offset in run["stack"])
    names = subprocess.run(command, input=offsets, capture_output=True, text=True).stdout
    how = "and all after it" if run["is_lasting"] else "alone"
    place = " < ".join(names.splitlines()[::2])
    return f"{run['name']}, allocation {run['number']} {how}, in {place}: {fault[:2000]}"


def sweep(scenarios, file, *options):
    file.write_text(json.dumps({"scenarios": scenarios}))
    command = [PROGRAM, file, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) as process:
        yield from map(json.loads, process.stdout)
    assert process.returncode == 0


def test_a_failed_allocation_gives_an_error_or_the_same_answer(tmp_path):
    scenarios = write_scenarios(tmp_path)
    options = ["all"] * (os.environ.get("ALLOCATIONS") == "all")
    untouched, faults, n_refused = {}, [], 0
    for run in sweep(scenarios, tmp_path / "scenarios.json", *options):
        if run["number"] == 0:
            assert run["first"].startswith(("context ", "stored ", "HTTP/1.1 200 ")), run
            untouched[run["name"]] = run
        if fault := find_fault(run, untouched[run["name"]]):
            faults.append((run, fault))
        n_refused += "out of memory" in run["first"]
    assert len(untouched) == len(scenarios) and n_refused > 500
    assert not faults, "\n".join(describe(*fault) for fault in faults[:10])
