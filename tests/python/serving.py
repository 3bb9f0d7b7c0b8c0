"""Servers for tests: the real one, or one whose model says what the test tells it to.

    def test_reasoning(scripted):                       # fixtures are in conftest.py
        scripted.script("<think>hm</think>Hello")
        reply = scripted.post("/v1/chat/completions", {"messages": HELLO})
        assert reply.status == 200 and reply.json["choices"][0]["message"]["content"] == "Hello"

    def test_own_flags(tiny_model):
        with Server(tiny_model, "--parallel", 1, scripted=True) as server:
            server.script("la ", repeats=True, step_ms=5)
            with server.stream("/v1/completions", {"prompt": "x"}) as stream:
                first = next(stream)                    # leaving the block disconnects
            server.wait_for(lambda: server.metric("vllm:num_requests_running") == 0)

`server.openai()` is a client of that SDK; Anthropic's takes `server.url`. A scripted reply is drawn
by the real sampler, so limits, masks and biases apply. Where they forbid the script's token, the
model prefers to end, then to close a JSON value, and takes up the script again when it may.

The tiny model has a token for each byte and for each of MARKERS and PAIRS. So "abc" is three
tokens, and "😀" two. Its weights are random, for the real server.
"""

import http.client
import json
import os
import random
import re
import shutil
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from checkpoints import LLAMA, llama_tensors, write_model
from commands import ENVIRONMENT
from paths import DRIVERS, PENSTOCK, ROOT
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATES = ROOT / "tests" / "templates"
HELLO = [{"role": "user", "content": "Hello"}]
END = "<|im_end|>"
MARKERS = [END, "<|im_start|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
PAIRS = [b"\xf0\x9f", b"\x98\x80", b"\n\n"]
TIMEOUT = 120


def write_tiny_model(folder, template="chatml", markers=MARKERS, special=True, **config):
    """`template` is a name in tests/templates, a Path, or None. `markers` become tokens of their
    own, which are special unless `special` is false; the first ends a reply."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    letters = [chr(b if b in printable else 256 + others.index(b)) for b in range(256)]
    merges = [(letters[first], letters[second]) for first, second in PAIRS]
    vocabulary = {token: id for id, token in enumerate(letters + ["".join(m) for m in merges])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    tokenizer.add_special_tokens(markers[:1])
    (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(markers[1:])

    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": 16384}
    config = LLAMA | sizes | {"eos_token_id": tokenizer.token_to_id(markers[0])} | config
    write_model(folder, config, llama_tensors(config))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": markers[0]}))
    if template:
        source = template if isinstance(template, Path) else TEMPLATES / f"{template}.jinja"
        shutil.copyfile(source, folder / "chat_template.jinja")
    return folder


def noise(seed, size):
    """A text of that many of its tokens, which shares no page with another seed's."""
    return "".join(random.Random(seed).choices("abcdefgh ", k=size))


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    @property
    def json(self):
        return json.loads(self.text)


@dataclass
class Event:
    name: str | None  # of its "event:" line
    data: object  # parsed, or "[DONE]"; None for a comment


class Stream:
    """A reply that is read one event at a time. Closing it disconnects."""

    def __init__(self, connection):
        self.connection = connection
        self._response = None

    @property
    def response(self):
        """Waits for the status line and headers."""
        self._response = self._response or self.connection.getresponse()
        return self._response

    def __iter__(self):
        return self

    def __next__(self):
        assert self.response.status == 200, self.response.read()
        fields = {}
        while (line := self.response.readline().decode()) != "\n":
            if not line:
                assert not fields, f"the stream ends inside an event: {fields}"
                raise StopIteration
            name, _, value = line.removesuffix("\n").partition(":")
            fields[name] = value.removeprefix(" ")
        data = fields.get("data")
        return Event(fields.get("event"), data if data in (None, "[DONE]") else json.loads(data))

    def close(self):
        if self._response:
            self._response.close()
        self.connection.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Server:
    """Runs from entering its block to leaving it. With `wait` false it may still be loading."""

    def __init__(
        self, model, *flags, scripted=False, environment=None, wait=True, start=(PENSTOCK,)
    ):
        self.start = start  # of the command
        self.model, self.flags, self.is_scripted = model, flags, scripted
        seed = {"PENSTOCK_SEED": "1"} if scripted else {}  # for where a mask forbids the script
        self.environment, self.waits = ENVIRONMENT | seed | (environment or {}), wait

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="penstock-server-"))
        command = [*self.start, "serve"]
        if self.is_scripted:
            self.tokenizer = Tokenizer.from_file(str(self.model / "tokenizer.json"))
            self.script("Hello")
            command = [DRIVERS / "scripted_server", self.folder / "script.json"]
        command += [*(["-m", self.model] if self.model else []), "--port", 0, *self.flags]
        with open(self.folder / "log", "wb") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=self.environment
            )
        try:
            found = self.wait_for(lambda: re.search(r"listening on (\w+://(\S+):(\d+))", self.log))
            self.url, self.host, self.port = found[1], found[2].strip("[]"), int(found[3])
            if self.waits:
                self.wait_for(lambda: self.get("/health").status == 200)
        except BaseException:
            self.process.kill()
            self.process.wait()
            shutil.rmtree(self.folder)
            raise
        return self

    def __exit__(self, failure, *_):
        """Unless the test has waited for the server's end itself, that must be a clean one."""
        was_awaited = self.process.returncode is not None
        if self.is_scripted:
            self.script("")
        self.process.send_signal(signal.SIGKILL if failure else signal.SIGTERM)
        try:
            self.process.wait(TIMEOUT)
        finally:
            self.process.kill()
            self._last_log = self.log
            shutil.rmtree(self.folder)
        if failure:
            print(self.log)
        assert failure or was_awaited or self.process.returncode == 0, self.log
        assert "Sanitizer" not in self.log, self.log

    @property
    def log(self):
        file = self.folder / "log"
        return file.read_text(errors="replace") if file.exists() else self._last_log

    def wait_for(self, condition):
        """The condition's first true value."""
        deadline = time.monotonic() + TIMEOUT
        while not (value := condition()):
            assert self.process.poll() is None or condition(), f"the server ended:\n{self.log}"
            assert time.monotonic() < deadline, f"the wait timed out:\n{self.log}"
            time.sleep(0.005)
        return value

    def openai(self):
        """A client of OpenAI's SDK."""
        import openai

        return openai.OpenAI(base_url=self.url + "/v1", api_key="none", max_retries=0)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def script(self, *replies, repeats=False, step_ms=0, fails=False, stalls=False, after=0):
        """What later requests say: a text or a list of ids, or one for each of `n` choices. The
        last four apply at once, also to running requests, until the next call. A stall begins
        `after` that many steps."""
        end = json.loads((self.model / "config.json").read_text())["eos_token_id"]
        script = {
            "replies": [self.encode(r) if isinstance(r, str) else r for r in replies or [""]],
            "fallbacks": [end, *(self.encode(text)[-1] for text in '"}]')],
            "markers": list(self.tokenizer.get_added_tokens_decoder()),
            "repeats": repeats,
            "step_ms": step_ms,
            "fails": fails,
            "stalls": stalls,
            "after": after,
        }
        draft = self.folder / "draft.json"
        draft.write_text(json.dumps(script))
        # The server goes by the file's time, which the kernel may advance only every few ms.
        os.utime(draft, ns=(time.time_ns(),) * 2)
        draft.replace(self.folder / "script.json")

    def send(self, method, path, body=None, headers=None):
        """A Stream, without waiting for any reply. A body that isn't bytes is sent as JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = http.client.HTTPConnection(self.host, self.port, timeout=TIMEOUT)
        content_type = {} if body is None else {"Content-Type": "application/json"}
        connection.request(method, path, body, content_type | (headers or {}))
        return Stream(connection)

    def request(self, method, path, body=None, headers=None):
        with self.send(method, path, body, headers) as sent:
            return Reply(sent.response.status, sent.response.headers, sent.response.read())

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)

    def stream(self, path, body, headers=None):
        return self.send("POST", path, body | {"stream": True}, headers)

    def events(self, path, body, headers=None):
        """A whole stream's events, without its comments."""
        with self.stream(path, body, headers) as stream:
            return [event for event in stream if event.data is not None]

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        from prometheus_client.parser import text_string_to_metric_families as parse

        lines = self.get("/metrics").text.splitlines()
        wanted = "".join(f"{line}\n" for line in lines if line.startswith(name))
        samples = [sample for family in parse(wanted) for sample in family.samples]
        values = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        assert values, f"no metric {name} with {labels}"
        return sum(values)
