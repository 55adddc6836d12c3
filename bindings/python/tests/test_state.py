"""Snapshots, forks, archives, persistence and pools."""

import pytest
import sandkit
from support import IMAGE, raises


def test_a_snapshot_is_restored_in_place_and_elsewhere(backend, sandbox):
    sandbox.files.write("a", "old")
    snapshot = sandbox.snapshot(labels={"step": "1"}, lifetime=600)
    sandbox.files.write("a", "new")
    assert sandbox.diff(since=snapshot.id) == [sandkit.Difference(kind="changed", path="/workspace/a")]
    sandbox.restore(snapshot.id)
    with backend.spawn(snapshot=snapshot.id) as copy:
        assert (sandbox.files.read("a"), copy.files.read("a")) == (b"old", b"old")
    assert [(info.id, info.labels) for info in backend.snapshots()] == [(snapshot.id, {"step": "1"})]
    backend.delete_snapshot(snapshot.id)
    with raises("unsupported", "memory_snapshot"):
        sandbox.snapshot("memory")


def test_forks_go_on_alone_and_say_what_they_lack(sandbox):
    sandbox.exec("echo shared >a; mkfifo pipe")
    with pytest.warns(sandkit.LeftOutWarning, match="/workspace/pipe"):
        first, second = sandbox.fork(2, env={"ROLE": "clone"})
    first.exec("echo $ROLE >>a")
    assert (first.files.read("a"), second.files.read("a")) == (b"shared\nclone\n", b"shared\n")


def test_a_forks_options_restrict_it_or_are_refused(backend):
    with backend.spawn(image=IMAGE, allow=["a.example"]) as source:
        assert [source.fork(1, **options)[0].info().network for options in ({}, {"allow": []})] == ["allow", "none"]
        for name, nothing in (("secrets", []), ("mounts", []), ("allow_privilege_escalation", False)):
            with raises("invalid_input", name):
                source.fork(1, **{name: nothing})


def test_files_move_by_archive_migration_and_commit(backend, sandbox, tmp_path):
    sandbox.files.write("a", "kept")
    assert sandbox.export(tmp_path / "a.sandkit").size == (tmp_path / "a.sandkit").stat().st_size
    copies = [
        backend.spawn(archive=tmp_path / "a.sandkit"),
        sandbox.migrate(sandkit.open("virtual"), folders=["/workspace"], image="none"),
        backend.spawn(image=sandbox.commit("committed").name),
    ]
    assert [copy.files.read("/workspace/a") for copy in copies] == [b"kept"] * 3
    assert copies[1].id.startswith("virtual-")


def test_info_has_the_spawns_options(backend, tmp_path):
    (tmp_path / "a").write_text("mounted")
    mounts = [{"host": tmp_path, "guest": "/host"}, {"tmpfs": {"size": "1MiB"}, "guest": "/scratch"}]
    with backend.spawn(image=IMAGE, labels={"k": "v"}, lifetime=120, allow=["a.example"], mounts=mounts) as sandbox:
        [info] = backend.list(labels={"k": "v"})
        assert (info.id, info.network, info.allow) == (sandbox.id, "allow", ["a.example"])
        assert info.expires_at - info.created_at == pytest.approx(120, abs=5)
        assert sandbox.extend_lifetime("1h") > info.expires_at
        assert sandbox.files.read("/host/a") == b"mounted"
        with raises("read_only"):
            sandbox.files.write("/host/a", "changed")


def test_a_persistent_sandbox_stops_and_starts(backend):
    sandbox = backend.spawn(image=IMAGE, persistent=True, lifetime=600)
    sandbox.files.write("a", "kept")
    sandbox.stop()
    started = backend.start(sandbox.id)
    assert started.files.read("a") == b"kept"
    started.teardown()


def test_a_pool_hands_out_prepared_sandboxes(backend):
    with backend.pool(2, image=IMAGE, prepare="echo ready >state", labels={"in": "pool"}) as pool:
        pool.fill()
        assert pool.ready == 2
        taken = pool.take()
    assert taken.files.read("state") == b"ready\n"
    assert [info.id for info in backend.list(labels={"in": "pool"})] == [taken.id]
    with raises("hook_failed", "(?s)exited with code 3.*no luck"):
        backend.pool(1, image=IMAGE, prepare="echo no luck; exit 3")
