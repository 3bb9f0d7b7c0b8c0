"""What the benchmarks share."""

import http.client
import json
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

HERE = Path(__file__).resolve().parent
BUILD = HERE.parent / "build"
PENSTOCK = BUILD / "penstock"

Row = dict[str, Any]
Side = TypeVar("Side")


def read_json(path: Path) -> Row:
    """The file's object, in any of the encodings that editors save it in."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} is not a JSON object")
    return value


def run_text(command: Sequence[object]) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise ValueError(f"{shlex.join(words)} failed:\n{result.stderr.strip()}")
    return result.stdout


def run_json(command: Sequence[object]) -> list[Row]:
    rows: list[Row] = json.loads(run_text(command))
    return rows


def post(port: int, route: str, body: Row) -> Row:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer: Row = json.loads(response.read())
    if response.status != 200:
        raise ValueError(f"{route} answered {response.status}: {answer['error']['message']}")
    return answer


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


def take_turns(name: str, sides: Sequence[Side], n_rounds: int) -> Iterator[Side]:
    """Every other round is in reverse, so that a drift in the machine's speed favours no side."""
    for index in range(n_rounds):
        print(f"{name}: round {index + 1} of {n_rounds}", file=sys.stderr)
        yield from reversed(sides) if index % 2 else sides


def print_table(headings: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    for row in chain([headings, ["---"] * len(headings)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def summary(rates: list[float]) -> str:
    """Two cells of a table: the median and the spread."""
    median = statistics.median(rates)
    return f"{median:,.1f} | {(max(rates) - min(rates)) / (median or 1):.0%}"


def program(text: str) -> Path:
    """A file, or else a name on the PATH. A plain Path would drop the "./" that tells which."""
    return Path(text).absolute() if Path(text).is_file() else Path(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def counts(text: str) -> list[int]:
    return [positive(word) for word in text.split(",")]


def run_script(main: Callable[[], None]) -> None:
    name = Path(sys.argv[0]).name
    try:
        main()
    except KeyError as key:
        sys.exit(f"{name}: a file or a reply has no {key}")
    except (OSError, ValueError, ImportError, http.client.HTTPException) as error:
        sys.exit(f"{name}: {error}")
