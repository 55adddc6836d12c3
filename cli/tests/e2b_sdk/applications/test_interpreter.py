"""The official `e2b-code-interpreter`, against the image that `images/data-analysis` builds."""

import base64
import os
import signal
import threading

import pytest
from e2b import NotFoundException, SandboxException, Template, TimeoutException
from e2b_code_interpreter import Sandbox


@pytest.fixture
def gateway(serve):
    return serve("--template", "data=" + os.environ["SANDKIT_TEST_DATA_IMAGE"], "--interpreter", "data")


@pytest.fixture
def sandbox(gateway):
    return Sandbox.create(envs={"FROM": "sandbox"})


def test_an_analysis_keeps_state_and_gives_a_table_and_a_chart(sandbox):
    sandbox.files.write("sales.csv", "month,amount\nJan,3\nFeb,5\n")
    loaded = sandbox.run_code("import pandas as pd\nsales = pd.read_csv('sales.csv')\nprint(len(sales))")
    assert (loaded.logs.stdout, loaded.error, loaded.execution_count) == (["2\n"], None, 1)
    (table,) = sandbox.run_code("sales").results
    assert list(table.data.items()) == [("month", ["Jan", "Feb"]), ("amount", [3, 5])]
    drawing = "import matplotlib.pyplot as plt\nplt.bar(sales.month, sales.amount, label='sum')\nplt.show()"
    (chart,) = sandbox.run_code(drawing).results
    assert base64.b64decode(chart.png).startswith(b"\x89PNG")
    assert [(bar.label, bar.value) for bar in chart.chart.elements] == [("Jan", 3), ("Feb", 5)]
    assert sandbox.run_code("import os; os.environ['FROM'] + os.environ['A']", envs={"A": "!"}).text == "sandbox!"
    assert sandbox.run_code("missing").error.name == "NameError"
    assert sandbox.commands.list() == []


def test_a_hang_up_interrupts_the_cell_and_a_restart_of_the_gateway_keeps_the_state(gateway, sandbox):
    sandbox.run_code("import time; x = 1")
    with pytest.raises(TimeoutException):
        sandbox.run_code("time.sleep(3600)", timeout=2)
    assert sandbox.run_code("x", timeout=60).text == "1"
    gateway.restart(signal.SIGKILL)
    assert Sandbox.connect(sandbox.sandbox_id).run_code("x + 1").text == "2"


def test_a_killed_sandbox_ends_its_cell(sandbox):
    def kill(_message):
        threading.Thread(target=sandbox.kill).start()

    with pytest.raises(TimeoutException, match="killed"):
        sandbox.run_code("import time; print(1, flush=True); time.sleep(3600)", on_stdout=kill)


def test_odd_output_and_losses_reach_the_client(sandbox):
    assert sandbox.run_code(r"print('a\u2028b\x85c')").logs.stdout == ["a\u2028b\x85c\n"]
    assert sandbox.run_code("{'b': [1, float('nan')], 'a': 2}").results[0].json == {"b": [1, None], "a": 2}
    large = sandbox.run_code("import pandas; pandas.DataFrame({'a': range(200_000)})")
    assert large.results[0].data is None and "200000 rows is too large" in large.logs.stderr[0]
    assert sandbox.run_code("import os; os._exit(3)").error.name == "KernelDied"
    assert "variables are gone" in sandbox.run_code("1").logs.stderr[0]
    with pytest.raises(SandboxException, match="no Jupyter kernel for `java`"):
        sandbox.run_code("1", language="java")


def test_contexts_are_apart_and_no_route_is_open_without_a_token(gateway, sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    sandbox.run_code("x = 1", context=context)
    assert sandbox.run_code("x").error.name == "NameError"
    assert [listed.cwd for listed in sandbox.list_code_contexts()] == ["/home/user", "/tmp"]

    other = Sandbox.create()
    target = {"E2b_Sandbox_Id": sandbox.sandbox_id, "E2b_Sandbox_Port": "49999"}
    cell = {"code": "open('/tmp/ran', 'w')"}
    own_traffic = {"E2B_Traffic_Access_Token": sandbox.traffic_access_token}
    strangers = {"X_Access_Token": other._envd_access_token, "E2B_Traffic_Access_Token": other.traffic_access_token}
    for tokens in [{}, strangers]:
        for method, path, body in [
            ("POST", "/execute", cell),
            ("POST", "/contexts", {}),
            ("GET", "/contexts", None),
            ("POST", f"/contexts/{context.id}/restart", {}),
            ("DELETE", f"/contexts/{context.id}", None),
        ]:
            assert gateway.ask(path, body, method, **target, **tokens)[0] == 401
    assert gateway.ask("/execute", cell, **target, **own_traffic)[0] == 401
    assert not sandbox.files.exists("/tmp/ran")
    assert gateway.ask("/execute", cell, **target, X_Access_Token=sandbox._envd_access_token)[0] == 200
    assert sandbox.files.exists("/tmp/ran") and sandbox.run_code("x", context=context).text == "1"

    sandbox.restart_code_context(context)
    assert sandbox.run_code("x", context=context).error.name == "NameError"
    for listed in sandbox.list_code_contexts():
        sandbox.remove_code_context(listed)
    assert [listed.cwd for listed in sandbox.list_code_contexts()] == ["/home/user"]
    with pytest.raises(NotFoundException):
        sandbox.run_code("1", context=context)


def test_only_its_templates_and_what_comes_of_them_have_the_interpreter(sandbox):
    with pytest.raises(TimeoutException, match="port is not open"):
        Sandbox.create("base").run_code("1")
    snapshot = sandbox.create_snapshot(mode="filesystem")
    assert Sandbox.create(snapshot.snapshot_id).run_code("1").text == "1"
    Template.build(Template().from_template("code-interpreter-v1").run_cmd("echo 7 >n"), "derived")
    assert Sandbox.create("derived").run_code("int(open('n').read())").text == "7"
