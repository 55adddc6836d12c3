//! The commands, as a user runs them.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};

use crate::common::{Machine, json};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

#[test]
fn a_projects_tests_run_and_results_come_back_even_on_failure() {
    let machine = Machine::new();
    machine.write(
        "project/test_it.py",
        "import unittest\nclass T(unittest.TestCase):\n def test(self): open('report', 'w').write('ran'); self.fail()",
    );
    let output = machine.run(
        "run --copy-in ./project:/workspace/p --copy-out p/report:out/ --cwd /workspace/p -- python3 -m unittest",
        None,
    );
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("FAILED (failures=1)"),
        "{output:?}"
    );
    assert_eq!(
        (output.status.code(), machine.read("out/report")),
        (Some(1), "ran".into())
    );
    assert!(!machine.path("project/report").exists());
    assert_eq!(machine.sandbox_folders(), 0);
}

#[test]
fn exit_codes_and_json_tell_the_outcomes_apart() {
    let machine = Machine::new();
    for (words, script, code, expected) in [
        ("", Some("exit 7"), 7, r#"["exited", 7, null]"#),
        ("", Some("kill -TERM $$"), 143, r#"["signalled", null, 15]"#),
        ("--timeout 100ms", Some("sleep 60"), 124, r#"["timed_out", null, null]"#),
        ("-- no-such-tool", None, 127, r#"["not_started", null, null]"#),
        ("-- /etc/passwd", None, 126, r#"["not_started", null, null]"#),
    ] {
        assert_eq!(
            machine.run(&format!("run {words}"), script).status.code(),
            Some(code),
            "{words} {script:?}"
        );
        let output = machine.run(&format!("run --json {words}"), script);
        let report = json(output.stdout);
        assert_eq!(
            (
                output.status.code(),
                serde_json::json!([report["outcome"], report["code"], report["signal"]])
            ),
            (Some(code), json(expected))
        );
    }
    let mut report = json(machine.ok("run --json", Some(r"printf '\377'; echo err >&2")));
    assert!(report["duration_ms"].take().is_u64());
    let expected = r#"{"outcome": "exited", "code": 0, "signal": null, "stdout": "\ufffd", "stdout_base64": "/w==", "stderr": "err\n",
                       "dropped_bytes": 0, "duration_ms": null}"#;
    assert_eq!(report, json(expected));
}

#[test]
fn stdin_passes_only_when_asked() {
    let (machine, input) = (Machine::new(), [0xff, 0, b'\n'].repeat(1 << 20));
    assert!(machine.feed("run -i -- cat", None, &input).stdout == input);
    assert_eq!(machine.feed("run -- cat", None, &input).stdout, b"");
    assert!(machine.feed("run -i -- true", None, &input).status.success());
}

#[test]
fn a_detached_sandbox_is_listed_used_copied_to_and_removed() {
    let machine = Machine::new();
    let id = machine.ok("create --label team=a --env A=1", None).trim().to_owned();
    assert_eq!(machine.ok("ls --quiet --label team=a", None).trim(), id);
    assert_eq!(machine.ok("ls --json --label team=b", None), "[]\n");
    assert_eq!(json(machine.ok("ls --json", None))[0]["labels"]["team"], "a");

    machine.write("tree/inner/file", "from a tree,");
    machine.write("single", "a file,");
    machine.ok(&format!("cp tree {id}:copy"), None);
    machine.ok(&format!("cp single {id}:copy"), None);
    assert!(
        machine
            .feed(&format!("cp - {id}:copy/piped"), None, b"a pipe")
            .status
            .success()
    );
    machine.ok(
        &format!("exec --cwd copy --env B=2 {id}"),
        Some("echo $A$B $(cat inner/file single piped) >all"),
    );
    assert_eq!(
        machine.ok(&format!("cp {id}:copy/all -"), None),
        "12 from a tree,a file,a pipe\n"
    );
    machine.ok(&format!("cp {id}:copy back"), None);
    assert_eq!(machine.read("back/inner/file"), "from a tree,");

    assert_eq!(machine.ok("gc --json", None), "{\"removed\":[]}\n");
    machine.ok(&format!("rm {id} {id}"), None);
    assert_eq!(machine.sandbox_folders(), 0);
}

#[test]
fn a_config_file_works_in_any_usual_encoding_and_flags_win() {
    let machine = Machine::new();
    let toml = "workdir = \"/w\"\r\nuser = 1234\r\nlifetime = \"10 min\"\r\nenv = { A = 1, B = \"file\" }\r\n";
    let utf16: Vec<_> = format!("\u{feff}{toml}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let json = "\u{feff}{\"workdir\": \"/w\", \"user\": \"1234\", \"env\": {\"A\": \"1\"}}";
    for content in [toml.as_bytes(), &utf16, json.as_bytes()] {
        machine.write("spec", content);
        assert_eq!(
            machine.ok("run --config spec --env B=flag", Some("echo $PWD $(id -u) $A $B")),
            "/w 1234 1 flag\n"
        );
    }
}

#[test]
fn ctrl_c_cleans_up() {
    let machine = Machine::new();
    let interrupt = |words: &str| {
        let mut child = machine.command(words, Some("echo $$; exec sleep 600")).spawn().unwrap();
        let pid = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap();
        kill_process(Pid::from_child(&child), Signal::INT).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(130));
        pid
    };
    interrupt("run");
    assert_eq!(machine.sandbox_folders(), 0);

    let id = machine.ok("create", None);
    let pid = interrupt(&format!("exec {id}"));
    machine.ok(
        &format!("exec --timeout 30s {id}"),
        Some(&format!("while [ -e /proc/{pid} ]; do sleep 0.05; done")),
    );
    machine.ok(&format!("rm {id}"), None);
}

#[test]
fn a_closed_pipe_ends_the_command() {
    let machine = Machine::new();
    let mut child = machine.command("run -- yes", None).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 10]).unwrap();
    assert_eq!(
        (child.wait().unwrap().code(), machine.sandbox_folders()),
        (Some(141), 0)
    );
}

#[test]
fn a_terminal_passes_its_size_and_keys_and_is_restored() {
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    unlockpt(&master).unwrap();
    tcsetwinsize(
        &master,
        Winsize {
            ws_row: 33,
            ws_col: 99,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    )
    .unwrap();
    let terminal = File::options()
        .read(true)
        .write(true)
        .open(ptsname(&master, Vec::new()).unwrap().to_str().unwrap())
        .unwrap();
    let (machine, mut master) = (Machine::new(), File::from(master));
    let mut command = machine.command(
        "run -it",
        Some("trap 'exit 9' INT; stty size; while :; do sleep 0.05; done"),
    );
    let mut child = command
        .stdin(terminal.try_clone().unwrap())
        .stdout(terminal.try_clone().unwrap())
        .spawn()
        .unwrap();
    assert_eq!(BufReader::new(&master).lines().next().unwrap().unwrap(), "33 99");
    master.write_all(b"\x03").unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(9));
    assert!(tcgetattr(&terminal).unwrap().local_modes.contains(LocalModes::ICANON));
}

#[test]
fn a_copy_out_replaces_no_link_or_device() {
    let machine = Machine::new();
    machine.write("real", "old");
    std::os::unix::fs::symlink("real", machine.path("link")).unwrap();
    assert_eq!(
        machine
            .run("run --copy-out file:link", Some("echo new >file"))
            .status
            .code(),
        Some(125)
    );
    assert!(machine.path("link").is_symlink() && machine.read("real") == "old");
}

#[test]
fn a_non_blocking_stdout_loses_nothing() {
    let (machine, (mut reader, writer)) = (Machine::new(), std::io::pipe().unwrap());
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    let mut child = machine
        .command("run -- head -c 5000000 /dev/zero", None)
        .stdout(writer)
        .spawn()
        .unwrap();
    assert_eq!(std::io::copy(&mut reader, &mut std::io::sink()).unwrap(), 5_000_000);
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_report_waits_for_room_in_a_non_blocking_stdout() {
    let (machine, (reader, writer)) = (Machine::new(), std::io::pipe().unwrap());
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    while rustix::io::write(&writer, &[b' '; 4096]).is_ok() {}
    let mut child = machine
        .command("completions bash", None)
        .stdout(writer)
        .spawn()
        .unwrap();
    std::thread::sleep(std::time::Duration::from_millis(500));
    assert_eq!(
        std::io::read_to_string(reader).unwrap().trim(),
        machine.ok("completions bash", None).trim()
    );
    assert!(child.wait().unwrap().success());
}

#[test]
fn completions_name_the_flags() {
    assert!(Machine::new().ok("completions bash", None).contains("--copy-in"));
}

#[test]
fn the_virtual_backend_takes_stdin_and_says_what_it_cannot_run() {
    let machine = Machine::new();
    assert_eq!(
        machine.feed("run --backend virtual -i", Some("wc -c"), b"four").stdout,
        b"4\n"
    );
    let native = machine.run("run --backend virtual -- python3", None);
    assert_eq!(native.status.code(), Some(127));
    assert!(
        String::from_utf8_lossy(&native.stderr).contains("no native programs"),
        "{native:?}"
    );
}
