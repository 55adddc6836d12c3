//! Reads a task in Harbor's layout: `task.toml`, `environment`, `solution/solve.sh` and `tests/test.sh`.

mod settings;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use sandkit_core::internal::escaped;
use sandkit_core::{HealthCheck, Network, Result, Spec};
use serde_json::json;
use settings::{EnvironmentSettings, HealthSettings, NetworkMode, Settings, User};

use super::definition::{
    COMPOSE_FILES, Definition, Environment, IDLE_COMMAND, Script, Stage, Upload, logged, read_script_head, seconds,
};
use super::find::TaskFolder;
use crate::invalid_input;

const DEFAULT_TIMEOUT_SECONDS: f64 = 600.0;
/// Harbor itself sets no limit.
const DEFAULT_AGENT_TIMEOUT_SECONDS: f64 = 1800.0;
const AGENT_LOGS: &str = "/logs/agent";
const VERIFIER_LOGS: &str = "/logs/verifier";
const ARTIFACTS: &str = "/logs/artifacts";
const MAX_REWARD_BYTES: usize = 65536;

pub(super) fn read(folder: TaskFolder, text: &str, spec: &Spec) -> Result<Definition> {
    let settings = Settings::parse(text)?;
    let environment = environment(&folder, &settings.environment, spec)?;
    let mut setup = Vec::from([AGENT_LOGS, VERIFIER_LOGS, ARTIFACTS].map(Upload::OpenFolder));
    let has_recipe = environment.compose_file.is_some() || folder.find_file("environment", &["Dockerfile"])?.is_some();
    if !has_recipe {
        setup.extend(folder.find_folder("environment")?.map(Upload::IntoWorkdir));
    }
    Ok(Definition {
        environment,
        setup,
        health_check: settings
            .environment
            .healthcheck
            .as_ref()
            .map(health_check)
            .transpose()?,
        solution: solution(&folder, &settings, spec)?,
        tests: tests(&folder, &settings, spec)?,
        folder,
    })
}

fn environment(folder: &TaskFolder, settings: &EnvironmentSettings, spec: &Spec) -> Result<Environment> {
    let compose_file = folder.find_file("environment", &COMPOSE_FILES)?;
    let task_variables = resolve_variables(&settings.env, spec)?;
    let mut main = json!({"command": IDLE_COMMAND, "environment": task_variables});
    match &settings.docker_image {
        Some(image) => main["image"] = json!(image),
        None if compose_file.is_some() && folder.find_file("environment", &["Dockerfile"])?.is_none() => {}
        None => {
            folder.require_file("environment", &["Dockerfile"])?;
            main["build"] = json!({"context": "."});
        }
    }
    let memory = settings
        .memory_mb
        .map(|size| format!("{size}M"))
        .or(settings.memory.clone());
    let cpus = settings.cpus.map(|cores| cores.to_string());
    for (key, value) in [
        ("mem_limit", &memory),
        ("cpus", &cpus),
        ("working_dir", &settings.workdir),
    ] {
        if let Some(value) = value {
            main[key] = json!(value);
        }
    }
    let variables = [
        ("CONTEXT_DIR", Some(".".into())),
        ("MAIN_IMAGE_NAME", Some("localhost/task__main".into())),
        ("PREBUILT_IMAGE_NAME", settings.docker_image.clone()),
        ("CPUS", cpus),
        ("MEMORY", memory),
        ("ENV_AGENT_LOGS_PATH", Some(AGENT_LOGS.into())),
        ("ENV_VERIFIER_LOGS_PATH", Some(VERIFIER_LOGS.into())),
        ("ENV_ARTIFACTS_PATH", Some(ARTIFACTS.into())),
    ];
    let variables = variables
        .into_iter()
        .filter_map(|(name, value)| Some((name.to_owned(), value?)));
    let build_timeout = settings.build_timeout_sec.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    Ok(Environment {
        project_folder: folder
            .find_folder("environment")?
            .unwrap_or_else(|| folder.path.clone()),
        default_services: json!({"main": main}),
        compose_file,
        variables: task_variables.into_iter().chain(variables).collect(),
        log_variables: &["HOST_AGENT_LOGS_PATH", "HOST_VERIFIER_LOGS_PATH", "HOST_ARTIFACTS_PATH"],
        main_service: "main".into(),
        network: narrowed_network(spec.get_network(), settings),
        start_timeout: seconds("build_timeout_sec", build_timeout)?,
    })
}

/// What both the user and the task allow. A task never widens the network.
fn narrowed_network(granted: Network, settings: &EnvironmentSettings) -> Network {
    let wanted = settings.allowed_hosts.iter().cloned();
    // A rule that is an address could open a private range, whereas a name leads only to public addresses.
    let is_name = |host: &String| host.parse::<IpAddr>().is_err() && !host.contains(['/', ':']);
    match (settings.network_mode(), granted) {
        (NetworkMode::Public, granted) => granted,
        (NetworkMode::Allowlist, Network::Allow(rules)) => Network::allow(wanted.filter(|host| rules.contains(host))),
        (NetworkMode::Allowlist, Network::Public | Network::Direct) => Network::allow(wanted.filter(is_name)),
        _ => Network::None,
    }
}

