"""Times token masks: CPU microseconds for each token of a reply, the first time and later."""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from common import BUILD, run_script
from random_tokenizer import random_vocabulary, write_tokenizer

DRIVERS = BUILD / "tests"
END = "<|im_end|>"
MARKER = "<|im_start|>"  # stands for the token that ends reasoning


def ask(driver: Path, requests: list[dict[str, Any]]) -> list[Any]:
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    result = subprocess.run(driver, input=lines, capture_output=True, text=True, check=True)
    replies = [json.loads(line) for line in result.stdout.splitlines()]
    for reply in replies:
        if isinstance(reply, dict) and "error" in reply:
            raise ValueError(f"{driver.name}: {reply['error']}")
    return replies


def record(**properties: object) -> dict[str, object]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def until(marker: str) -> str:
    """The rule `until-0`: any text through a marker whose first character comes only once."""
    rules = [f"until-{len(marker)} ::="]
    for index, character in enumerate(marker):
        moves = f'"{character}" until-{index + 1} | "{marker[0]}" until-1'
        rules.append(f"until-{index} ::= {moves} | [^{character}{marker[0]}] until-0")
    return "\n".join(rules)


def cases(words: list[str], drivers: Path) -> dict[str, tuple[str, str]]:
    """Each is a grammar, which starts at the rule `reply`, and a text that it matches."""
    generator = random.Random(0)

    def prose(n_words: int) -> str:
        return "".join(generator.choices(words, k=n_words)).strip()

    def case(schema: object, value: object, rule: str = "", before: str = "") -> tuple[str, str]:
        gbnf = ask(drivers / "schema_gbnf", [{"schema": schema}])[0]["gbnf"]
        return f"{gbnf}\nreply ::= {rule or 'root'}", before + json.dumps(value)

    text, number = {"type": "string"}, {"type": "integer"}
    person = record(name=text, age=number, role={"enum": ["admin", "guest"]}, about=text)
    people = {"type": "array", "items": person}
    some = [
        {"name": prose(2), "age": 20 + i, "role": "guest", "about": prose(25)} for i in range(6)
    ]
    short = record(**{key: text | {"maxLength": 150} for key in ["title", "summary", "note"]})
    formats = record(when=text | {"format": "date-time"}, slug=text | {"pattern": "^[a-z-]{1,40}$"})
    return {
        "records": case(people, some),
        "any object": case({"type": "object"}, {"a": {"b": [some[:3]]}, "c": some[3:]}),
        "maxLength 150": case(
            short, {key: prose(40)[:150] for key in ["title", "summary", "note"]}
        ),
        "maxLength 10,000": case(text | {"maxLength": 10_000}, prose(500)),
        "format and pattern": case(
            formats, {"when": "2024-05-06T07:08:09Z", "slug": "the-one-hat"}
        ),
        "reasoning to a token": case(
            person, some[0], f"!{MARKER}* {MARKER} root", prose(300) + MARKER
        ),
        "reasoning to a text": case(
            person, some[0], f"until-0 root\n{until('</think>')}", prose(300) + "</think>"
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabulary", type=int, default=150_000, help="its number of tokens")
    parser.add_argument("--drivers", type=Path, default=DRIVERS, help="the build's tests folder")
    options = parser.parse_args()
    vocabulary = random_vocabulary(options.vocabulary)
    timed = cases(vocabulary.words, options.drivers)
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(vocabulary, Path(folder))
        load = {"load": folder, "vocab_size": options.vocabulary, "ends": [options.vocabulary - 1]}
        texts = [{"encode": (text + END).encode().hex()} for _, text in timed.values()]
        replies = ask(options.drivers / "tokenize", [load, *texts])[1:]
        requests = [load]
        for (gbnf, _), ids in zip(timed.values(), replies, strict=True):
            requests += [{"gbnf": gbnf.encode().hex(), "start": "reply"}, {"follow": ids}] * 2
        load_time, *times = ask(options.drivers / "masks", requests)

    print(f"Arranging {options.vocabulary:,} tokens takes {load_time / 1000:.0f} ms. In µs:\n")
    print("| Grammar | Tokens | Compile | Cold mean | Cold worst | Warm mean |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for index, name in enumerate(timed):
        compile_time, cold, _, warm = times[4 * index : 4 * index + 4]
        figures = f"{compile_time:.0f} | {statistics.mean(cold):.0f} | {max(cold):.0f}"
        print(f"| {name} | {len(cold)} | {figures} | {statistics.mean(warm):.1f} |")


if __name__ == "__main__":
    run_script(main)
