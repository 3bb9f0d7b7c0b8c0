"""What the tests of /v1/messages and /v1/responses share."""

import json

PAGE_TOKENS = 32
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
OMITTED = "[{} omitted: this model reads only text]".format
# Long enough to push all that comes before it into whole pages of the cache.
LAST_WORDS = {"role": "user", "content": "Go on. " * 6}


def call(name, **arguments):
    """As the tiny model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def chat_tool(name, **members):
    return {"type": "function", "function": {"name": name, **members}}


def chat_call(id, name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": id, "type": "function", "function": function}


def cache_chat(server, messages, **fields):
    """Leaves a chat completion's prompt in the cache, and gives its length."""
    reply = server.post("/v1/chat/completions", {"messages": messages, **fields})
    assert reply.status == 200, reply.text
    return reply.json["usage"]["prompt_tokens"]


def whole_pages(n_prompt):
    """The most that can come from the cache, since a prompt's last token is always computed."""
    return (n_prompt - 1) // PAGE_TOKENS * PAGE_TOKENS


def checked_events(server, path, body, adapter, watch=None):
    """A stream's events, after checking each one strictly against the SDK's types. `watch` gets
    each as it arrives."""
    events = []
    with server.stream(path, body) as stream:
        for event in (event for event in stream if event.data is not None):
            assert event.name == event.data["type"]
            if event.name != "ping":
                adapter.validate_json(json.dumps(event.data), strict=True)
            if watch:
                watch(event.data)
            events.append(event.data)
    return events
