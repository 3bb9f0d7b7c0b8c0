"""JSON Schema to GBNF: what a grammar matches is valid under jsonschema, and usual values match."""

import datetime
import itertools
import json
import random
import re
import subprocess
from decimal import Decimal

import pytest
from paths import DRIVERS
from rendering import ARGUMENT
from schema_cases import (
    CASES,
    INTEGER,
    STRING,
    VALUES,
    formatted,
    random_pattern,
    random_schema,
    record,
)
from schemas import Grammar, grammar_of, translate_all, translate_lines, validator_of

UNSATISFIABLE = "no value that can be generated satisfies it"


def assert_sound(schema, grammar, rng, count):
    validator = validator_of(schema)
    for text in grammar.sentences(rng, count):
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False).encode()  # fails on a lone surrogate
        assert text == text.strip() and validator.is_valid(value), (json.dumps(schema), text)


def translated(schemas):
    """Each schema with its grammar, or None if it was refused as unsatisfiable."""
    for schema, reply in zip(schemas, translate_all(schemas), strict=True):
        assert "gbnf" in reply or UNSATISFIABLE in reply["error"], (schema, reply)
        yield schema, Grammar(reply["gbnf"]) if "gbnf" in reply else None


@pytest.mark.parametrize("case", CASES, ids=lambda case: json.dumps(case[0])[:70])
def test_sentences_are_valid_and_valid_values_match_in_every_layout(case):
    schema, *values = case
    grammar = grammar_of(schema)
    assert_sound(schema, grammar, random.Random(0), 60)
    for value in values:
        validator_of(schema).validate(value)
        for layout in [{}, {"separators": ",:"}, {"indent": 4}, {"indent": "\t"}]:
            assert grammar.matches(json.dumps(value, ensure_ascii=False, **layout)), (value, layout)


def test_jsonschema_checks_the_formats():
    names = "date time date-time duration uuid email uri hostname ipv4 ipv6".split()
    assert not any(validator_of(formatted(name)).is_valid("? ?") for name in names)


@pytest.mark.parametrize("seed", range(3))
def test_random_schemas(seed):
    rng = random.Random(seed)
    schemas = [random_schema(rng) for _ in range(300)]
    n_translated = 0
    for schema, reply in zip(schemas, translate_all(schemas), strict=True):
        if "error" in reply:
            assert re.search(f'{UNSATISFIABLE}|"oneOf"|"minProperties"', reply["error"]), schema
            continue
        n_translated += 1
        grammar, validator = Grammar(reply["gbnf"]), validator_of(schema)
        assert_sound(schema, grammar, rng, 8)
        for value in VALUES:
            assert not grammar.accepts(value) or validator.is_valid(value), (schema, value)
    assert n_translated > 150


def test_the_matcher_takes_the_grammars_and_their_sentences(tiny_model):
    rng = random.Random(0)
    schemas = [case[0] for case in CASES] + [random_schema(rng) for _ in range(200)]
    config = json.loads((tiny_model / "config.json").read_text())
    end = [config["eos_token_id"]]
    requests = [{"load": str(tiny_model), "vocab_size": config["vocab_size"], "ends": end}]
    for gbnf in [reply["gbnf"] for reply in translate_all(schemas) if "gbnf" in reply]:
        (text,) = Grammar(gbnf).sentences(rng, 1)
        requests.append({"matcher": 0, "gbnf": gbnf.encode().hex(), "start": "root"})
        requests.append({"matcher": 0, "follow": [*text.encode(), *end]})  # an id for each byte
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    output = subprocess.check_output([DRIVERS / "masks"], input=lines, text=True).splitlines()
    assert len(output) == len(requests) > 300
    assert [line for line in output if "error" in line] == []


def random_bounds(rng, draw):
    low, high = sorted([draw(), draw()])
    ends = {
        rng.choice(["minimum", "exclusiveMinimum"]): low,
        rng.choice(["maximum", "exclusiveMaximum"]): high,
    }
    return {key: value for key, value in ends.items() if rng.random() < 0.85}


