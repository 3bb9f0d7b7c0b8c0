"""What the soak's clients ask for, and which parts of a reply must never vary."""

import functools
import json
import random
import re
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

CONTEXT = 2048  # tokens; a case fits even with a token for each byte
CHAT, COMPLETIONS, LLAMA = "/v1/chat/completions", "/v1/completions", "/completion"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
EVERYWHERE = ["sampled", "greedy", "penalties"]
CONTINUING = [*EVERYWHERE, "stop", "logprobs", "choices", "schema", "grammar"]
FEATURES = {
    CHAT: [*CONTINUING, "tools"],
    COMPLETIONS: [*CONTINUING, "echo"],
    LLAMA: CONTINUING,
    MESSAGES: [*EVERYWHERE, "tools"],
    RESPONSES: [*EVERYWHERE, "tools"],
}
WORDS = "the a river mill gate water runs turns falls over under slow old wheel stone é 水".split()


def http(method: str, path: str, body: bytes = b"") -> bytes:
    head = f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def post(path: str, body: Json) -> bytes:
    return http("POST", path, json.dumps(body).encode())


# ---- Good requests ----


@dataclass(frozen=True)
class Case:
    """A seeded request. Its number and the soak's seed decide all of it."""

    number: int
    route: str
    feature: str
    body: Json

    @functools.cached_property
    def request(self) -> bytes:
        return post(self.route, self.body)


def text(generator: random.Random, most_words: int) -> str:
    return " ".join(generator.choices(WORDS, k=generator.randint(1, most_words)))


def prompt_fields(route: str, system: str, question: str) -> Json:
    user = {"role": "user", "content": question}
    if route == CHAT:
        messages = [{"role": "system", "content": system}, user]
        return {"messages": messages, "stream_options": {"include_usage": True}}
    if route == MESSAGES:
        return {"system": system, "messages": [user]}
    if route == RESPONSES:
        return {"instructions": system, "input": question}
    return {"prompt": f"{system}\n{question}"}


def tool_fields(route: str, schema: Json) -> Json:
    if route == MESSAGES:
        return {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}}
    function = {"name": "f", "parameters": schema}
    tool = {"type": "function"} | ({"function": function} if route == CHAT else function)
    return {"tools": [tool], "tool_choice": "required"}


