import errno
import pickle

import pytest
import sandkit


def test_content_and_names_come_back_as_they_went(sandbox):
    files = sandbox.files
    files.write("deep/er/é.txt", "é\r\n", mode=0o600)
    files.write(b"deep/\xff", memoryview(b"\0\xff"))
    assert files.read_text("deep/er/é.txt") == "é\r\n"
    metadata = files.stat("deep/er/é.txt")
    assert (metadata.kind, metadata.size, metadata.mode) == ("file", 4, 0o600)
    folder, odd = sorted(files.list("deep"), key=lambda entry: entry.path)
    assert (folder.path, folder.metadata.kind) == ("er", "folder")
    assert files.read(f"deep/{odd.path}") == b"\0\xff"
    files.rename("deep", "moved")
    files.remove_all("moved")
    assert files.list() == []


@pytest.mark.parametrize(
    ("call", "builtin", "number", "kind"),
    [
        (lambda files: files.read("missing"), FileNotFoundError, errno.ENOENT, "not_found"),
        (lambda files: files.read("/etc"), IsADirectoryError, errno.EISDIR, "is_a_folder"),
        (lambda files: files.list("/etc/passwd"), NotADirectoryError, errno.ENOTDIR, "not_a_folder"),
        (lambda files: files.mkdir("/etc/passwd"), FileExistsError, errno.EEXIST, "already_exists"),
        (lambda files: files.remove("/etc"), OSError, errno.ENOTEMPTY, "folder_not_empty"),
    ],
)
def test_a_file_error_is_also_pythons_own(sandbox, call, builtin, number, kind):
    with pytest.raises(builtin) as raised:
        call(sandbox.files)
    # A pool of processes pickles its exceptions.
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert isinstance(error, sandkit.Error) and isinstance(error, builtin)
        assert (error.errno, error.kind, error.backend) == (number, kind, "bubblewrap")
        assert error.filename in str(error)


@pytest.mark.skipif("os.getuid() != 0", reason="a second user needs root or subordinate ids")
def test_another_user_has_other_rights(sandbox):
    with pytest.raises(PermissionError):
        sandbox.files.as_user("user").read("/etc/shadow")


def test_a_streamed_write_is_all_or_nothing(sandbox):
    def cut_short():
        yield b"new"
        raise KeyError("the source failed")

    sandbox.files.write_stream("data", (bytes([n]) * 100_000 for n in range(30)))
    with pytest.raises(KeyError):
        sandbox.files.write_stream("data", cut_short())
    assert b"".join(sandbox.files.read_stream("data")) == b"".join(bytes([n]) * 100_000 for n in range(30))


def test_a_failed_streamed_write_stops_taking_chunks(sandbox):
    with pytest.raises(IsADirectoryError):
        sandbox.files.write_stream("/etc", iter(lambda: b"x" * 100_000, None))


def test_a_folder_goes_there_and_back(sandbox, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a").write_text("one")
    assert sandbox.files.upload_dir(tmp_path / "in", "project").bytes == 3
    sandbox.files.upload_file(tmp_path / "in/a", "project/b")
    sandbox.files.download_dir("project", tmp_path / "out")
    sandbox.files.download_file("project/b", tmp_path / "out/c")
    assert {file.name: file.read_text() for file in (tmp_path / "out").iterdir()} == dict.fromkeys("abc", "one")


def test_a_watch_reports_changes(sandbox):
    with sandbox.files.watch(".") as changes:
        sandbox.exec("mkdir made")
        assert next(changes) == sandkit.WatchEvent(kind="created", path="/workspace/made")


def test_an_upload_obeys_ignore_rules(sandbox, tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    for name in ("kept.tmp", "a.tmp", "a.log", "a.bak"):
        (folder / name).touch()
    (folder / ".gitignore").write_text("*.log\n")
    (tmp_path / "rules").write_text("*.tmp\n")
    rules = {"exclude": ["*.bak", "!kept.tmp"], "exclude_from": tmp_path / "rules", "gitignore": True}
    assert sandbox.files.upload_dir(folder, "all", **rules).ignored == 3
    assert [entry.path for entry in sandbox.files.list("all")] == [".gitignore", "kept.tmp"]
    assert sandbox.files.upload_dir(folder, "one", exclude="*.tmp").ignored == 2
