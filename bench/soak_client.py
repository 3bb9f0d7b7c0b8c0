"""The soak's server process, and an HTTP client that can read slowly or leave at any point."""

import asyncio
import os
import re
import socket
import struct
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from common import is_healthy
from soak_requests import http

HANG_SECONDS = 600
LAST_CHUNK = b"\r\n0\r\n\r\n"


class Violation(Exception):
    """One after which the soak can't go on."""


@dataclass(frozen=True)
class Reply:
    status: int
    head: bytes
    body: bytes


class Connection:
    """Opens when it is first used, and again after it has been closed."""

    def __init__(self, port: int, is_slow: bool = False) -> None:
        self.port, self.is_slow = port, is_slow
        self.socket: socket.socket | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def open(self) -> socket.socket:
        if not self.socket:
            self.socket = socket.socket()
            self.socket.setblocking(False)
            if self.is_slow:  # or the system's buffers would take a whole reply off the server
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
            await asyncio.get_running_loop().sock_connect(self.socket, ("127.0.0.1", self.port))
        return self.socket

    def close(self, resets: bool = False) -> None:
        if self.socket:
            if resets:
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.socket.close()
        self.socket = None

    async def send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(await self.open(), data)

    async def receive(self) -> bytes:
        await asyncio.sleep(0.01 if self.is_slow else 0)
        data = await asyncio.get_running_loop().sock_recv(await self.open(), 1 << 16)
        if not data:
            raise Violation("the server closed a connection before its reply was whole")
        return data

    async def reply(self) -> Reply:
        async with asyncio.timeout(HANG_SECONDS):
            data = bytearray()
            while b"\r\n\r\n" not in data:
                data += await self.receive()
            head, _, body = data.partition(b"\r\n\r\n")
            length = re.search(rb"Content-Length: (\d+)", head)
            while len(body) < int(length[1]) if length else not body.endswith(LAST_CHUNK):
                body += await self.receive()
        if b"Connection: close" in head:
            self.close()
        # An event stream has no carriage return of its own.
        content = bytes(body) if length else b"".join(body.split(b"\r\n")[1::2])
        return Reply(int(head.split()[1]), bytes(head), content)

    async def ask(self, request: bytes) -> Reply:
        await self.send(request)
        return await self.reply()


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    log: Path
    port: int

    async def ask(self, request: bytes) -> Reply:
        with Connection(self.port) as connection:
            return await connection.ask(request)

    async def metrics(self) -> dict[str, float]:
        """By name, summed over the labels."""
        sums: dict[str, float] = {}
        text = (await self.ask(http("GET", "/metrics"))).body.decode()
        for name, value in re.findall(r"^([\w:]+).* (\S+)$", text, re.MULTILINE):
            sums[name] = sums.get(name, 0) + float(value)
        return sums

    def resident_mib(self) -> float:
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGESIZE") / 2**20

    def open_files(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def open_sockets(self) -> int:
        count = 0
        for file in os.scandir(f"/proc/{self.process.pid}/fd"):
            with suppress(FileNotFoundError):
                count += os.readlink(file).startswith("socket:")
        return count

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def started(command: Sequence[object]) -> Iterator[Server]:
    """A server that has loaded its model. An error in the block gets the end of its log."""
    words = [str(word) for word in [*command, "--host", "127.0.0.1", "--port", 0]]
    with (
        tempfile.NamedTemporaryFile() as file,
        subprocess.Popen(words, stdout=file, stderr=file) as process,
    ):
        log = Path(file.name)
        try:
            while not (
                (port := re.search(rb"listening on \S+:(\d+)\n", log.read_bytes()))
                and is_healthy(int(port[1]))
            ):
                if process.poll() is not None:
                    raise Violation("the server didn't start")
                time.sleep(0.02)
            yield Server(process, log, int(port[1]))
        except Exception as error:
            time.sleep(0.5)  # a server that dies closes its connections before it has a status
            ending = log.read_bytes()[-3000:].decode(errors="replace")
            raise Violation(f"{error!r}\nexit status: {process.poll()}\n{ending}") from error
        finally:
            process.kill()
