//! `--verbose` and `SANDKIT_LOG`: what the diagnostic log holds, and what it must never hold.

use std::process::{Command, Output};

use crate::common::{BACKENDS, Machine, test_image};

fn run_command(machine: &Machine, backend: &str, flags: &str, script: &str) -> Command {
    let words = format!("run --backend {backend} --image {} {flags}", test_image());
    let mut command = machine.command(&words, Some(script));
    command.env_remove("SANDKIT_LOG");
    command
}

fn output_of(command: &mut Command) -> Output {
    command.output().expect("sandkit starts")
}

/// The stderr of a run that must succeed and print `done`, and nothing else, to stdout.
fn stderr_of(command: &mut Command) -> String {
    let output = output_of(command);
    assert!(output.status.success(), "{output:?}");
    assert_eq!(output.stdout, b"done\n", "{output:?}");
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn the_debug_log_times_each_phase_and_names_the_runtime() {
    let machine = Machine::new();
    for (backend, runtime) in [("bubblewrap", "bwrap"), ("docker", "docker"), ("gvisor", "runsc")] {
        let log = stderr_of(run_command(&machine, backend, "", "echo done").env("SANDKIT_LOG", "debug"));
        let debug_lines: Vec<_> = log.lines().filter(|line| line.contains(" DEBUG ")).collect();
        let timed_phases = debug_lines.iter().filter(|line| line.contains("elapsed=")).count();
        assert!(timed_phases >= 3, "{backend}: {log}");
        assert!(debug_lines.iter().any(|line| line.contains(runtime)), "{log}");
        assert!(!log.contains("WARN"), "{backend}: {log}");

        // The image is ready by now, so no progress is shown either.
        assert_eq!(stderr_of(&mut run_command(&machine, backend, "", "echo done")), "");
    }
}

#[test]
fn the_variable_wins_over_the_flag() {
    let machine = Machine::new();
    let mut command = run_command(&machine, "bubblewrap", "--verbose", "echo done");
    assert!(stderr_of(&mut command).contains(" DEBUG "));
    assert_eq!(stderr_of(command.env("SANDKIT_LOG", "off")), "");
}

#[test]
fn the_trace_log_holds_no_value_secret_or_argument() {
    let machine = Machine::new();
    let flags = "--env NAME=private-value --allow api.example.test --secret TOKEN@api.example.test";
    for backend in BACKENDS {
        let mut command = run_command(&machine, backend, flags, "echo done # private-argument");
        let log = stderr_of(command.env("SANDKIT_LOG", "trace").env("TOKEN", "private-secret"));
        assert!(log.contains(" DEBUG "), "{backend}: {log}");
        for text in ["private-value", "private-secret", "private-argument"] {
            assert!(!log.contains(text), "{backend} logs {text}: {log}");
        }
    }
}

#[test]
fn no_filter_lets_another_crate_log() {
    let machine = Machine::new();
    let mut command = run_command(&machine, "docker", "", "echo done");
    let log = stderr_of(command.env("SANDKIT_LOG", "trace, sandkit=off"));
    assert!(log.lines().all(|line| line.starts_with("sandkit: ")), "{log}");
}

#[test]
fn the_proxys_events_name_the_sandbox() {
    let machine = Machine::new();
    let script = "curl -s --noproxy '' http://127.0.0.1:2 >/dev/null; echo done";
    let log = stderr_of(&mut run_command(
        &machine,
        "bubblewrap",
        "--verbose --allow 127.0.0.1:1",
        script,
    ));
    let refusal = log.lines().find(|line| line.contains("refused a target")).expect(&log);
    assert!(refusal.contains("sandbox{id=bubblewrap-"), "{refusal}");
}

#[test]
fn a_closed_stderr_does_not_stop_the_command() {
    let machine = Machine::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    stderr_of(run_command(&machine, "bubblewrap", "--verbose", "echo done").stderr(writer));
}

#[test]
fn a_bad_filter_is_refused() {
    let machine = Machine::new();
    for filter in [
        "sandkit=loud",
        "degub",
        "bubblewrap=debug",
        "sandkit-docker=debug",
        "hyper_util=trace",
        ",",
    ] {
        let output = output_of(machine.command("ls", None).env("SANDKIT_LOG", filter));
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(125), "{output:?}");
        assert!(stderr.contains("SANDKIT_LOG is not a log filter"), "{stderr}");
    }
}
