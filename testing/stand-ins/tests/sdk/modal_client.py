"""Checks sandkit's reading of Modal's API with Modal's own package.

modal_client.py calls            Uses the official client on each RPC that sandkit uses, against the mock server.
modal_client.py messages FOLDER  Compares the messages that are declared in FOLDER with the package's descriptors.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import modal
from google.protobuf.descriptor import FieldDescriptor
from modal_proto import api_pb2, task_command_router_pb2

SCALARS = ["string", "bytes", "bool", "float", "int32", "int64", "uint32", "uint64"]
SCALAR_BY_TYPE = {getattr(FieldDescriptor, f"TYPE_{name.upper()}"): name for name in SCALARS}


def expect_error(error_type, call):
    try:
        call()
    except error_type:
        return
    raise AssertionError(f"no {error_type.__name__}")


def modal_cli(*words):
    return subprocess.run([sys.executable, "-B", "-m", "modal", *words], check=True, stdout=subprocess.PIPE).stdout


def wait_until_terminated(sandbox):
    for _ in range(600):
        status = sandbox.status()
        if status.state.value == "terminated":
            return status
        time.sleep(0.05)
    raise AssertionError("the sandbox still runs")


def check_commands(sandbox):
    line = 'cat | tee /kept; printf "\\377$A"; pwd >&2; exit 3'
    process = sandbox.exec("sh", "-c", line, env={"A": "b"}, workdir="/tmp", text=False)
    process.stdin.write(b"\0")
    process.stdin.drain()
    assert process.poll() is None
    # This handle has to ask for the offset.
    recovered = sandbox.processes.get(process.object_id, text=False)
    recovered.stdin.write(b"\xfe")
    recovered.stdin.write_eof()
    recovered.stdin.drain()
    assert (process.stdout.read(), process.stderr.read(), process.wait()) == (b"\0\xfe\xffb", b"/tmp\n", 3)
    assert sandbox.exec("sh", "-c", "kill -9 $$").wait() == 137


def check_snapshots(app, sandbox):
    snapshot = sandbox.snapshot_filesystem(ttl=None)
    snapshot.publish("saved:1")
    listed = json.loads(modal_cli("image", "names", "list", "--json"))
    assert snapshot.object_id in listed[0].values(), listed
    copy = modal.Sandbox.create("sleep", "600", app=app, image=snapshot, block_network=True)
    assert copy.exec("cat", "/kept", text=False).stdout.read() == b"\0\xfe"
    assert {found.object_id for found in modal.Sandbox.list(app_id=app.app_id)} == {sandbox.object_id, copy.object_id}
    everything = modal.OutboundPolicy(routes=[modal.OutboundRoute.any()])
    expect_error(modal.exception.ConflictError, lambda: copy.set_outbound_policy(everything))
    copy.terminate()
    assert wait_until_terminated(copy).termination_reason_name == "user_terminated"
    modal_cli("image", "names", "delete", "--yes", "saved:1")
    assert json.loads(modal_cli("image", "names", "list", "--json")) == []
    modal.Image.objects.delete(snapshot.object_id)


def check_calls():
    assert os.environ["MODAL_SERVER_URL"].startswith("http://127.0.0.1:")
    app = modal.App.lookup("official", create_if_missing=True)
    image = modal.Image.from_registry("debian:bookworm-slim", setup_dockerfile_commands=["ENTRYPOINT []"])
    block = modal.OutboundRoute.any().block()
    closed = modal.OutboundPolicy(routes=[block])
    sandbox = modal.Sandbox.create(
        "sleep", "600", app=app, image=image, name="one", tags={"a": "1"}, outbound_policy=closed, memory=(512, 512)
    )
    assert sandbox.get_tags() == {"a": "1"}
    sandbox.set_tags({"b": "2"})
    assert sandbox.get_tags() == {"b": "2"}
    routes = [modal.OutboundRoute.tls(domains=["a.invalid"]), modal.OutboundRoute.ip(cidrs=["192.0.2.0/24"]), block]
    sandbox.set_outbound_policy(modal.OutboundPolicy(routes=routes))
    check_commands(sandbox)
    check_snapshots(app, sandbox)
    sandbox.terminate()
    wait_until_terminated(sandbox)

    with_entrypoint = modal.Sandbox.create("sleep", "600", app=app, image=modal.Image.from_registry("python:3.12"))
    assert wait_until_terminated(with_entrypoint).exit_code == 1
    absent = modal.Image.from_registry("absent")
    expect_error(modal.exception.ImageBuildError, lambda: modal.Sandbox.create("true", app=app, image=absent))


class Declarations:
    """The messages, enums and RPCs in the Rust source."""

    def __init__(self, folder):
        self.source = "".join(path.read_text() for path in Path(folder).glob("*.rs"))
        self.structs = dict(re.findall(r"pub struct (\w+) \{(.*?)\}", self.source, re.DOTALL))
        self.enums = dict(re.findall(r"pub enum (\w+) \{(.*?)\}", self.source, re.DOTALL))
        self.checked = set()

    def check_message(self, name, descriptor):
        if name == "()":
            assert descriptor.name == "Empty"
            return
        assert name.lower() == descriptor.name.lower(), (name, descriptor.name)
        self.checked.add(name)
        fields = re.findall(r'#\[prost\((.*), tag = "(\d+)"\)\]\s+pub (\w+): (.*),', self.structs[name])
        assert len(fields) == self.structs[name].count("pub "), name
        for attributes, number, field_name, rust_type in fields:
            field = descriptor.fields_by_name[field_name]
            assert field.number == int(number), field.full_name
            self.check_field(attributes, rust_type, field)

    def check_field(self, attributes, rust_type, field):
        if attributes == 'btree_map = "string, string"':
            assert field.message_type.GetOptions().map_entry, field.full_name
            assert [SCALAR_BY_TYPE[part.type] for part in field.message_type.fields] == ["string", "string"]
            return
        assert attributes.endswith("repeated") == field.is_repeated, field.full_name
        assert field.has_presence or not attributes.endswith("optional"), field.full_name
        kind = re.match(r"\w+", attributes)[0]
        if kind == "message":
            self.check_message(re.search(r"<(\w+)>", rust_type)[1], field.message_type)
        elif kind == "enumeration":
            self.check_enum(attributes.split('"')[1], field.enum_type)
        else:
            assert kind == SCALAR_BY_TYPE[field.type], field.full_name

    def check_enum(self, name, descriptor):
        assert name == descriptor.name
        self.checked.add(name)
        for variant, number in re.findall(r"(\w+) = (\d+)", self.enums[name]):
            official = descriptor.values_by_number[int(number)].name
            assert official.replace("_", "").endswith(variant.upper()), (variant, official)


def check_messages(folder):
    declared = Declarations(folder)
    pool = api_pb2.DESCRIPTOR.pool
    for service, body in re.findall(r'rpcs! \{\s+"(.*?)":(.*?)\}', declared.source, re.DOTALL):
        for name, request, response in re.findall(r"(\w+)\((\w+)\) -> (.*);", body):
            method = pool.FindMethodByName(f"{service}.{name}")
            declared.check_message(request, method.input_type)
            declared.check_message(response, method.output_type)
    declared.check_message("RpcStatus", api_pb2.RPCStatus.DESCRIPTOR)
    for name, full_name in re.findall(r'impl Detail for (\w+) \{[^"]*"(.*?)"', declared.source):
        declared.check_message(name, pool.FindMessageTypeByName(full_name))
    assert declared.checked == {*declared.structs, *declared.enums}
    assert task_command_router_pb2.TaskExecStartRequest.DESCRIPTOR.name in declared.checked


if __name__ == "__main__":
    {"calls": check_calls, "messages": check_messages}[sys.argv[1]](*sys.argv[2:])
