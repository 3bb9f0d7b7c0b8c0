"""Constrained replies from a trained model, through the openai SDK."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from pydantic import BaseModel, Field
from schema_cases import BOOLEAN, formatted, record
from schemas import validator_of

WORD = {"type": "string", "minLength": 1, "maxLength": 8}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name=WORD),
    record(age={"type": "integer", "minimum": 18, "exclusiveMaximum": 120}),
    record(ok=BOOLEAN) | {"additionalProperties": False},
    {"properties": {"a": DIGIT, "b": BOOLEAN, "c": {"type": "null"}}, "maxProperties": 1},
    {"enum": ["red", "vert é", 'a "b"', 7, None, [True]]},
    {"type": "number", "exclusiveMinimum": -0.5, "maximum": 0.25},
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [BOOLEAN, WORD], "items": False, "minItems": 2},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{2}$"},
    {"type": "string", "pattern": "cat", "maxLength": 6},
    formatted("date"),
    formatted("ipv4"),
    {"oneOf": [record(kind={"const": "a"}), record(kind={"const": "b"}, n=DIGIT)]},
    {"$defs": {"n": {"anyOf": [DIGIT, {"type": "null"}]}}} | record(n={"$ref": "#/$defs/n"}),
    {"propertyNames": WORD, "additionalProperties": BOOLEAN, "maxProperties": 1},
    {"allOf": [{"type": ["integer", "string"], "maxLength": 2}, {"minimum": 5, "maximum": 50}]},
]


@pytest.fixture
def client(smollm):
    with smollm.openai() as client:
        yield client


def ask(client, prompt="Reply in JSON.", **options):
    messages = [{"role": "user", "content": prompt}]
    reply = client.chat.completions.create(
        model="smollm", messages=messages, max_tokens=200, **options
    )
    assert reply.choices[0].finish_reason == "stop", reply
    return reply.choices[0].message.content


def format_of(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


@pytest.mark.slow
def test_200_sampled_replies_are_all_valid(client):
    def sample(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        text = ask(client, response_format=format_of(schema), seed=seed, temperature=1.0)
        validator_of(schema).validate(json.loads(text))
        return text

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(sample, range(200)))
    assert len(set(texts)) > 80


def test_the_sdk_parses_a_pydantic_model(client):
    class City(BaseModel):
        name: str = Field(max_length=12)
        is_capital: bool

    messages = [{"role": "user", "content": "Describe Paris in JSON."}]
    reply = client.chat.completions.parse(
        model="smollm", messages=messages, response_format=City, temperature=0
    )
    assert isinstance(reply.choices[0].message.parsed, City)


def test_json_object(client):
    prompt = 'Repeat this JSON: {"a": 1}'
    text = ask(client, prompt, response_format={"type": "json_object"}, temperature=0)
    assert isinstance(json.loads(text), dict)


def test_a_grammar(client):
    grammar = 'root ::= ("yes" | "no") ", " [0-9]{2} "é"'
    assert re.fullmatch(r"(yes|no), \d\dé", ask(client, extra_body={"grammar": grammar}, seed=1))


def test_a_refused_keyword_is_a_400_and_the_next_request_succeeds(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, response_format=format_of(record(tags={"uniqueItems": True})))
    assert '#/properties/tags: "uniqueItems" is not supported' in refusal.value.body["message"]
    assert refusal.value.body["param"].startswith("response_format")
    assert ask(client, response_format=format_of({"const": 42})) == "42"
