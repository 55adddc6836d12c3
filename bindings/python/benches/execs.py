"""Python's side of the comparison of execs: `execs.py IMAGE COUNT`.

For each line of stdin, `blocking` or `asyncio`, it runs `true` COUNT times, and prints the seconds that one took.
"""

import asyncio
import sys
import time

import sandkit


def run_blocking(sandbox: sandkit.Sandbox, count: int) -> None:
    for _ in range(count):
        assert sandbox.exec(["true"]).success


async def run_awaited(sandbox: sandkit.aio.Sandbox, count: int) -> None:
    for _ in range(count):
        assert (await sandbox.exec(["true"])).success


def main(image: str, count: int) -> None:
    with sandkit.open("bubblewrap").spawn(image=image) as sandbox, asyncio.Runner() as runner:
        awaited = runner.run(runner.run(sandkit.aio.open("bubblewrap")).spawn(image=image))
        for style in sys.stdin:
            start = time.perf_counter()
            if style.strip() == "blocking":
                run_blocking(sandbox, count)
            else:
                runner.run(run_awaited(awaited, count))
            print((time.perf_counter() - start) / count, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
