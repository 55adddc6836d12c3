//! Reads a task in Terminal-Bench's layout: `task.yaml`, `docker-compose.yaml`, `solution.sh`, `run-tests.sh` and `tests`.

use std::collections::BTreeMap;
use std::time::Duration;

use sandkit_core::internal::escaped;
use sandkit_core::{Result, Spec};
use serde::Deserialize;
use serde_json::json;

use super::definition::{
    COMPOSE_FILES, Definition, Environment, IDLE_COMMAND, Script, Stage, Upload, logged, read_script_head, seconds,
    unsupported,
};
use super::find::TaskFolder;
use crate::invalid_input;

/// The `container_name` that marks the main service.
pub(super) const MAIN_CONTAINER: &str = "task-client";
const TESTS_FOLDER: &str = "/tests";
/// Terminal-Bench itself sets no limit.
const START_TIMEOUT: Duration = Duration::from_secs(3600);

/// The other keys describe the task to an agent or a reader.
#[derive(Deserialize)]
#[serde(default)]
struct Settings {
    parser_name: String,
    max_agent_timeout_sec: f64,
    max_test_timeout_sec: f64,
    run_tests_in_same_shell: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            parser_name: "pytest".into(),
            max_agent_timeout_sec: 360.0,
            max_test_timeout_sec: 60.0,
            run_tests_in_same_shell: false,
        }
    }
}

pub(super) fn read(folder: TaskFolder, text: &str, spec: &Spec) -> Result<Definition> {
    let settings: Settings = serde_saphyr::from_str(text)
        .map_err(|cause| invalid_input(escaped(cause.to_string().lines().next().unwrap_or_default())))?;
    if settings.parser_name != "pytest" {
        return Err(unsupported(&format!("the `parser_name` {:?}", settings.parser_name)));
    }
    Ok(Definition {
        environment: environment(&folder, spec)?,
        setup: Vec::new(),
        health_check: None,
        solution: solution(&folder, &settings)?,
        tests: tests(&folder, &settings)?,
        folder,
    })
}

fn environment(folder: &TaskFolder, spec: &Spec) -> Result<Environment> {
    let compose_file = folder.find_file("", &COMPOSE_FILES)?;
    let default_services = match compose_file {
        Some(_) => json!({}),
        None => {
            folder.require_file("", &["Dockerfile"])?;
            json!({"client": {"build": ".", "command": IDLE_COMMAND}})
        }
    };
    let variables = [
        ("T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME", MAIN_CONTAINER),
        ("T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME", "localhost/task__client"),
        ("T_BENCH_TASK_DOCKER_NAME_PREFIX", "task"),
        ("T_BENCH_CONTAINER_LOGS_PATH", "/logs"),
        ("T_BENCH_CONTAINER_AGENT_LOGS_PATH", "/agent-logs"),
        ("T_BENCH_TEST_DIR", TESTS_FOLDER),
    ];
    Ok(Environment {
        project_folder: folder.path.clone(),
        default_services,
        compose_file,
        variables: variables
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .into(),
        log_variables: &["T_BENCH_TASK_LOGS_PATH", "T_BENCH_TASK_AGENT_LOGS_PATH"],
        main_service: "client".into(),
        network: spec.get_network(),
        start_timeout: START_TIMEOUT,
    })
}

fn solution(folder: &TaskFolder, settings: &Settings) -> Result<Stage> {
    const GUEST_PATH: &str = "/oracle/solution.sh";
    const LOG: &str = "/tmp/.sandkit-solution.log";
    if folder.find_file("", &["solution.sh"])?.is_none() && folder.find_file("", &["solution.yaml"])?.is_some() {
        return Err(unsupported("a solution.yaml, which types keys into a terminal,"));
    }
    let from = folder.require_file("", &["solution.sh"])?;
    read_script_head(&from)?;
    Ok(Stage {
        uploads: vec![Upload::Copy { from, to: GUEST_PATH }],
        log: LOG.into(),
        script: Script {
            line: line_for(GUEST_PATH, LOG),
            user: None,
            env: BTreeMap::new(),
            timeout: seconds("max_agent_timeout_sec", settings.max_agent_timeout_sec)?,
        },
    })
}

fn tests(folder: &TaskFolder, settings: &Settings) -> Result<Stage> {
    const GUEST_PATH: &str = "/tests/run-tests.sh";
    const LOG: &str = "/tmp/.sandkit-tests.log";
    let from = folder.require_file("", &["run-tests.sh"])?;
    read_script_head(&from)?;
    let mut uploads = vec![Upload::Copy { from, to: GUEST_PATH }];
    if let Some(from) = folder.find_folder("tests")? {
        uploads.push(Upload::Copy { from, to: TESTS_FOLDER });
    }
    Ok(Stage {
        uploads,
        log: LOG.into(),
        script: Script {
            line: line_for(GUEST_PATH, LOG),
            user: (!settings.run_tests_in_same_shell).then(|| "root".into()),
            env: [("TEST_DIR".into(), TESTS_FOLDER.into())].into(),
            timeout: seconds("max_test_timeout_sec", settings.max_test_timeout_sec)?,
        },
    })
}

/// Terminal-Bench types its commands into a login shell, so a task may rely on what `.profile` and `.bashrc` set.
///
/// Debian's profile resets `PATH`, so the image's is added again. The inner redirection drops the shell's complaints
/// about having no terminal.
fn line_for(script: &str, log: &str) -> String {
    let shell = format!("IMAGE_PATH=$PATH bash -lic 'PATH=$PATH:$IMAGE_PATH exec bash {script} >|{log} 2>&1'");
    format!("{}; rm -f {log}; exit $code", logged(&shell, log))
}