def test_integers_match_exactly_when_in_range():
    rng = random.Random(0)

    def draw():
        scale = 10 ** rng.choice([1, 2, 2, 3, 5, 12, 18])
        whole = rng.choice([rng.randint(-scale, scale), scale, scale - 1, -scale, 0])
        return rng.choice([whole, whole, whole + 0.5])

    schemas = [INTEGER | random_bounds(rng, draw) for _ in range(100)]
    for schema, grammar in translated(schemas):
        ends = [int(end) for key, end in schema.items() if key != "type"]
        values = {end + step for end in [0, *ends] for step in range(-21, 22)}
        values |= {sign * 10**n - step for n in range(19) for sign in (1, -1) for step in (0, 1)}
        is_valid = validator_of(schema).is_valid
        for value in values:
            assert bool(grammar and grammar.accepts(value)) == is_valid(value), (schema, value)
        if grammar:
            assert_sound(schema, grammar, rng, 10)


def test_decimals_match_exactly_when_in_range():
    rng = random.Random(0)

    def draw():
        usual = round(rng.uniform(-20, 120), rng.randint(0, 4))
        return rng.choice([usual, usual, rng.uniform(-1, 1), 0, 0.1, 0.1 + 0.2, 1e-20, -1e-7])

    schemas = [{"type": "number"} | random_bounds(rng, draw) for _ in range(100)]
    for schema, grammar in translated(schemas):
        ends = [Decimal(str(end)) for key, end in schema.items() if key != "type"]
        is_valid = validator_of(schema).is_valid
        for end, n, step in itertools.product(ends, [0, 1, 2, 4, 12], [-1, 0, 1]):
            text = f"{round(end, n) + Decimal(step).scaleb(-n):zf}"
            assert bool(grammar and grammar.matches(text)) == is_valid(float(text)), (schema, text)
        if grammar:
            assert_sound(schema, grammar, rng, 20)


def test_patterns_with_lengths_match_exactly_as_re_searches():
    rng = random.Random(0)
    atoms = ["a", "b", '"', ".", "[ab]", "[^a]", r"\w", r"\W"]
    texts = ["".join(text) for n in range(5) for text in itertools.product('ab"', repeat=n)]
    schemas = [
        STRING
        | {"pattern": rng.choice(["%s", "^(%s)$"]) % random_pattern(rng, atoms)}
        | {key: rng.randint(1, 4) for key in ["minLength", "maxLength"] if rng.random() < 0.3}
        for _ in range(100)
    ]
    for schema, grammar in translated(schemas):
        is_valid = validator_of(schema).is_valid
        for text in texts:
            assert bool(grammar and grammar.accepts(text)) == is_valid(text), (schema, text)


def test_members_match_exactly_when_their_number_is_right():
    rng = random.Random(0)
    schemas = [
        {"properties": dict.fromkeys("abcd", {}), "additionalProperties": rng.random() < 0.5}
        | {"required": rng.sample("abcd", rng.randint(0, 2))}
        | {
            key: rng.randint(0, 5)
            for key in ["minProperties", "maxProperties"][rng.randint(0, 2) :]
        }
        for _ in range(60)
    ]
    values = [
        dict.fromkeys(keys, 0) for n in range(6) for keys in itertools.combinations("abcdx", n)
    ]
    for schema, grammar in translated(schemas):
        is_valid = validator_of(schema).is_valid
        for value in values:
            assert bool(grammar and grammar.accepts(value)) == is_valid(value), (schema, value)


def test_dates_are_those_of_the_calendar():
    grammar = grammar_of(formatted("date"))
    days = [(year, 2, 29) for year in range(1890, 2410)]
    for year, month, day in days + list(itertools.product([2023], range(14), range(33))):
        try:
            exists = bool(datetime.date(year, month, day))
        except ValueError:
            exists = False
        assert grammar.accepts(f"{year}-{month:02}-{day:02}") == exists, (year, month, day)


OPEN = {"properties": {"a": STRING, "/": STRING, "😀": STRING}, "additionalProperties": INTEGER}


