"""envd's route that joins the parts of an upload. The SDKs have no method for it."""

import json

from e2b import Sandbox


def test_parts_are_joined_and_removed_and_a_bad_request_changes_nothing(serve):
    gateway = serve()
    sandbox = Sandbox.create()
    token = json.loads(gateway.ask("/sandboxes/" + sandbox.sandbox_id)[1])["envdAccessToken"]

    def compose(sources, destination, token=token):
        body = {"source_paths": sources, "destination": destination}
        headers = {"E2b_Sandbox_Id": sandbox.sandbox_id, "E2b_Sandbox_Port": "49983", "X_Access_Token": token}
        return gateway.ask("/files/compose", body, **headers)

    sandbox.commands.run("printf one >a; head -c 3000000 /dev/zero >b; ln -s a link; mkdir folder")
    assert compose(["a"], "whole", token="wrong")[0] == 401
    assert compose(["a", "missing"], "whole")[0] == 404
    for sources, destination in [([], "whole"), (["a"], ""), (["folder"], "whole"), (["a"], "./a"), (["a"], "link")]:
        assert compose(sources, destination)[0] == 400, (sources, destination)
    assert not sandbox.files.exists("whole")

    status, reply = compose(["a", "b", "a"], "new/whole")
    assert (status, json.loads(reply)) == (200, {"name": "whole", "path": "/home/user/new/whole", "type": "file"})
    assert sandbox.files.read("new/whole", format="bytes") == b"one" + bytes(3000000) + b"one"
    assert sandbox.files.get_info("new/whole").owner == "user"
    assert not sandbox.files.exists("a") and not sandbox.files.exists("b")
