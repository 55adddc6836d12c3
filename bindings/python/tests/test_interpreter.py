"""The code interpreter. The Rust tests cover the kernels, and these the way from Python to them."""

import asyncio
import os

import pytest
import sandkit
from support import IMAGE


def test_cells_keep_state_and_give_tables_and_charts(backend):
    with backend.spawn(image=os.environ["SANDKIT_TEST_DATA_IMAGE"]) as sandbox:
        printed, shown = [], []
        code = "import pandas\nsales = pandas.DataFrame({'n': [1, 2]})\nprint('ö')\nsales.plot();"
        drawn = sandbox.run_code(code, on_stdout=printed.append, on_result=shown.append)
        assert (drawn.success, "".join(printed), drawn.stdout, shown) == (True, "ö\n", "ö\n", drawn.results)
        assert shown[0].png.startswith(b"\x89PNG")
        table = sandbox.run_code("sales").value.table
        assert table == sandkit.Table(columns=["n"], index=[0, 1], rows=[[1], [2]], total_rows=2)
        assert sandbox.run_code("echo $A", language="bash", env={"A": "1"}).stdout == "1\n"


def test_outcomes_and_contexts(backend, sandbox):
    with sandbox.create_context(cwd="/tmp", env={"A": "1"}) as context:
        assert context.run("import os, time; os.getcwd() + os.environ['A']").text == "'/tmp1'"
        assert context.run("time.sleep(3600)", timeout=0.5).outcome == "timed_out"
        assert context.run("1 / 0").error.name == "ZeroDivisionError"
        assert context.run("print('x' * 99)", output_cap=10).dropped_bytes == 90
        with backend.connect(sandbox.id).open_context(context.id) as reopened:
            died = reopened.run("os._exit(3)")
        assert (died.outcome, died.kernel_exit.code, context.run("1").is_state_lost) == ("kernel_died", 3, True)
        with pytest.raises(sandkit.Error, match="timout"):
            context.run("1", timout=1)
    assert sandbox.contexts() == []


@pytest.mark.anyio
async def test_a_cancelled_task_interrupts_its_cell():
    backend = await sandkit.aio.open(os.environ["SANDKIT_BACKEND"])
    async with backend.spawn(image=IMAGE) as sandbox:
        printed = asyncio.Queue()
        cell = sandbox.run_code("import time; x = 1; print(x); time.sleep(3600)", on_stdout=printed.put)
        task = asyncio.create_task(cell)
        await printed.get()
        task.cancel()
        assert (await sandbox.run_code("x", timeout=60)).text == "1"
