"""A TCP relay that can forget its connections as a NAT does: `python relay.py HOST PORT TO_PORT`.

After SIGUSR1 those that are open stay open, and carry nothing ever again. New ones work.
"""

import asyncio
import signal
import sys
from contextlib import suppress


async def relay(host: str, port: int, to_port: int) -> None:
    era = 0

    def forget() -> None:
        nonlocal era
        era += 1

    async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, born: int) -> None:
        with suppress(OSError):
            while data := await source.read(65536):
                if born == era:
                    sink.write(data)
                    await sink.drain()
        if born == era:
            sink.close()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(host, to_port)
            await asyncio.gather(carry(reader, far_writer, era), carry(far_reader, writer, era))
        writer.close()

    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, forget)
    await (await asyncio.start_server(connect, host, port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(relay(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
