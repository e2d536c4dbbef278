"""A place for a real agent to run in, and a scripted model for it to talk to."""

import asyncio
import os
import re
import socket
import struct
import subprocess
import zlib
from contextlib import suppress

from baton_core.network import LOOPBACK
from tests.gateway.harness import ScriptedWorker, dsml
from tests.release.environments import run
from tests.support.hosts import Host

MODEL = "deepseek-ai/DeepSeek-V3.2"
CONTEXT = 163_840
PORT = 8000  # as in the manual
END = "<｜end▁of▁sentence｜>"
FILES = ["first.txt", "picture.png", "second.txt"]


class Reader(ScriptedWorker):
    """Plays a model that reads each of `files` in a turn of its own, then answers."""

    def __init__(self, tokenizer):
        super().__init__("decode-0", model=MODEL)
        self.status.context_length = CONTEXT
        self.script = self._reply
        self.files = FILES
        self.call_for = lambda path: dsml(path, name="read")
        self._tokenizer = tokenizer

    @property
    def prompts(self):
        return [self._tokenizer.decode(each.prompt, False) for each in self.requests]

    def _reply(self, request):
        prompt = self._tokenizer.decode(request.prompt, False)
        step = prompt.partition("</functions>")[2].count("<function_results>")
        if "Question two" in prompt:
            text = "Answer two."
        elif step < len(self.files):
            text = f"Step {step}.{self.call_for(self.files[step])}"
        else:
            text = "Answer one."
        thought = f"Thought {step}.</think>" if prompt.endswith("<think>") else ""
        return self._tokenizer.encode(thought + text + END, add_special_tokens=False).ids


class Sandbox:
    """Where an agent runs: its home, its folder and its network."""

    def __init__(self, folder, clients):
        self.host = Host("agent")
        self.home = folder / "home"
        self.work = folder / "work"
        self.home.mkdir()
        run("git", "init", "--quiet", self.work)
        (self.work / "first.txt").write_text("Größe 41\n")
        (self.work / "second.txt").write_text("Owl 42\n")
        (self.work / "picture.png").write_bytes(png())
        self._path = f"{clients / 'node' / 'bin'}:{os.defpath}"
        self.refusals = []  # the gateway's statuses

    async def run(self, *command, **variables):
        def run_inside():
            with self.host.entered():
                return subprocess.run(
                    command,
                    cwd=self.work,
                    env={"HOME": self.home, "PATH": self._path, **variables},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    text=True,
                    timeout=600,
                )

        result = await asyncio.to_thread(run_inside)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    async def forward(self, port):
        """A server in the namespace, whose connections go on to a port outside it."""

        async def copy(reader, writer):
            with suppress(ConnectionError):
                while data := await reader.read(1 << 16):
                    self.refusals += re.findall(rb"^HTTP/1.1 ([45]\d\d)", data)
                    writer.write(data)
                    await writer.drain()
            writer.close()

        async def connect(inner_reader, inner_writer):
            outer_reader, outer_writer = await asyncio.open_connection(LOOPBACK, port)
            await asyncio.gather(copy(inner_reader, outer_writer), copy(outer_reader, inner_writer))

        with self.host.entered():
            listener = socket.create_server((LOOPBACK, PORT))
        return await asyncio.start_server(connect, sock=listener)


def png():
    """Eight by eight black pixels."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 8, 8, 8, 0, 0, 0, 0)
    chunks = [header, b"IDAT" + zlib.compress(bytes(8 * 9)), b"IEND"]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