@pytest.mark.parametrize(
    "schema, matched, unmatched",
    [
        (
            OPEN,
            [r'{"b\u0061":1}'],
            ['{"a":1}', r'{"\u0061":1}', r'{"\/":1}', r'{"\ud83d\ude00":1}'],
        ),
        (OPEN, ['{"a":"","b":1}'], ['{"a":"","a":""}', '{"b":1,"a":1}']),
        (STRING, [r'"\ud83d\ude00\uD7FF\/"'], [r'"\ud83d"', r'"\ude00"', '"\n"', r'"\x"', ' ""']),
        ({"maxLength": 1}, [r'"\ud83d\ude00"', r'"\u0061"', r'"\n"'], ['"ab"', r'"\n\n"']),
        ({"minLength": 2}, [r'"\n\n"'], [r'"\ud83d\ude00"', r'"\n"', '"é"']),
        ({"type": "array"}, ["[ ]", "[\n" + " " * 40 + "]"], ["[\n" + " " * 41 + "]", "[\n\n]"]),
        ({"type": "number"}, ["-0.5E+10"], ["1" * 20, "0." + "1" * 21, "1e999", "01", "1."]),
        ({"exclusiveMaximum": 0.1}, ["0.099999999999999"], ["0.09999999999999999999", "0.10"]),
        (INTEGER | {"format": "int32"}, ["2147483647", "-2147483648"], ["2147483648"]),
        (INTEGER | {"format": "uint8"}, ["0", "255"], ["-1", "256"]),
        (STRING | {"nullable": True}, ["null", '""'], ["1"]),
        (STRING | {"nullable": False, "enum": None}, ['""'], ["null"]),
        (formatted("byte"), ['"YQ=="', '"YWJj"'], ['"YQ="', '"Y"']),
    ],
)
def test_spellings(schema, matched, unmatched):
    grammar = grammar_of(schema)
    assert [text for text in matched + unmatched if grammar.matches(text)] == matched


def test_references_point_into_the_document():
    request = {"schema": {"items": {"$ref": "#/$defs/a"}}, "document": {"$defs": {"a": INTEGER}}}
    grammar = Grammar(translate_lines([json.dumps(request).encode()])[0]["gbnf"])
    assert grammar.accepts([1]) and not grammar.accepts(["a"])
    assert all(re.fullmatch(r"root(-\d+)?", name) for name in grammar.bodies)


def refusal(schema):
    (reply,) = translate_all([schema])
    assert reply.get("code") == ARGUMENT, reply
    return reply["error"]


REFUSED_PATTERNS = ["(?=a)", "(?<!a)b", r"(a)\1", r"\bx", r"\p{L}", "(?i)a", "[[:alpha:]]", "a{,2}"]
REFUSED_PATTERNS += [
    "(a",
    "a)",
    "[a",
    "[]a]",
    "[b-a]",
    "*",
    "a++",
    "a{2,1}",
    "\\",
    r"\ud83d",
    r"\xg",
]
REFUSED = [
    *[{"pattern": pattern} for pattern in [*REFUSED_PATTERNS, "(" * 999, "a{9999999999}", 5]],
    *[{key: STRING} for key in ["not", "if", "contains", "unevaluatedItems"]],
    *[{key: {"a": ["b"]}} for key in ["dependencies", "dependentRequired"]],
    *[{key: {"a": STRING}} for key in ["patternProperties", "dependentSchemas"]],
    *[{key: "#"} for key in ["$dynamicRef", "$recursiveRef"]],
    *[
        {"$ref": target}
        for target in ["other.json", "#anchor", "#/$defs/absent", "#/required/9", 1]
    ],
    *[{"type": name} for name in ["text", [], [1], {}]],
    *[{"minLength": count} for count in [-1, 1.5, "1", 10**7]],
    *[{"required": names} for names in [True, [1], ["a\0b"]]],
    *[{"const": number} for number in [10**30, -(10**30), float("nan"), [float("inf")]]],
    {"unevaluatedProperties": False},
    {"uniqueItems": True},
    {"multipleOf": 5},
    {"format": "regex"},
    {"minProperties": 2},
    {"minimum": "1"},
    {"maximum": float("nan")},
    {"properties": []},
    {"anyOf": []},
    {"enum": "a"},
    {"items": [], "prefixItems": []},
    {"oneOf": [INTEGER, {"type": "number"}]},
    {"oneOf": [STRING, {"const": "a"}]},
    {"oneOf": [{"const": 1}, {"enum": [1.0, 2]}]},
    {"oneOf": [record(a=INTEGER), record(b=INTEGER)]},
    {"oneOf": [{"type": "object", "properties": {"kind": {"const": kind}}} for kind in "ab"]},
]


