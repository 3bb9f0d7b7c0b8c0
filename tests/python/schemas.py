"""Runs the schema_gbnf driver, reads the GBNF that it writes, and judges values with jsonschema."""

import functools
import json
import math
import re
import subprocess

import jsonschema
from paths import DRIVERS

WORD = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{\d+,\d*\}|[\w-]+|\S')
CHARACTER = re.compile(r"\\x..|\\u....|\\U.{8}|\\.|.", re.DOTALL)
REPEATS = {"?": (0, 1), "*": (0, math.inf), "+": (1, math.inf)}
# Where regular expressions' dialects, or counts of bytes and of characters, part ways.
AWKWARD = [*map(ord, "abcxyzAZ019 _-./\x7f\x85\xa0é٣\u2028\u3000\ufeff😀")]


def translate_lines(lines):
    result = subprocess.run(
        [DRIVERS / "schema_gbnf"], input=b"\n".join(lines) + b"\n", stdout=subprocess.PIPE
    )
    replies = [json.loads(line) for line in result.stdout.split(b"\n")[:-1]]
    assert result.returncode == 0 and len(replies) == len(lines), lines[len(replies) :][:1]
    return replies


def translate_all(schemas):
    return translate_lines([json.dumps({"schema": schema}).encode() for schema in schemas])


def grammar_of(schema):
    (reply,) = translate_all([schema])
    assert "gbnf" in reply, reply
    return Grammar(reply["gbnf"])


def validator_of(schema):
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)


def unescape(character):
    if len(character) > 2:
        return chr(int(character[2:], 16))
    return {"\\n": "\n", "\\t": "\t"}.get(character, character[-1])


def read_class(body):
    parts, ranges = CHARACTER.findall(body.removeprefix("^")), []
    while parts:
        size = 3 if parts[1:2] == ["-"] else 1
        ranges.append((ord(unescape(parts[0])), ord(unescape(parts[size - 1]))))
        del parts[:size]
    if not body.startswith("^"):
        return ranges
    ends = [(-1, -1), *sorted([*ranges, (0xD800, 0xDFFF)]), (0x110000, 0)]
    return [(a + 1, b - 1) for (_, a), (b, _) in zip(ends, ends[1:], strict=False) if a + 1 < b]


def read_either(words):
    """Takes words from the end of the list, up to a closing parenthesis."""
    options = [[]]
    while words and (word := words.pop()) != ")":
        if word == "|":
            options.append([])
        elif word == "(":
            options[-1].append(read_either(words))
        elif word[0] == '"':
            options[-1].append(("text", "".join(map(unescape, CHARACTER.findall(word[1:-1])))))
        elif word[0] == "[":
            options[-1].append(("class", read_class(word[1:-1])))
        elif word[0] == "{":
            least, most = word[1:-1].split(",")
            options[-1][-1] = ("repeat", (options[-1][-1], int(least), float(most or "inf")))
        elif word in REPEATS:
            options[-1][-1] = ("repeat", (options[-1][-1], *REPEATS[word]))
        else:
            options[-1].append(("rule", word))
    return "either", options


class TooLong(Exception):
    pass


class Grammar:
    def __init__(self, gbnf):
        self.gbnf = gbnf
        self.bodies = dict(line.split(" ::= ", 1) for line in gbnf.split("\n")[:-1])
        self.rule = functools.cache(lambda name: read_either(WORD.findall(self.bodies[name])[::-1]))

    def sentences(self, rng, count):
        """Random texts that the grammar matches. Those that grow too long are drawn again."""
        found = []
        while len(found) < count:
            try:
                found.append(self._draw(rng))
            except TooLong:
                pass
        return found

    def _draw(self, rng):
        text, stack = [], [("rule", "root")]
        while stack:
            kind, body = stack.pop()
            if len(text) > 2000:
                raise TooLong
            if kind == "text":
                text.append(body)
            elif kind == "class":
                first, last = rng.choice(body)
                awkward = [code for code in AWKWARD if first <= code <= last]
                codes = [first, last, rng.randint(first, last), rng.choice(awkward or [first])]
                text.append(chr(rng.choice(codes)))
            elif kind == "rule":
                stack.append(self.rule(body))
            elif kind == "either":
                stack += reversed(rng.choice(body))
            else:
                part, least, most = body
                counts = [least, least, least + 1, least + 2, most if most <= 20 else least]
                stack += [part] * int(min(rng.choice(counts), most))
        return "".join(text)

    def matches(self, text):
        @functools.cache
        def rule_ends(name, start):
            return ends(self.rule(name), {start})

        def ends(node, starts):
            kind, body = node
            if kind == "text":
                return {at + len(body) for at in starts if text.startswith(body, at)}
            if kind == "class":
                inside = [at for at in starts if at < len(text)]
                return {at + 1 for at in inside for a, b in body if a <= ord(text[at]) <= b}
            found = set()
            if kind == "rule":
                for at in starts:
                    found |= rule_ends(body, at)
            elif kind == "either":
                for option in body:
                    reached = starts
                    for part in option:
                        reached = reached and ends(part, reached)
                    found |= reached
            else:
                (part, least, most), count = body, 0
                while starts and count <= most:
                    found |= starts if count >= least else set()
                    starts, count = ends(part, starts), count + 1
            return found

        return len(text) in rule_ends("root", 0)

    def accepts(self, value):
        return self.matches(json.dumps(value, ensure_ascii=False))
