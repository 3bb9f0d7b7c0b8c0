"""penstock run, through a pipe and through a terminal."""

import fcntl
import os
import pty
import re
import select
import subprocess
import termios

import pytest
from commands import CHAT_MODEL, ENVIRONMENT, penstock, reference_choices, trained
from paths import PENSTOCK
from ranks import needs_open_mpi
from serving import write_tiny_model

SUMMARY = r"\[prompt: (\d+) tokens, (\d+) cached, .*?; reply: (\d+) tokens(.*?)\]"
UP, BACKSPACE, CTRL_C, CTRL_D = "\x1b[A", "\x7f", "\x03", "\x04"


class Terminal:
    """The program with a terminal of its own, so that Ctrl-C is a real signal."""

    def __init__(self, *arguments):
        self.file, device = pty.openpty()
        self.process = subprocess.Popen(
            [PENSTOCK, "run", *map(str, arguments)],
            stdin=device,
            stdout=device,
            stderr=device,
            env=ENVIRONMENT | {"TERM": "xterm", "LC_ALL": "C"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(device)
        self.unread = b""

    def expect(self, pattern):
        while not (found := re.search(pattern.encode(), self.unread)):
            assert select.select([self.file], [], [], 60)[0], self.unread
            self.unread += os.read(self.file, 4096)
        self.unread = self.unread[found.end() :]
        return [group.decode() for group in found.groups()]

    def wait_until_asleep(self):
        """A key is then read by the line editor, and a signal interrupts that read."""
        with open(f"/proc/{self.process.pid}/stat") as stat:
            while stat.read().rpartition(")")[2].split()[0] != "S":
                assert self.process.poll() is None
                select.select([], [], [], 0.005)
                stat.seek(0)

    def type(self, keys):
        os.write(self.file, keys.encode())

    def at_prompt(self, keys):
        self.expect("> ")
        self.wait_until_asleep()
        self.type(keys)


@pytest.fixture(params=[1, pytest.param(2, marks=needs_open_mpi)], ids="tp{}".format)
def terminal(tmp_path, request):
    model = write_tiny_model(tmp_path, template=None)
    session = Terminal(model, "--seed", 1, "--ignore-eos", "--tp", request.param)
    yield session
    session.process.kill()
    session.process.wait()
    os.close(session.file)


def test_a_terminal_has_editing_history_and_interruption(terminal):
    def interrupt_the_reply_to(keys):
        terminal.at_prompt(keys + "\n")
        terminal.expect(r"\n[\s\S]{8}")
        terminal.type(CTRL_C)
        n_prompt, _, _, ending = terminal.expect(SUMMARY)
        assert "interrupted" in ending
        return int(n_prompt)

    n_tokens = len("naïve 日本".encode())
    assert interrupt_the_reply_to("naïve 日本語" + BACKSPACE) == n_tokens
    terminal.at_prompt("abandoned")
    terminal.expect("abandoned")
    terminal.wait_until_asleep()
    terminal.type(CTRL_C)
    assert interrupt_the_reply_to(UP) == n_tokens
    terminal.at_prompt(CTRL_D)
    assert terminal.process.wait(60) == 0


def test_a_piped_conversation_remembers_refuses_and_clears():
    from transformers import AutoTokenizer

    system = "You are a helpful assistant, and you answer every question in one short sentence."
    first, second = "What is the capital of France?", "And of Italy?"
    lines = [first, " a" * 300, "", second, "/clear", first, "/exit", "never read"]
    stdin = b"\xef\xbb\xbf" + "\r\n".join(lines).encode()
    flags = ["--system", system, "--temperature", 0, "-c", 256, "-n", 20]
    result = penstock("run", trained(CHAT_MODEL), *flags, stdin=stdin)

    replies = result.stdout.decode().splitlines()
    assert "Paris" in replies[0] and replies[2:] == replies[:1]
    assert result.returncode == 1 and b"the context holds only 256" in result.stderr

    tokenizer = AutoTokenizer.from_pretrained(trained(CHAT_MODEL))
    turns = [("system", system), ("user", first), ("assistant", replies[0]), ("user", second)]
    messages = [{"role": role, "content": content} for role, content in turns]
    prompts = [
        tokenizer.apply_chat_template(part, add_generation_prompt=True)["input_ids"]
        for part in (messages[:2], messages)
    ]
    ids = tokenizer.encode(replies[1])
    assert reference_choices(CHAT_MODEL, prompts[1], ids)[0] == ids

    short, long = map(len, prompts)
    counts = [tuple(map(int, found[:3])) for found in re.findall(SUMMARY, result.stderr.decode())]
    computed = short + counts[0][2] - 1
    assert short > 32
    assert [count[:2] for count in counts] == [
        (short, 0),
        (long, computed // 32 * 32),
        (short, (short - 1) // 32 * 32),
    ]
