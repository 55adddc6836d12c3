//! `doctor`.

use sandkit::{Backend, Capability, ErrorKind, Result};
use serde_json::{Value, json};

use crate::args::Format;
use crate::lifecycle::Choice;
use crate::print;

/// Exits with 1 when the backend named is not usable, or with none named, when none can run native programs.
pub(crate) async fn doctor(choice: &Choice, format: &Format) -> Result<u8> {
    let registry = sandkit::registry();
    let names: Vec<_> = choice
        .named()
        .map_or_else(|| registry.names().collect(), |named| vec![named]);
    let mut findings = Vec::new();
    for name in names {
        let examined = async {
            let backend = registry.open(name).await?;
            backend.probe().await.map(|()| backend)
        };
        match examined.await {
            Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
            finding => findings.push((name.split('?').next().unwrap_or(name), finding)),
        }
    }
    if format.json {
        print::line(
            findings
                .iter()
                .map(|(name, finding)| as_json(name, finding))
                .collect::<Value>(),
        )?;
    } else {
        print::line(
            findings
                .iter()
                .map(|(name, finding)| as_text(name, finding))
                .collect::<Vec<_>>()
                .join("\n\n"),
        )?;
    }
    let counts =
        |backend: &Backend| choice.named().is_some() || backend.capabilities().supports(Capability::NativePrograms);
    Ok((!findings.iter().any(|(_, finding)| finding.as_ref().is_ok_and(counts))).into())
}

fn absent(backend: &Backend) -> impl Iterator<Item = (Capability, Option<&str>)> {
    let capabilities = backend.capabilities();
    Capability::all()
        .filter(|capability| !capabilities.supports(*capability))
        .map(|capability| (capability, capabilities.fix_for(capability)))
}

fn present(backend: &Backend) -> Vec<&'static str> {
    backend.capabilities().iter().map(Capability::name).collect()
}

fn as_json(name: &str, finding: &Result<Backend>) -> Value {
    let (backend, error) = (finding.as_ref().ok(), finding.as_ref().err());
    json!({
        "backend": name,
        "usable": backend.is_some(),
        "reason": error.map(sandkit::Error::message),
        "fix": error.and_then(sandkit::Error::fix),
        "isolation": backend.map(Backend::isolation),
        "details": backend.map(Backend::details),
        "capabilities": backend.map(present),
        "absent": backend.map(|backend| absent(backend).map(|(capability, fix)| (capability.name(), fix)).collect::<Value>()),
    })
}

fn as_text(name: &str, finding: &Result<Backend>) -> String {
    let mut lines = vec![format!(
        "{name}: {}",
        if finding.is_ok() { "usable" } else { "not usable" }
    )];
    match finding {
        Ok(backend) => {
            lines.extend(backend.details().iter().map(|(key, value)| format!("{key}: {value}")));
            lines.push(format!("isolation: {}", backend.isolation()));
            lines.push(format!("can: {}", present(backend).join(", ")));
            lines.extend(absent(backend).map(|(capability, fix)| match fix {
                Some(fix) => format!("cannot: {capability} ({fix})"),
                None => format!("cannot: {capability}"),
            }));
        }
        Err(error) => {
            lines.push(format!("why: {}", error.message()));
            lines.extend(error.fix().map(|fix| format!("fix: {fix}")));
        }
    }
    lines.join("\n  ")
}
