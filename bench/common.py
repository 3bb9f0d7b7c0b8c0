"""What the benchmarks share."""

import http.client
import json
import shlex
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent

Row = dict[str, Any]


def run_text(command: Sequence[object]) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise ValueError(f"{shlex.join(words)} failed:\n{result.stderr.strip()}")
    return result.stdout


def run_json(command: Sequence[object]) -> list[Row]:
    rows: list[Row] = json.loads(run_text(command))
    return rows


def is_healthy(port: int) -> bool:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        with suppress(ConnectionError):
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    return False


@contextmanager
def running_server(command: list[object]) -> Iterator[int]:
    """Yields the port, on loopback, of a server that has loaded its model. If the server ends,
    the error has its log."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [str(word) for word in [*command, "--host", "127.0.0.1", "--port", port]]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(words, stdout=log, stderr=log) as server,
    ):
        try:
            while not is_healthy(port):
                if server.poll() is not None:
                    raise ConnectionError
                time.sleep(0.1)
            yield port
        except Exception as error:
            # A server that dies closes its connections a moment before it has a status.
            with suppress(subprocess.TimeoutExpired):
                ending = f"{shlex.join(words)} ended with status {server.wait(1)}"
                log.seek(0)
                raise ValueError(f"{ending}:\n{log.read()[-2000:].strip()}") from error
            raise
        finally:
            server.kill()


def summary(rates: list[float]) -> str:
    median = statistics.median(rates)
    return f"{median:,.1f} | {(max(rates) - min(rates)) / (median or 1):.0%}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def counts(text: str) -> list[int]:
    return [positive(word) for word in text.split(",")]