/// Gives each value of the form `${NAME}` or `${NAME:-DEFAULT}` the variable that the user has passed.
fn resolve_variables(written: &BTreeMap<String, String>, spec: &Spec) -> Result<BTreeMap<String, String>> {
    let resolve = |value: &str| {
        let Some(reference) = value.strip_prefix("${").and_then(|rest| rest.strip_suffix('}')) else {
            return Ok(value.to_owned());
        };
        let (name, default) = match reference.split_once(":-") {
            Some((name, default)) => (name, Some(default)),
            None => (reference, None),
        };
        let found = spec.get_env().get(name).map(String::as_str).or(default);
        found.map(String::from).ok_or_else(|| {
            invalid_input(format!("the task needs the variable {name:?}"))
                .with_fix(format!("pass it with --env {}=VALUE", escaped(name)))
        })
    };
    written
        .iter()
        .map(|(name, value)| Ok((name.clone(), resolve(value)?)))
        .collect()
}

fn health_check(settings: &HealthSettings) -> Result<(Script, HealthCheck)> {
    let mut timing = HealthCheck::default();
    timing.interval = Some(seconds("interval_sec", settings.interval_sec.unwrap_or(5.0))?);
    timing.retries = settings.retries;
    if settings.start_period_sec != 0.0 {
        timing.start_period = Some(seconds("start_period_sec", settings.start_period_sec)?);
    }
    let script = Script {
        // Harbor gives its commands to bash. A variable carries the text, so that nothing needs quoting.
        line: r#"exec "$(command -v bash || echo sh)" -c "$HEALTH_COMMAND""#.into(),
        user: None,
        env: [("HEALTH_COMMAND".into(), settings.command.clone())].into(),
        timeout: seconds("healthcheck.timeout_sec", settings.timeout_sec.unwrap_or(30.0))?,
    };
    Ok((script, timing))
}

fn solution(folder: &TaskFolder, settings: &Settings, spec: &Spec) -> Result<Stage> {
    const GUEST_PATH: &str = "/solution/solve.sh";
    let script = folder.require_file("solution", &["solve.sh"])?;
    let log = format!("{AGENT_LOGS}/oracle.txt");
    let run = logged(&command_for(&script, GUEST_PATH)?, &log);
    let mut env = BTreeMap::from([("DEBIAN_FRONTEND".into(), "noninteractive".into())]);
    env.extend(resolve_variables(&settings.solution.env, spec)?);
    Ok(Stage {
        uploads: vec![
            Upload::Copy {
                from: folder.confine(&folder.path.join("solution"))?,
                to: "/solution",
            },
            Upload::Program {
                from: script,
                to: GUEST_PATH,
            },
        ],
        log,
        script: Script {
            line: format!("{run}; exit $code"),
            user: settings.agent.user.as_ref().map(User::to_name),
            env,
            timeout: timeout("agent", settings.agent.timeout_sec, DEFAULT_AGENT_TIMEOUT_SECONDS)?,
        },
    })
}

/// The script prints the tests' output on stdout, and the reward on stderr.
fn tests(folder: &TaskFolder, settings: &Settings, spec: &Spec) -> Result<Stage> {
    const GUEST_PATH: &str = "/tests/test.sh";
    let script = folder.require_file("tests", &["test.sh"])?;
    let log = format!("{VERIFIER_LOGS}/test-stdout.txt");
    let run = logged(&command_for(&script, GUEST_PATH)?, &log);
    let rewards = format!("{VERIFIER_LOGS}/reward.json {VERIFIER_LOGS}/reward.txt");
    let print_reward =
        format!("for file in {rewards}; do [ -f $file ] && exec head -c {MAX_REWARD_BYTES} $file >&3; done");
    Ok(Stage {
        uploads: vec![
            Upload::Copy {
                from: folder.confine(&folder.path.join("tests"))?,
                to: "/tests",
            },
            Upload::Program {
                from: script,
                to: GUEST_PATH,
            },
        ],
        log,
        script: Script {
            // Descriptor 3 keeps stderr for the reward alone. A reward that the solution has left must not count.
            line: format!("exec 3>&2 2>&1; rm -f {rewards} || exit; {{ {run}; }} 3>&-; {print_reward}"),
            user: settings.verifier.user.as_ref().map(User::to_name),
            env: resolve_variables(&settings.verifier.env, spec)?,
            timeout: timeout("verifier", settings.verifier.timeout_sec, DEFAULT_TIMEOUT_SECONDS)?,
        },
    })
}

/// Harbor starts a script from bash, which runs one that has no `#!` line itself.
fn command_for(script: &Path, guest_path: &str) -> Result<String> {
    let has_interpreter = read_script_head(script)?.starts_with(b"#!");
    Ok(if has_interpreter {
        guest_path.into()
    } else {
        format!("bash {guest_path}")
    })
}

fn timeout(table: &str, written: Option<f64>, default: f64) -> Result<Duration> {
    seconds(&format!("{table}.timeout_sec"), written.unwrap_or(default))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_only_narrows_the_network() {
        let listed = "network_mode = 'allowlist'\nallowed_hosts = ['pypi.org', '127.0.0.1', '10.0.0.0/8']";
        for (granted, written, expected) in [
            (Network::None, "", Network::None),
            (Network::Public, "", Network::Public),
            (Network::Public, "allow_internet = false", Network::None),
            (Network::Public, "network_mode = 'no-network'", Network::None),
            (Network::None, listed, Network::None),
            (Network::Public, listed, Network::allow(["pypi.org"])),
            (
                Network::allow(["a.org", "127.0.0.1"]),
                listed,
                Network::allow(["127.0.0.1"]),
            ),
        ] {
            let settings = Settings::parse(&format!("[environment]\n{written}")).unwrap();
            assert_eq!(narrowed_network(granted, &settings.environment), expected, "{written}");
        }
    }
}
