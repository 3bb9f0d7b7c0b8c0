"""Schemas for test_schema.py: written by hand, written by pydantic, and drawn at random."""

import datetime
import enum
import ipaddress
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, HttpUrl

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER, STRING, BOOLEAN = {"type": "integer"}, {"type": "string"}, {"type": "boolean"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def formatted(name):
    return {"type": "string", "format": name}


# A schema, then valid values that its grammar must match.
WRITTEN = [
    (True, None, 1.5, 1e-07, 'a"\\\n\0😀', [[], {}], {"a": {"": [True]}}),
    ({"title": "x", "x-order": {"not": 1}, "default": None, "$comment": "y"}, "a", 0),
    ({"type": "object"}, {}, {"a": 1, "b": [None]}),
    ({"type": ["string", "null"], "minLength": 2, "maxLength": 3}, None, "😀😀", '\n"\0'),
    ({"minimum": 3, "maxLength": 1}, 3, 3.5, "a"),
    ({"enum": ["a", 1, 2.5, None, [1, {"b": '"\\\x01é'}], {}]}, "a", 2.5, [1, {"b": '"\\\x01é'}]),
    ({"enum": ["a", "bb", 1, 7, 1.5], "type": ["string", "integer"], "minLength": 2}, "bb", 7),
    ({"enum": [1, 2, True, [1], [0]], "allOf": [{"enum": [1.0, [1.0], [False]]}]}, 1, [1]),
    ({"enum": [{"a": 1}, {"a": "x"}, {}, {"a": 1, "b": 2}]} | record(a=INTEGER), {"a": 1}),
    ({"const": None}, None),
    (record(**{'a"b': INTEGER, "": STRING, "é\n": {}}), {'a"b': 1, "": "", "é\n": 0}),
    ({"properties": {"a": INTEGER, "b": False, "c": STRING}}, {}, {"c": ""}, {"a": 1, "c": ""}),
    ({"required": ["a", "a"], "additionalProperties": INTEGER}, {"a": 1}, {"a": 1, "ab": 2}),
    (
        {"properties": {"a": STRING, "ab": STRING, "\n": STRING}, "additionalProperties": INTEGER},
        {"a": "x", "abc": 1, "": 2, "\t": 3},
    ),
    ({"propertyNames": {"pattern": "^[ab]+$", "maxLength": 2}, "type": "object"}, {"ab": 1}),
    ({"propertyNames": {"enum": ["a", "b", 1]}, "minProperties": 2}, {"a": 1, "b": 2}),
    ({"type": "object", "minProperties": 1, "maxProperties": 2}, {"a": 1}, {"a": 1, "b": 2}),
    (
        {"properties": dict.fromkeys("abcd", BOOLEAN), "minProperties": 2, "maxProperties": 3},
        {"a": True, "d": True},
        {"b": True, "c": True, "d": True},
    ),
    ({"items": INTEGER, "minItems": 2, "maxItems": 3, "uniqueItems": False}, [1, 1], [1, 2, 3]),
    ({"prefixItems": [INTEGER, STRING], "items": BOOLEAN}, [], [1], [1, "", True, False]),
    ({"prefixItems": [INTEGER, STRING], "items": False, "minItems": 1}, [1], [1, ""]),
    ({"type": "array", "maxItems": 0}, []),
    (DRAFT_7 | {"items": [INTEGER], "additionalItems": STRING}, [1, "a"]),
    (DRAFT_7 | {"definitions": {"a": INTEGER}, "items": {"$ref": "#/definitions/a"}}, [1]),
    (DRAFT_4 | {"type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 3}, 2, 3),
    ({"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}, 2**53 - 1, -5),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1e308}, 0.001, 12345678.5, 10**18),
    ({"type": "number", "multipleOf": 1}, 4),
    ({"properties": {"next": {"$ref": "#"}}, "type": "object"}, {"next": {"next": {}}}),
    ({"$defs": {"a/b~ é": INTEGER}, "$ref": "#/$defs/a~1b~0%20%C3%A9", "minimum": 5}, 5),
    ({"prefixItems": [BOOLEAN], "items": {"$ref": "#/prefixItems/0"}}, [True, False]),
    (
        {"$defs": {"a": STRING}, "$id": "urn:outer"}
        | record(b={"$id": "urn:inner", "$defs": {"a": INTEGER}, "items": {"$ref": "#/$defs/a"}}),
        {"b": [1]},
    ),
    (
        {"properties": {"a": INTEGER, "b": STRING}}
        | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
        {"a": 1},
        {"b": ""},
    ),
    ({"anyOf": [{"not": {}}, STRING]}, "a"),
    ({"allOf": [record(a=INTEGER), record(a={"minimum": 0}, b=STRING)]}, {"a": 0, "b": ""}),
    (
        {"allOf": [record(a=INTEGER) | {"additionalProperties": False}, {"properties": {"b": {}}}]},
        {"a": 1},
    ),
    ({"allOf": [{"pattern": "a"}, {"pattern": "b"}], "maxLength": 3}, "ab", "bxa"),
    ({"oneOf": [INTEGER, STRING, {"const": None}, {"const": 1.5}]}, 1, "", None, 1.5),
    ({"oneOf": [{"const": "a", "title": "A"}, {"enum": ["b", "c"]}]}, "a", "c"),
    (
        {"oneOf": [record(**{name: INTEGER}) | {"additionalProperties": False} for name in "ab"]},
        {"b": 1},
    ),
    (formatted("date"), "2024-02-29", "2000-02-29", "1999-12-31"),
    (formatted("time"), "23:59:59Z", "00:00:00.123+05:30"),
    (formatted("date-time"), "2025-06-30T12:00:00Z", "2025-01-01T01:02:03.456789-08:00"),
    (formatted("duration"), "P1Y2M3DT4H5M6S", "PT30M", "P2W", "P3D"),
    (formatted("uuid"), "123e4567-e89b-12d3-a456-426614174000"),
    (formatted("email"), "first.last+tag@mail.my-example.org"),
    (formatted("uri"), "https://example.org:8080/a%20b?c=d#e", "urn:isbn:1", "file:///a"),
    (formatted("uri") | {"pattern": "^https:", "maxLength": 2083}, "https://a.org/" + "b" * 150),
    (formatted("hostname") | {"maxLength": 255}, "localhost", "my-host.example.org"),
    (formatted("ipv4"), "0.10.199.255"),
    (formatted("ipv6"), "::", "::1", "fe80::", "2001:db8::8a2e:370:7334", "1:2:3:4:5:6:7:8"),
    (formatted("password") | {"maxLength": 10**30}, "anything"),
    ({"type": "integer", "format": "unix-time"}, 1),
    ({"pattern": r"^\S+ [^\d\s]\W\D.$"}, "é! x-yé"),
    ({"pattern": r'^["\\\t\x01/]{2}\u00e9{$'}, '"\\é{', "\t\x01é{"),
    ({"pattern": r"(?P<area>\d{3})-(?:\d{2}|x)+?", "minLength": 7}, "tel 555-12x!"),
]


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["dog", "wolf"]
    weight: float = Field(gt=0, lt=99.5)


class Owner(BaseModel):
    name: str = Field(min_length=1, max_length=20, pattern=r"^[A-Z]\w*$", examples=["Ann"])
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=3)
    colour: Colour = Field(Colour.RED, description="A sibling of a $ref")
    place: tuple[float, str] | None = None
    counts: dict[Colour, int] = {}
    extra: dict[str, Any] = {}
    friend: "Owner | None" = None


class Event(BaseModel):
    id: uuid.UUID
    at: datetime.datetime
    day: datetime.date
    lasts: datetime.timedelta
    link: HttpUrl
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    data: bytes


MODELS = [
    Owner(
        name="Ann",
        pets=[Cat(kind="cat", lives=9), Dog(kind="wolf", weight=40.25)],
        place=(1.5, "é"),
        counts={Colour.BLUE: 2},
        extra={"a": [None]},
        friend=Owner(name="Bo", pets=[]),
    ),
    Event(
        id=uuid.UUID(int=12345),
        at=datetime.datetime(2024, 2, 29, 1, 2, 3, tzinfo=datetime.UTC),
        day=datetime.date(2025, 1, 31),
        lasts=datetime.timedelta(days=2, hours=3),
        link="https://example.org/a?b=c",
        address="::1",
        data=b"abc",
    ),
]
CASES = WRITTEN + [(model.model_json_schema(), model.model_dump(mode="json")) for model in MODELS]

NAMES = ["a", "b", "ab", "", '"', "é"]
VALUES = [None, True, False, 0, 1, 1.0, -2, 2.5, "", "a", "ab", "é\n", [], [1], ["a", 1], {}]
VALUES += [{"a": 1}, {"a": "a", "b": None}]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_pattern(rng, atoms, depth=2):
    def piece():
        if rng.random() < 0.15:
            return rng.choice("^$")
        is_group = depth and rng.random() < 0.25
        atom = f"({random_pattern(rng, atoms, depth - 1)})" if is_group else rng.choice(atoms)
        return atom + rng.choice(["", "", "", "?", "*", "+", "{2}", "{1,2}", "{2,}", "*?"])

    options = range(rng.choice([1, 1, 2]))
    return "|".join("".join(piece() for _ in range(rng.randint(0, 3))) for _ in options)


def random_schema(rng, depth=3, is_inside_value=False):
    """Few names and values, so that keywords often bear on each other."""
    if rng.random() < 0.08:
        return rng.random() < 0.7

    def inner():
        return random_schema(rng, depth - 1, True)

    def options():
        return [random_schema(rng, depth - 1, is_inside_value) for _ in range(rng.randint(1, 3))]

    def count():
        return rng.randint(0, 3)

    def bound():
        return rng.choice([-2, -0.5, 0, 0.1, 1, 2.5, 100])

    atoms = ["a", "b", ".", r"\d", r"\W", r"\S", r"[^\s]", r"[^a\w]", '"', r"\\"]
    general = {
        "type": lambda: rng.sample(TYPES, rng.randint(1, 4)),
        "enum": lambda: rng.sample(VALUES, rng.randint(1, 9)),
        "const": lambda: rng.choice(VALUES),
    }
    numbers = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound)
    strings = dict.fromkeys(["minLength", "maxLength"], count)
    strings["pattern"] = lambda: random_pattern(rng, atoms, 1)
    arrays = dict.fromkeys(["minItems", "maxItems"], count)
    objects = dict.fromkeys(["minProperties", "maxProperties"], count)
    objects["required"] = lambda: rng.sample(NAMES[:4], rng.randint(1, 2))
    if depth:
        general |= dict.fromkeys(["allOf", "anyOf", "oneOf"], options)
        arrays |= {"items": inner, "prefixItems": lambda: [inner() for _ in range(1 + count())]}
        objects |= {"additionalProperties": inner, "propertyNames": inner}
        objects["properties"] = lambda: {name: inner() for name in rng.sample(NAMES, count())}
    if is_inside_value:
        general["$ref"] = lambda: "#"
    special = rng.choice([{}, numbers, strings, arrays, objects, objects])
    keywords = [(key, make) for key, make in general.items() if rng.random() < 0.13]
    keywords += [(key, make) for key, make in special.items() if rng.random() < 0.45]
    return {key: make() for key, make in keywords}
