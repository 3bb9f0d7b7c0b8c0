"""Stands in for `penstock serve` in the tests of bench/, with a model whose scores are known.

A token is a word. The model sees the last WINDOW of them. It gives a secret code that it sees,
answers the questions in QUESTIONS by their domain, and copies a text on request. Otherwise it
counts, which repeats nothing.

    --record FILE   appends each start's arguments and each chat request, as JSON lines
    --fault NAME    while speculating: "differs" changes the last token of the first reply but not
                    its text, "idle" drafts nothing, and "dies" ends the server at that reply
"""

import argparse
import csv
import json
import re
import shlex
import subprocess
import sys
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

from paths import ROOT

QUESTIONS = ROOT / "tests" / "clients" / "gpqa_made_up.csv"  # model-written
WINDOW = 250
DRAFTED, ACCEPTED = 5, 3  # in each reply
PLAIN_RATE, COPYING_RATE, OTHER_RATE = 100, 250, 90  # the last two while speculating


def run_bench(script, model, *flags, program, environment=None):
    """The finished script, with `rows`: its table as dictionaries."""
    command = [sys.executable, ROOT / "bench" / script, model, "--penstock", program, *flags]
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=environment, timeout=600
    )
    lines = [[c.strip() for c in line.split("|")[1:-1]] for line in result.stdout.splitlines()]
    result.rows = [dict(zip(lines[0], line, strict=True)) for line in lines[2:]]
    return result


def assert_failed(result, *words):
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    message = re.search(r"\b(needle|lookup|gpqa)\.py: .*", result.stderr, re.DOTALL)[0]
    assert all(word in message for word in words), result.stderr


class MockReader:
    def __init__(self, folder):
        self.program, self.record = folder / "penstock", folder / "record.jsonl"
        command = shlex.join([sys.executable, __file__, "--record", str(self.record)])
        self.program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        self.program.chmod(0o755)

    def run(self, script, *flags, environment=None):
        return run_bench(script, "model", *flags, program=self.program, environment=environment)

    def recorded(self, kind):
        entries = map(json.loads, self.record.read_text().splitlines())
        return [entry[kind] for entry in entries if kind in entry]


def encode(text):
    return [zlib.crc32(word.encode()) for word in text.split()]


def render(body):
    return f"<user> {body['messages'][0]['content']} <assistant>"


def choose(question, prompt):
    """Right in biology, right in physics but loosely worded, and wrong in chemistry."""
    domain = question["High-level domain"]
    choice = question["Incorrect Answer 1" if domain == "Chemistry" else "Correct Answer"]
    letter = re.search(rf"^(\([A-D]\)) {re.escape(choice)}$", prompt, re.MULTILINE)[1]
    return f"I pick {letter}." if domain == "Physics" else f"The answer is {letter}."


def answer(prompt):
    if "secret code" in prompt:
        codes = re.findall(r"\d+", " ".join(prompt.split()[-WINDOW:]))
        # A guess that only contains the code must not count.
        return f"It is {codes[0]}." if codes else f"It is 7{re.search(r'[0-9]+', prompt)[0]}."
    with QUESTIONS.open(newline="", encoding="utf-8") as lines:
        for question in csv.DictReader(lines):
            if question["Question"] in prompt:
                return choose(question, prompt)
    if prompt.startswith("Repeat"):
        return prompt.partition("\n\n")[2]
    return " ".join(map(str, range(40)))


class Handler(BaseHTTPRequestHandler):
    def send(self, body):
        data = json.dumps(body).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.send({"status": "ok"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/apply-template":
            self.send({"prompt": render(body)})
        elif self.path == "/tokenize":
            self.send({"tokens": encode(body["content"])})
        else:
            record(request=body, headers=dict(self.headers))
            self.send(self.chat(body))

    def chat(self, body):
        prompt = body["messages"][0]["content"]
        words = answer(prompt).split()
        text = " ".join(words[: body["max_tokens"]])
        ids, timings = encode(text), {"predicted_per_second": PLAIN_RATE}
        if options.speculate != "off":
            timings["predicted_per_second"] = COPYING_RATE if text in prompt else OTHER_RATE
            if options.fault == "dies":
                sys.exit("the mock's last words")
            if options.fault != "idle":
                timings |= {"draft_n": DRAFTED, "draft_n_accepted": ACCEPTED}
            if options.fault == "differs" and "rivers" not in prompt:  # the warm-up isn't compared
                ids[-1], options.fault = 0, None
        choice = {"index": 0, "message": {"content": text}, "token_ids": ids}
        choice["finish_reason"] = "length" if len(words) > len(ids) else "stop"
        return {"choices": [choice], "prompt_token_ids": encode(render(body)), "timings": timings}


def record(**entry):
    with open(options.record, "a") as file:
        print(json.dumps(entry), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in "--record", "--fault", "--speculate", "--port":
        parser.add_argument(flag)
    options, others = parser.parse_known_args()
    record(side=options.speculate, arguments=others)
    HTTPServer(("127.0.0.1", int(options.port)), Handler).serve_forever()
