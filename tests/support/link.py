"""A TCP relay on loopback that can be made to fail."""

import asyncio
import socket
from contextlib import contextmanager, suppress
from threading import Thread
from urllib.parse import urlsplit


class Link:
    """`state` is "up", "down", "stalled" (bytes arrive when it is up again) or "deaf" (answers are lost)."""

    def __init__(self, url=None):
        self.state, self.url, self.to, self.connections = "up", None, url, 0

    async def relay(self, reader, writer):
        self.connections += 1
        with suppress(OSError):
            if self.to and self.state != "down":
                far_reader, far_writer = await asyncio.open_connection("127.0.0.1", urlsplit(self.to).port)
                await asyncio.gather(
                    self._carry(reader, far_writer, ["down"]),
                    self._carry(far_reader, writer, ["down", "deaf"]),
                )
        writer.close()

    async def _carry(self, reader, writer, lost_while):
        with suppress(OSError):
            while (data := await reader.read(1 << 16)) and self.state not in lost_while:
                while self.state == "stalled":
                    await asyncio.sleep(0.02)
                writer.write(data)
                await writer.drain()
        writer.close()


@contextmanager
def link(url=None):
    made, loop, listener = Link(url), asyncio.new_event_loop(), socket.create_server(("127.0.0.1", 0))
    made.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    stop = asyncio.Event()

    def serve():
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            server = runner.run(asyncio.start_server(made.relay, sock=listener))
            runner.run(stop.wait())
            server.close()

    thread = Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield made
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
