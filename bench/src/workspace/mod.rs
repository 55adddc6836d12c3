//! The suite `workspace`: a model's tool calls in a large workspace, beside the same calls in a workspace of one file.

mod project;

use std::path::Path;
use std::time::{Duration, Instant};

use sandkit_core::internal::blocking;
use sandkit_core::{Backend, Command, Result};
use sandkit_tools::{Checkout, Seed, Tools, Workspaces};
use serde_json::{Value, json};

use crate::report::{BackendResults, Series};
use crate::workload::{excerpt, exec_successfully, timed};
use crate::{Bench, check_failed, temp_folder_error};

const DEFAULT_RUNS: usize = 20;
/// The commands that walk the whole tree take seconds on some backends.
const MAX_WALKING_RUNS: usize = 5;
const FILE: &str = "sandkit-bench.txt";
const NEEDLE: &str = "a line that no project has";
const FIND: &str = "find . >/dev/null";
/// `search` passes over what is ignored, so grep is given about the same files.
const GREP: &str = "grep -rn --exclude-dir=.git --exclude-dir=.venv --exclude-dir=node_modules";
/// What a result says when its call has made a version.
const SAVED: &str = "[Saved as version";

/// A tool call, and a text that its result must have.
struct Call {
    name: &'static str,
    tool: &'static str,
    /// The arguments of the call with this number.
    arguments: fn(usize) -> Value,
    expected: &'static str,
    /// Whether the call visits every file that is not ignored.
    walks: bool,
}

const CALLS: [Call; 10] = [
    Call {
        name: "run",
        tool: "run",
        arguments: |_| json!({ "command": "true" }),
        expected: "succeeded",
        walks: false,
    },
    Call {
        name: "run_and_change",
        tool: "run",
        arguments: |run| json!({ "command": format!("echo {run} >>{FILE}") }),
        expected: SAVED,
        walks: false,
    },
    Call {
        name: "write_file",
        tool: "write_file",
        arguments: |run| json!({ "path": FILE, "content": format!("{NEEDLE}\nwrite {run}\nedit\n") }),
        expected: SAVED,
        walks: false,
    },
    Call {
        name: "edit_file",
        tool: "edit_file",
        arguments: |run| json!({ "path": FILE, "old_text": "edit", "new_text": format!("edit {run}") }),
        expected: SAVED,
        walks: false,
    },
    Call {
        name: "read_file",
        tool: "read_file",
        arguments: |_| json!({ "path": FILE }),
        expected: NEEDLE,
        walks: false,
    },
    Call {
        name: "snapshot",
        tool: "snapshot",
        arguments: |_| json!({ "name": "mark" }),
        expected: "is version",
        walks: false,
    },
    Call {
        name: "diff",
        tool: "diff",
        arguments: |_| json!({ "since": "mark" }),
        expected: "no changes",
        walks: false,
    },
    Call {
        name: "rollback",
        tool: "rollback",
        arguments: |_| json!({}),
        expected: "Rolled back",
        walks: false,
    },
    Call {
        name: "list_files",
        tool: "list_files",
        arguments: |_| json!({ "glob": FILE }),
        expected: FILE,
        walks: true,
    },
    Call {
        name: "search",
        tool: "search",
        arguments: |_| json!({ "pattern": NEEDLE }),
        expected: NEEDLE,
        walks: true,
    },
];

/// A workspace in a sandbox, with its tools.
struct Session {
    checkout: Checkout,
    tools: Tools,
}

impl Session {
    /// The project is uploaded, since a seed would leave out its ignored files.
    async fn open(
        bench: &Bench,
        backend: &Backend,
        store: &Workspaces,
        name: &str,
        project: Option<&Path>,
    ) -> Result<Self> {
        let checkout = store
            .create(name, Seed::empty())
            .await?
            .spawn(backend, bench.spec.clone())
            .await?;
        let files = checkout.sandbox().files();
        if let Some(project) = project {
            files.upload_dir(project, ".").await?;
        }
        files.write(FILE, NEEDLE).await?;
        checkout.save().await?;
        let tools = Tools::in_workspace(&checkout).await?;
        checkout.save_quickly().await?;
        Ok(Self { checkout, tools })
    }

    async fn time_call(&self, call: &Call, run: usize) -> Result<Duration> {
        let started = Instant::now();
        let output = self.tools.call(call.tool, (call.arguments)(run)).await;
        let elapsed = started.elapsed();
        if output.is_error || !output.text.contains(call.expected) {
            return Err(check_failed(format!("`{}` gave {}", call.tool, excerpt(&output.text))));
        }
        Ok(elapsed)
    }

    async fn time_command(&self, line: &str) -> Result<Duration> {
        timed(exec_successfully(self.checkout.sandbox(), Command::shell(line))).await
    }
}

pub(crate) async fn measure(bench: &Bench, backend: &Backend, results: &mut BackendResults) -> Result<()> {
    bench.report_status(backend, "loading the project");
    let scratch = tempfile::tempdir().map_err(temp_folder_error)?;
    let project = match &bench.project {
        Some(folder) => folder.clone(),
        None => {
            let folder = scratch.path().join("project");
            blocking(move || project::create(&folder).map(|()| folder).map_err(temp_folder_error)).await?
        }
    };
    let store = Workspaces::at(scratch.path().join("workspaces"));
    let large = Session::open(bench, backend, &store, "large", Some(&project)).await?;
    let small = Session::open(bench, backend, &store, "small", None).await?;
    let runs = bench.runs_or(DEFAULT_RUNS);

    bench.report_status(backend, "find");
    let mut find = Series::new("find", "project");
    for _ in 0..runs.min(MAX_WALKING_RUNS) {
        find.record(large.time_command(FIND).await);
    }
    let mut grep = Series::new("grep", "project");
    for call in &CALLS {
        bench.report_status(backend, call.name);
        let mut in_project = Series::new(call.name, "project");
        let mut in_one_file = Series::new(call.name, "one file");
        // The sides take turns, so that a change in the machine's load falls on all of them.
        for run in 0..if call.walks { runs.min(MAX_WALKING_RUNS) } else { runs } {
            in_project.record(large.time_call(call, run).await);
            if call.tool == "search" {
                grep.record(large.time_command(&format!("{GREP} '{NEEDLE}' .")).await);
            } else if !call.walks {
                in_one_file.record(small.time_call(call, run).await);
            }
        }
        in_project.set_figure("times_one_file", in_project.median_ratio(&in_one_file));
        in_project.set_figure("times_find", in_project.median_ratio(&find));
        in_project.set_figure("times_grep", in_project.median_ratio(&grep));
        results.series.push(in_project);
        results.series.extend((!call.walks).then_some(in_one_file));
    }
    results.series.extend([find, grep]);
    small.checkout.sandbox().teardown().await?;
    large.checkout.sandbox().teardown().await
}