@pytest.mark.parametrize("schema", REFUSED, ids=lambda schema: json.dumps(schema)[:60])
def test_a_refusal_names_the_keyword_and_its_place(schema):
    message = refusal({"properties": {"a/b": {"items": schema}}})
    assert message.startswith("schema at #/properties/a~1b/items")
    assert f'"{next(iter(schema))}"' in message


@pytest.mark.parametrize(
    "text",
    [b'{"const":"\xff"}', b'{"properties":{"\xc3":{}}}', b'{"pattern":"\xf0"}', b'{"const":1.}'],
)
def test_text_that_only_a_lenient_parser_reads_is_refused(text):
    assert "error" in translate_lines([b'{"schema":%s}' % text])[0]


@pytest.mark.parametrize(
    "schema",
    [
        False,
        {"enum": []},
        {"type": "string", "const": 1},
        {"allOf": [STRING, INTEGER]},
        INTEGER | {"exclusiveMinimum": 1, "exclusiveMaximum": 2},
        INTEGER | {"maximum": -(10**30)},
        INTEGER | {"minimum": 10**30},
        STRING | {"pattern": "^a{3}$", "maxLength": 2},
        {"type": "array", "items": False, "minItems": 1},
        {"type": "object", "required": ["b"], "additionalProperties": False},
        {"type": "object", "required": ["b"], "propertyNames": {"const": "a"}},
        record(again={"$ref": "#/properties/a"}),
    ],
)
def test_a_schema_that_nothing_satisfies_is_refused(schema):
    message = refusal(record(fine=STRING, a=schema))
    assert message.startswith("schema at #/properties/a") and message.endswith(UNSATISFIABLE)


def chain(length, link):
    """Definitions that each refer to the next."""
    links = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$defs": links | {str(length): INTEGER}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    "make, words",
    [
        (lambda: None, "must be an object"),
        (lambda: {"properties": {"a": None}}, "#/properties/a: a schema must be"),
        (lambda: {"$ref": "#"}, '"$ref" leads back'),
        (lambda: {"anyOf": [STRING, {"allOf": [{"$ref": "#"}]}]}, '"$ref" leads back'),
        (lambda: chain(200, lambda to: to), "more than 128 deep"),
        (lambda: chain(40, lambda to: {"anyOf": [to, to]}), "too complex"),
        (lambda: {"allOf": [{"anyOf": [{"minimum": 1}, {"maximum": 2}]}] * 40}, "too complex"),
        (lambda: {"oneOf": [{"const": i} for i in range(5000)]}, "too complex"),
        (lambda: {"pattern": "(" * 129 + ")" * 129}, "groups nested more than 128 deep"),
        (lambda: {"pattern": "a{1000001}"}, "a count above 1000000"),
        (lambda: {"minItems": 10**6 + 1}, '"minItems" is above the limit of 1000000'),
        (lambda: {"pattern": "a.{40}b"}, "too complex"),
        (lambda: {"pattern": "((){99999}){99999}"}, "too complex"),
        (lambda: {"pattern": "^a*$", "minLength": 10**6}, "too complex"),
        (lambda: {"const": "a" * (4 << 20)}, "3 MiB of grammar"),
        (lambda: {"properties": {"k" * 999: {"not": STRING}}}, '"not" is not supported'),
    ],
)
def test_cycles_and_limits(make, words):
    assert words in refusal(make())


def test_large_schemas_of_ordinary_kinds_fit():
    schemas = [
        chain(2000, lambda to: {"items": to}),
        {"enum": [f"value {i}" for i in range(20000)]},
        {"properties": {f"name {i}": STRING for i in range(2000)}, "additionalProperties": True},
        {"oneOf": [{"const": i} for i in range(500)]},
        {"oneOf": [record(kind={"const": i}, value=STRING) for i in range(100)]},
        {"pattern": "^[a-z ]{1,5000}$"},
    ]
    assert [reply.get("error") for reply in translate_all(schemas)] == [None] * len(schemas)


def test_a_patterned_string_is_held_to_the_length_that_its_rules_can_count():
    gbnf = translate_all([{"pattern": "^[ab]*$", "maxLength": 10**6}])[0]["gbnf"]
    assert 8192 <= len(gbnf.splitlines()) < 8300
