# An asyncio server answers a client, and a subprocess is awaited.
python3 - <<'PYTHON'
import asyncio


async def shout(reader, writer):
    writer.write((await reader.readline()).upper())
    writer.close()


async def main():
    server = await asyncio.start_server(shout, "127.0.0.1", 0)
    reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
    writer.write(b"hello\n")
    child = await asyncio.create_subprocess_shell("exit 3")
    print(await reader.read(), await child.wait())


asyncio.run(main())
PYTHON
