//! `doctor`: says which backends work on this host, and what each can do.

use sandkit::{Backend, Capability, Error, ErrorKind, Result};
use serde_json::{Value, json};

use crate::args::Format;
use crate::backends::{self, BackendChoice};
use crate::print;

struct Diagnosis<'a> {
    name: &'a str,
    /// The opened backend, or the reason why it is not usable.
    backend: Result<Backend>,
}

/// Exits with 1 if the chosen backend is not usable. For `auto`, exits with 1 if no backend can run native programs.
pub(crate) async fn doctor(choice: &BackendChoice, format: &Format) -> Result<u8> {
    let registry = sandkit::registry();
    let candidates = match choice.named() {
        Some(named) => vec![named],
        None => registry.names().collect(),
    };
    let mut diagnoses = Vec::new();
    for name_and_settings in candidates {
        match open_and_probe(name_and_settings).await {
            Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
            backend => diagnoses.push(Diagnosis {
                name: backends::name_of(name_and_settings),
                backend,
            }),
        }
    }

    if format.json {
        print::line(diagnoses.iter().map(Diagnosis::to_json).collect::<Value>())?;
    } else {
        let paragraphs: Vec<_> = diagnoses.iter().map(Diagnosis::to_text).collect();
        print::line(paragraphs.join("\n\n"))?;
    }

    let is_healthy = diagnoses
        .iter()
        .filter_map(|diagnosis| diagnosis.backend.as_ref().ok())
        .any(|backend| choice.named().is_some() || backend.capabilities().supports(Capability::NativePrograms));
    Ok(if is_healthy { 0 } else { 1 })
}

async fn open_and_probe(name_and_settings: &str) -> Result<Backend> {
    let backend = backends::open(name_and_settings).await?;
    backend.probe().await?;
    Ok(backend)
}

impl Diagnosis<'_> {
    fn to_json(&self) -> Value {
        let backend = self.backend.as_ref().ok();
        let error = self.backend.as_ref().err();
        let absent = backend.map(|backend| {
            let names_and_fixes = absent_capabilities(backend).map(|(capability, fix)| (capability.name(), fix));
            names_and_fixes.collect::<Value>()
        });
        json!({
            "backend": self.name,
            "usable": backend.is_some(),
            "reason": error.map(Error::message),
            "fix": error.and_then(Error::fix),
            "isolation": backend.map(Backend::isolation),
            "details": backend.map(Backend::details),
            "capabilities": backend.map(capability_names),
            "absent": absent,
            "caveats": backend.map(Backend::caveats),
        })
    }

    fn to_text(&self) -> String {
        let mut lines = Vec::new();
        match &self.backend {
            Ok(backend) => {
                lines.push(format!("{}: usable", self.name));
                for (key, value) in backend.details() {
                    lines.push(format!("{key}: {value}"));
                }
                lines.push(format!("isolation: {}", backend.isolation()));
                lines.push(format!("can: {}", capability_names(backend).join(", ")));
                for (capability, fix) in absent_capabilities(backend) {
                    lines.push(match fix {
                        Some(fix) => format!("cannot: {capability} ({fix})"),
                        None => format!("cannot: {capability}"),
                    });
                }
                lines.extend(backend.caveats().iter().map(|caveat| format!("caveat {caveat}")));
            }
            Err(error) => {
                lines.push(format!("{}: not usable", self.name));
                lines.push(format!("why: {}", error.message()));
                if let Some(fix) = error.fix() {
                    lines.push(format!("fix: {fix}"));
                }
            }
        }
        lines.join("\n  ")
    }
}

/// Each capability that `backend` lacks, with the way to get that capability if there is one.
fn absent_capabilities(backend: &Backend) -> impl Iterator<Item = (Capability, Option<&str>)> {
    let capabilities = backend.capabilities();
    Capability::all()
        .filter(|capability| !capabilities.supports(*capability))
        .map(|capability| (capability, capabilities.fix_for(capability)))
}

fn capability_names(backend: &Backend) -> Vec<&'static str> {
    backend.capabilities().iter().map(Capability::name).collect()
}
