//! The complete programs of the README and the guide. Each is a file under `guide/` or an example, which its page
//! prints unchanged.

use std::io::Write;
use std::process::Command;

use super::{blocks_of, read};
use crate::common::{Machine, data_image, test_image};

/// Set in the child process that runs a program.
const IS_CHILD: &str = "GUIDE_PROGRAM_IS_CHILD";
/// Separates a program's output from what the test harness printed before it.
const OUTPUT_STARTS: &str = "--- the program's output ---\n";

/// Makes a module of each program under `guide/`, with a function `run` that calls its private `main`.
macro_rules! programs {
    ($($name:ident),*) => {$(
        mod $name {
            include!(concat!("guide/", stringify!($name), ".rs"));

            pub(super) fn run() {
                main().unwrap();
            }
        }
    )*};
}

programs!(chart, readme, statistics, tutorial, vendor);

/// Returns what `program` prints in the folder of `machine`, with `variables` set.
///
/// A program needs a process of its own for that, so this starts the calling test, `test`, again in a child. There the
/// same call runs the program and exits.
fn output_of(program: fn(), test: &str, machine: &Machine, variables: &[(&str, &str)]) -> String {
    if std::env::var_os(IS_CHILD).is_some() {
        print!("{OUTPUT_STARTS}");
        program();
        std::io::stdout().flush().unwrap();
        std::process::exit(0);
    }
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", &format!("manual::guide::{test}"), "--nocapture"])
        .current_dir(machine.path(""))
        .env(IS_CHILD, "1")
        .env_remove("BACKEND")
        .env_remove("IMAGE")
        .envs(variables.iter().copied())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let printed = String::from_utf8(output.stdout).unwrap();
    printed.split_once(OUTPUT_STARTS).unwrap().1.trim_end().to_owned()
}

/// The source file at `path`, without the comment at its top.
fn source(path: &str) -> String {
    let text = read(path);
    let lines: Vec<_> = text.lines().skip_while(|line| line.starts_with("//!")).collect();
    lines.join("\n").trim().to_owned()
}

fn guide_program(name: &str) -> String {
    source(&format!("cli/tests/integration/manual/guide/{name}.rs"))
}

#[test]
fn each_page_prints_its_programs_unchanged() {
    let example = |name| source(&format!("sandkit/examples/{name}.rs"));
    for (page, programs) in [
        ("README.md", vec![guide_program("readme")]),
        ("docs/guide/changing-vendor.md", vec![guide_program("vendor")]),
        (DATA_ANALYSIS, vec![guide_program("statistics"), guide_program("chart")]),
        // sandkit/tests/integration/examples.rs runs these three.
        ("docs/guide/coding-agent.md", vec![example("coding_agent")]),
        ("docs/guide/rollouts.md", vec![example("rollouts")]),
        ("docs/guide/rust-eval.md", vec![example("benchmark_sweep")]),
    ] {
        assert_eq!(blocks_of(page, "rust"), programs, "{page}");
    }
}

#[test]
fn the_readme() {
    assert_eq!(output_of(readme::run, "the_readme", &Machine::new(), &[]), "42");
}

pub(super) const TUTORIAL: &str = "docs/guide/tutorial.md";

#[test]
fn the_tutorials_steps_add_up_to_its_program() {
    let blocks = blocks_of(TUTORIAL, "rust");
    let (first, steps) = blocks.split_first().unwrap();
    let last_step = "sandbox.teardown().await?;";
    let assembled = first.replace(last_step, &format!("{}\n\n{last_step}", steps.join("\n\n")));
    let unindented = |text: &str| text.lines().map(str::trim).collect::<Vec<_>>().join("\n");
    assert_eq!(unindented(&assembled), unindented(&guide_program("tutorial")));
}

#[test]
fn the_tutorial() {
    let machine = Machine::new();
    machine.write("src/main.rs", guide_program("tutorial"));
    machine.write("target/debug/tutorial", "");
    let promised = blocks_of(TUTORIAL, "text").join("\n");
    let image = test_image();
    let backends: [&[_]; 3] = [
        &[],
        &[("BACKEND", "gvisor")],
        &[("BACKEND", "docker"), ("IMAGE", &image)],
    ];
    for variables in backends {
        let printed = output_of(tutorial::run, "the_tutorial", &machine, variables);
        assert_eq!(printed, promised, "{variables:?}");
    }
}

const DATA_ANALYSIS: &str = "docs/guide/data-analysis.md";

#[test]
fn analysis_with_plain_python() {
    let printed = output_of(statistics::run, "analysis_with_plain_python", &Machine::new(), &[]);
    assert_eq!(printed, blocks_of(DATA_ANALYSIS, "text")[0]);
}

#[test]
fn analysis_with_pandas() {
    let machine = Machine::new();
    let printed = output_of(
        chart::run,
        "analysis_with_pandas",
        &machine,
        &[("IMAGE", &data_image())],
    );
    assert_eq!(printed, blocks_of(DATA_ANALYSIS, "text")[1]);
    let chart = std::fs::read(machine.path("chart.png")).unwrap();
    assert!(chart.starts_with(b"\x89PNG"));
}

#[test]
fn changing_vendor() {
    let printed = output_of(vendor::run, "changing_vendor", &Machine::new(), &[]);
    assert_eq!([printed], *blocks_of("docs/guide/changing-vendor.md", "text"));
}
