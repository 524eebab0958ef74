"""A TCP relay on loopback that stands in for a long network path."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress


async def _relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float) -> None:
    queue: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def read() -> None:
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                queue.put_nowait((time.monotonic() + delay, data))
        queue.put_nowait((0, b""))

    async def write() -> None:
        while (item := await queue.get())[1]:
            await asyncio.sleep(item[0] - time.monotonic())
            writer.write(item[1])
        writer.close()

    await asyncio.gather(read(), write())


@contextmanager
def delayed(address: str, seconds: float) -> Iterator[str]:
    """Yields an address from which bytes reach `address` after `seconds`, and return at once."""
    host, port = address.rsplit(":", 1)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(host, int(port))
        await asyncio.gather(_relay(reader, far_writer, seconds), _relay(far_reader, writer, 0))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(server.close)
