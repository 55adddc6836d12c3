//! The operator's pod template, and laying sandkit's pod over it.

use sandkit_core::internal::read_text;
use sandkit_core::{ByteSize, Error, ErrorKind, Result};
use serde_json::{Map, Value};

use crate::view::{DESCRIBE, INSTALL, SANDBOX};

const MAX_SIZE: ByteSize = ByteSize::mib(1);
/// Lists whose entries with one name are one entry.
const BY_NAME: [&str; 5] = [
    "containers",
    "initContainers",
    "volumes",
    "volumeMounts",
    "imagePullSecrets",
];

/// Blocks.
pub(crate) fn read(file: &str) -> Result<Value> {
    let refusal = |why: &str| {
        Error::new(ErrorKind::InvalidInput, format!("the pod template {file}: {why}"))
            .with_fix("write a pod's `metadata` and `spec`, as YAML or JSON")
    };
    let text = read_text(file.as_ref(), MAX_SIZE)
        .map_err(|error| refusal(error.message().trim_start_matches(&format!("{file}: "))))?;
    let template: Value =
        serde_saphyr::from_str(&text).map_err(|cause| refusal(cause.to_string().lines().next().unwrap_or_default()))?;
    let keys = template
        .as_object()
        .ok_or_else(|| refusal("it is not a mapping"))?
        .keys();
    if let Some(key) = keys
        .into_iter()
        .find(|key| !["apiVersion", "kind", "metadata", "spec"].contains(&key.as_str()))
    {
        return Err(refusal(&format!("`{key}` is no part of a pod")));
    }
    if !matches!(template["spec"]["securityContext"], Value::Null | Value::Object(_)) {
        return Err(refusal("`spec.securityContext` is not a mapping"));
    }
    let entries = |list: &str| template["spec"][list].as_array().into_iter().flatten();
    if entries("initContainers").any(|container| container["name"] == INSTALL || container["name"] == DESCRIBE) {
        return Err(refusal(
            "sandkit's init containers cannot be changed; they get the resources of `sandbox`",
        ));
    }
    let sandbox = entries("containers").find(|container| container["name"] == SANDBOX);
    if let Some(field) = ["args", "workingDir"]
        .into_iter()
        .find(|field| sandbox.is_some_and(|found| !found[field].is_null()))
    {
        return Err(refusal(&format!(
            "`{field}` would have no effect on the container `sandbox`"
        )));
    }
    Ok(template)
}

/// A field that both set differently is refused, so that neither is ignored. But a spec's limits replace the template's.
pub(crate) fn merge(template: &mut Value, ours: Value) -> Result<()> {
    lay(template, ours, "").map_err(|path| {
        let message = format!(
            "`{}` is set by the pod template or a setting, and this sandbox needs another value",
            &path[1..]
        );
        Error::new(ErrorKind::InvalidInput, message).with_fix("leave it out")
    })
}

/// Fails with the path of the conflict.
fn lay(under: &mut Value, over: Value, path: &str) -> Result<(), String> {
    let field = path.rsplit('.').next().unwrap_or_default();
    if under.is_null() && over.is_object() {
        *under = Map::new().into();
    } else if under.is_null() && over.is_array() && BY_NAME.contains(&field) {
        *under = Value::Array(Vec::new());
    }
    match (under, over) {
        (_, Value::Null) => {}
        (Value::Object(fields), Value::Object(ours)) => {
            for (key, value) in ours.into_iter().filter(|(_, value)| !value.is_null()) {
                let path = format!("{path}.{key}");
                lay(fields.entry(key).or_insert(Value::Null), value, &path)?;
            }
        }
        (Value::Array(entries), Value::Array(ours)) if BY_NAME.contains(&field) => {
            for entry in ours {
                let index = entries
                    .iter()
                    .position(|other| other["name"] == entry["name"])
                    .unwrap_or(entries.len());
                entries.resize(entries.len().max(index + 1), Value::Null);
                let path = format!("{path}.{}", entry["name"].as_str().unwrap_or_default());
                lay(&mut entries[index], entry, &path)?;
            }
        }
        (Value::Array(entries), Value::Array(ours)) if field == "tolerations" => entries.extend(ours),
        (under, over) if under.is_null() || *under == over || path.contains(".resources.") => *under = over,
        _ => return Err(path.into()),
    }
    Ok(())
}
