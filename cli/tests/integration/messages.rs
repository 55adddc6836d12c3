//! Help and errors, word for word.

use crate::common::Machine;

#[test]
fn help() {
    let machine = Machine::new();
    let pages = [
        "",
        "run",
        "create",
        "exec",
        "cp",
        "ls",
        "rm",
        "df",
        "gc",
        "pause",
        "resume",
        "snapshot",
        "snapshots",
        "fork",
        "export",
        "migrate",
        "diff",
        "images",
        "kernel",
        "expose",
        "serve",
        "doctor",
        "conformance",
        "completions",
    ];
    insta::assert_snapshot!(
        pages
            .map(|page| format!(
                "$ sandkit {page} --help\n{}",
                machine.ok(&format!("{page} --help"), None)
            ))
            .join("\n")
    );
}

#[test]
fn errors() {
    let machine = Machine::new();
    machine.write("unknown.toml", "image = \"host\"\nmemroy = \"1GiB\"\n");
    machine.write("size.json", "{\n  \"memory\": \"lots\"\n}");
    machine.write("text.tar", "not an archive\n".repeat(100));
    let transcript = [
        "run --backend nope -- true",
        "run --backend bubblewrap?colour=red -- true",
        "run --backend bubblewrap?program=/no/bwrap -- true",
        "run --image ./nope -- true",
        "run --image text.tar -- true",
        "run --image Not/An:Image! -- true",
        "run --backend docker -- true",
        "run --backend docker?host=unix:///no/socket -- true",
        "run --backend docker?context=nope -- true",
        "run --lifetime 1m --timeout 2m -- true",
        "run --colour red -- true",
        "run --memory 12parsecs -- true",
        "run --memory 512 -- true",
        "run --timeout 30 -- true",
        "run --env =value -- true",
        "run --mount here:there -- true",
        "run --mount ./nope:/data -- true",
        "run --workdir relative -- true",
        "run --user nobody-here -- true",
        "run --disk 1GiB -- true",
        "run --allow-privilege-escalation -- true",
        "run --min-isolation virtual-machine -- true",
        "run --copy-in ./nope:there -- true",
        "run --copy-out nope:here -- true",
        "run --config unknown.toml -- true",
        "run --config size.json -- true",
        "run --config /dev/null -- true",
        "run true",
        "exec nonsense -- true",
        "exec bubblewrap-0123456789abcdef -- true",
        "run --from ./nope -- true",
        "run --from text.tar -- true",
        "run --from bubblewrap-snap-0123456789abcdef -- true",
        "run --from bubblewrap-0123456789abcdef -- true",
        "run --flatten-owners -- true",
        "snapshot bubblewrap-0123456789abcdef --kind disk",
        "snapshots rm bubblewrap-0123456789abcdef",
        "migrate bubblewrap-0123456789abcdef --to nope",
        "kernel text.tar",
        "run --backend firecracker?cpu_check=maybe -- true",
        "conformance --scale 0",
        "cp a b",
        "conformance no-such-check",
    ]
    .map(|words| {
        let output = machine.run(words, None);
        assert_eq!(
            (output.status.code(), &output.stdout[..]),
            (Some(125), &b""[..]),
            "{words}"
        );
        let stderr = String::from_utf8(output.stderr).unwrap();
        // The caveats of the image `host` depend on what this machine has installed, such as a 32-bit glibc.
        let lines = stderr.split_inclusive('\n');
        let error: String = lines.filter(|line| !line.starts_with("sandkit: caveat ")).collect();
        format!("$ sandkit {words}\n{error}")
    });
    insta::assert_snapshot!(transcript.join("\n"));
    assert_eq!(machine.sandbox_folders(), 0);
}

#[test]
fn a_missing_runtime_is_never_a_pass() {
    let machine = Machine::new();
    let transcript = [
        "run -- true",
        "doctor",
        "doctor --json",
        "conformance",
        "conformance --json",
    ]
    .map(|words| {
        let output = machine.command(words, None).env("PATH", "/nowhere").output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        format!("$ sandkit {words}\n{text}{}\n", output.status)
    });
    insta::assert_snapshot!(transcript.join("\n"));
}
