//! Builds a Dockerfile.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sandkit::build::{Build, BuildEvent};
use sandkit::{Backend, ByteSize, Bytes, Result};
use serde::Deserialize;

use crate::arguments::Data;
use crate::settings::{SecretSettings, network_of, parse};
use crate::stream::{Reporter, Stream};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    context: PathBuf,
    name: Option<String>,
    file: Option<PathBuf>,
    args: BTreeMap<String, String>,
    labels: BTreeMap<String, String>,
    target: Option<String>,
    no_cache: bool,
    network: Option<String>,
    allow: Vec<String>,
    secrets: Vec<SecretSettings>,
    memory: Option<ByteSize>,
    cpus: Option<f64>,
    disk: Option<ByteSize>,
}

/// Streams the build's log as [`report`] does, and then its `BuildReport`.
pub(crate) fn start(backend: Backend, json: &str, mounted_secrets: BTreeMap<String, Data>) -> Result<Stream> {
    let settings: Settings = parse(json)?;
    let mut build = Build::new(settings.context).network(network_of(settings.network.as_deref(), settings.allow)?);
    build = settings.file.into_iter().fold(build, Build::file);
    build = settings.target.into_iter().fold(build, Build::target);
    build = settings.memory.into_iter().fold(build, Build::memory);
    build = settings.cpus.into_iter().fold(build, Build::cpus);
    build = settings.disk.into_iter().fold(build, Build::disk);
    for (name, value) in settings.args {
        build = build.arg(name, value);
    }
    for (key, value) in settings.labels {
        build = build.label(key, value);
    }
    for secret in settings.secrets {
        build = build.secret(secret.into_secret()?);
    }
    for (id, Data(content)) in mounted_secrets {
        build = build.mounted_secret(id, content);
    }
    if settings.no_cache {
        build = build.no_cache();
    }
    Stream::reporting(|reporter| async move {
        let build = build.on_event(move |event| report(&reporter, event));
        match settings.name {
            Some(name) => build.run(&backend, &name).await,
            None => build.run_unnamed(&backend).await,
        }
    })
}

/// Reports the steps and their output as bytes, and a notice as text.
pub(crate) fn report(reporter: &Reporter, event: BuildEvent<'_>) {
    match event {
        BuildEvent::Step {
            number,
            total,
            text,
            is_cached,
            ..
        } => {
            let remark = if is_cached { " (cached)" } else { "" };
            reporter.report(Bytes::from(format!("[{number}/{total}] {text}{remark}\n")));
        }
        BuildEvent::Output(data) => reporter.report(Bytes::copy_from_slice(data)),
        BuildEvent::Notice(text) => reporter.report(text.to_owned()),
        _ => {}
    }
}
