"""Runs `penstock serve` as a child process."""

import collections
import contextlib
import json
import os
import re
import shutil
import subprocess
import threading
import time
import weakref
from collections.abc import Iterator, Mapping

import openai

from ._client import Client

Path = str | os.PathLike[str]
Flag = Path | float | bool | list[str] | None

LOG_LINES = 200
STOP_SECONDS = 10
POLL_SECONDS = 0.05
COMMA_LISTS = {"--allowed-origins", "--allowed-hosts", "--unfused"}  # repeated, the last wins


class StartError(RuntimeError):
    """The server didn't start. The message ends with what it logged."""


def find_binary(binary: Path | None) -> str:
    name = os.path.expanduser(binary or os.environ.get("PENSTOCK_BINARY") or "penstock")
    if found := shutil.which(name):
        return found
    raise StartError(f"can't run {name}: name the program with binary=, PENSTOCK_BINARY or PATH")


def arguments_of(flags: Mapping[str, Flag]) -> Iterator[str]:
    for name, values in flags.items():
        flag = "--" + name.replace("_", "-")
        if flag == "--api-key":
            raise TypeError("give the key as api_key=, which keeps it off the command line")
        if values and isinstance(values, list) and flag in COMMA_LISTS:
            values = ",".join(values)
        for value in values if isinstance(values, list) else [values]:
            if value is not None:
                yield flag if value is True else f"{flag}={'off' if value is False else value}"


def first_key(keys: str) -> str:
    """Of a list with commas, or in JSON."""
    with contextlib.suppress(ValueError):
        match json.loads(keys):
            case [str(first), *_]:
                return first.strip()
    return keys.split(",")[0].strip()


class Process:
    """The child, and the end of its log."""

    def __init__(self, command: list[str], environment: Mapping[str, str]) -> None:
        self.url: str | None = None
        self.lines: collections.deque[str] = collections.deque(maxlen=LOG_LINES)
        # In sessions of their own, so that Ctrl-C at Python's prompt leaves them running.
        self.child = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
        )
        # Its input ends when Python does, even by a signal or a crash.
        self.watchdog = subprocess.Popen(
            ["/bin/sh", "-c", f"read line; kill -KILL {self.child.pid}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.reader = threading.Thread(target=self.read_log, daemon=True)
        self.reader.start()

    def read_log(self) -> None:
        assert self.child.stdout
        with self.child.stdout as log:
            for line in log:
                self.lines.append(line)
                if not self.url and (found := re.search(r"listening on (https?://\S+)", line)):
                    self.url = found[1]

    def stop(self) -> None:
        self.child.terminate()
        try:
            self.child.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            pass
        finally:
            self.child.kill()
            with self.watchdog:
                self.watchdog.kill()
            self.child.wait()


class Server(Client):
    """Starts a server on a free port and waits until its model has loaded.

    Further keywords are flags of `penstock serve`: `ctx_size=4096` is `--ctx-size=4096`.
    """

    def __init__(
        self,
        model: Path,
        *,
        binary: Path | None = None,
        api_key: str | None = None,
        api_prefix: str = "",
        timeout: float | None = None,
        start_timeout: float | None = None,
        **flags: Flag,
    ) -> None:
        prefix = f"/{api_prefix.strip('/')}".rstrip("/")
        flags = {"model": model, "host": "127.0.0.1", "port": 0, "api_prefix": prefix, **flags}
        command = [find_binary(binary), "serve", *arguments_of(flags)]
        keys = api_key or os.getenv("PENSTOCK_API_KEY") or os.getenv("LLAMA_API_KEY") or ""
        self._process = Process(command, {**os.environ, "PENSTOCK_API_KEY": keys})
        self._stop = weakref.finalize(self, self._process.stop)
        self._deadline = None if start_timeout is None else time.monotonic() + start_timeout
        try:
            while not self._process.url:
                self._wait()
            url = self._process.url + prefix
            super().__init__(url, api_key=first_key(keys), timeout=timeout)
            while not self._is_healthy():
                self._wait()
        except BaseException:
            self._stop()
            raise

    @property
    def pid(self) -> int:
        return self._process.child.pid

    @property
    def log(self) -> str:
        """The last lines that the server wrote."""
        return "".join(self._process.lines.copy())

    def close(self) -> None:
        """Cancels this object's requests and stops the server."""
        super().close()
        self._stop()

    def _is_healthy(self) -> bool:
        try:
            self.openai.get(f"{self.url}/health", cast_to=object, options={"timeout": 5})
        except (openai.APIConnectionError, openai.InternalServerError):
            return False
        return True

    def _wait(self) -> None:
        self._process.reader.join(POLL_SECONDS)  # the log ends when the server does
        if not self._process.reader.is_alive():
            status = self._process.child.wait()
            raise StartError(f"the server exited with status {status}:\n{self.log}")
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise StartError(f"the server wasn't ready within start_timeout:\n{self.log}")