def feature_fields(route: str, feature: str, number: int) -> Json:
    """No two cases have one grammar, so that whatever keeps grammars has to let them go."""
    members = {f"n{number}": {"type": "integer"}, "s": {"type": "string", "maxLength": 12}}
    schema = {"type": "object", "properties": members, "required": list(members)}
    fields: dict[str, Json] = {
        "sampled": {"temperature": 1, "top_k": 0, "top_p": 0.95},
        "greedy": {"temperature": 0},
        "penalties": {"repeat_penalty": 1.3, "dry_multiplier": 0.8, "min_tokens": 4},
        "stop": {"stop": ["e ", "the end"]},
        "logprobs": {"n_probs": 20},
        "echo": {"echo": True, "logprobs": 2},
        "choices": {"n": 3},
        "schema": {"json_schema": schema},
        "grammar": {"grammar": f'root ::= [a-z ]{{20,60}} "{number}"'},
        "tools": tool_fields(route, schema) | {"thinking_budget_tokens": 4},
        "wide": {"n": 16, "max_tokens": CONTEXT // 12, "ignore_eos": True},
        "long": {"ignore_eos": True, "stream": True},
    }
    return fields[feature]


@functools.lru_cache(maxsize=1024)
def make_case(seed: int, number: int) -> Case:
    """Neighbours share their system prompts. One case in 256 outgrows the cache by itself, and
    those below 0 are long streams."""
    generator = random.Random(f"{seed} {number}")
    route = generator.choice(list(FEATURES))
    feature, limit = generator.choice(FEATURES[route]), generator.randint(4, 96)
    if number < 0:
        feature, limit = "long", 128
    elif number % 256 == 0:
        route, feature = COMPLETIONS, "wide"
    system = text(random.Random(f"{seed} system {number // 8}"), 40)
    body = prompt_fields(route, system, f"{number} {text(generator, 40)}")
    body["max_output_tokens" if route == RESPONSES else "max_tokens"] = limit
    body |= {"seed": generator.getrandbits(32), "stream": generator.random() < 0.6}
    return Case(number, route, feature, body | feature_fields(route, feature, number))


PROBES = [http("GET", path) for path in "/health / /metrics /props /slots /v1/models".split()]
PROBES.append(post("/tokenize", {"content": " ".join(WORDS)}))


# ---- Bad requests ----


def bad_requests() -> list[tuple[str, bytes, int]]:
    """Each one's route, its bytes and the status that it must get."""
    bad = [
        ("other", b"nonsense\r\n\r\n", 400),
        ("other", b"POST /completion HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n", 413),
        ("other", post("/v1/nothing", {}), 404),
        ("other", post("/v1/embeddings", {"input": "a"}), 400),
        (LLAMA, post(LLAMA, {"prompt": "a", "grammar": "root ::= missing"}), 400),
        (LLAMA, post(LLAMA, {"prompt": "a", "json_schema": {"$ref": "#/missing"}}), 400),
        (LLAMA, post(LLAMA, {"padding": "x" * 1_200_000}), 400),
    ]
    for route in FEATURES:
        good = prompt_fields(route, "a", "b") | {"max_tokens": 4}
        bodies = [b"", b'{"messages": [', b'{"a": "\xff"}', b'{"a": ' + b"[" * 500]
        bad += [(route, http("POST", route, body), 400) for body in bodies]
        bad += [
            (route, http("GET", route), 405),
            (route, post(route, good | {"top_p": "high"}), 400),
            (route, post(route, good | prompt_fields(route, "a", "1 " * CONTEXT)), 400),
        ]
    return bad


BAD = bad_requests()


# ---- Replies ----

# A quote inside a JSON string has a backslash before it, so these match only real members.
VARYING = re.compile(
    rb'"(?:(?:id|item_id|call_id)":"[^"]*"|timings":\{[^}]*\}'
    rb"|(?:created|created_at|sequence_number|id_slot|tokens_cached|cached_tokens|input_tokens"
    rb'|cache_read_input_tokens)":\d+)'
)
# Keep-alive events, and the one event whose counts depend on whether one came first.
FILLER = re.compile(
    rb":$|event: (?:ping|message_start|response\.in_progress)\n"
    rb'|event: content_block_delta\n[^{]*\{[^{]*\{"type":"\w+","\w+":""\}\}$'
)
CHOICE = re.compile(rb'"index":(\d+)')
CACHED = re.compile(rb'"(?:cache_n|cached_tokens|cache_read_input_tokens)":(\d+)')
ENDINGS = {
    CHAT: rb"data: \[DONE\]",
    COMPLETIONS: rb"data: \[DONE\]",
    LLAMA: rb'data: \{.*"stop":true.*',
    MESSAGES: rb"event: message_stop\n.*",
    RESPONSES: rb"event: response\.(completed|incomplete)\n.*",
}


def choice_of(frame: bytes) -> int:
    found = CHOICE.search(frame)
    return int(found[1]) if found else -1


def lasting_part(case: Case, reply: bytes) -> bytes:
    """All of a reply but its ids, times, cache counts, fillers and the choices' interleaving."""
    if not case.body["stream"]:
        return VARYING.sub(b"", reply)
    frames = [frame for frame in VARYING.sub(b"", reply).split(b"\n\n") if not FILLER.match(frame)]
    return b"\n\n".join(sorted(frames, key=choice_of) if "n" in case.body else frames)


def cached_tokens(reply: bytes) -> int:
    return max(map(int, CACHED.findall(reply)), default=0)


def is_whole(case: Case, reply: bytes) -> bool:
    """Whether it ends as a success does in its protocol."""
    if not case.body["stream"]:
        return reply.rstrip()[-1:] in (b"}", b"]")
    last = reply.removesuffix(b"\n\n").rpartition(b"\n\n")[2]
    return re.fullmatch(ENDINGS[case.route], last) is not None
