//! Reads the operator's pod template, and merges sandkit's own fields into it.

use sandkit_core::internal::read_text;
use sandkit_core::{ByteSize, Error, ErrorKind, Result};
use serde_json::{Map, Value};

use crate::names::{DESCRIBE_CONTAINER, INSTALL_CONTAINER, SANDBOX_CONTAINER};

const MAX_TEMPLATE_SIZE: ByteSize = ByteSize::mib(1);
const POD_FIELDS: [&str; 4] = ["apiVersion", "kind", "metadata", "spec"];
/// In these lists, entries that have the same `name` are merged.
const LISTS_KEYED_BY_NAME: [&str; 5] = [
    "containers",
    "initContainers",
    "volumes",
    "volumeMounts",
    "imagePullSecrets",
];

/// Reads and validates the template at `path`. Blocks.
pub(crate) fn read(path: &str) -> Result<Value> {
    let invalid = |reason: &str| {
        Error::new(ErrorKind::InvalidInput, format!("the pod template {path}: {reason}"))
            .with_fix("write a pod's `metadata` and `spec`, as YAML or JSON")
    };
    let text = read_text(path.as_ref(), MAX_TEMPLATE_SIZE)
        .map_err(|error| invalid(error.message().trim_start_matches(&format!("{path}: "))))?;
    let template: Value =
        serde_saphyr::from_str(&text).map_err(|cause| invalid(cause.to_string().lines().next().unwrap_or_default()))?;
    validate(&template).map_err(|reason| invalid(&reason))?;
    Ok(template)
}

fn validate(template: &Value) -> Result<(), String> {
    let fields = template.as_object().ok_or("it is not a mapping")?;
    if let Some(key) = fields.keys().find(|key| !POD_FIELDS.contains(&key.as_str())) {
        return Err(format!("`{key}` is no part of a pod"));
    }
    let spec = &template["spec"];
    if !matches!(spec["securityContext"], Value::Null | Value::Object(_)) {
        return Err("`spec.securityContext` is not a mapping".into());
    }
    let find_container = |list: &str, name: &str| spec[list].as_array()?.iter().find(|entry| entry["name"] == name);
    for name in [INSTALL_CONTAINER, DESCRIBE_CONTAINER] {
        if find_container("initContainers", name).is_some() {
            return Err("sandkit's init containers cannot be changed; they get the resources of `sandbox`".into());
        }
    }
    if let Some(sandbox) = find_container("containers", SANDBOX_CONTAINER) {
        for field in ["args", "workingDir"] {
            if !sandbox[field].is_null() {
                return Err(format!("`{field}` would have no effect on the container `sandbox`"));
            }
        }
    }
    Ok(())
}

/// Whether the template itself sets the `ephemeral-storage` of the sandbox's container.
pub(crate) fn limits_disk(template: &Value) -> bool {
    let mut containers = template["spec"]["containers"].as_array().into_iter().flatten();
    let sandbox = containers.find(|container| container["name"] == SANDBOX_CONTAINER);
    sandbox.is_some_and(|sandbox| {
        let mut kinds = ["limits", "requests"].into_iter();
        kinds.any(|kind| !sandbox["resources"][kind]["ephemeral-storage"].is_null())
    })
}

/// Merges `overlay` into `template`. Null fields of `overlay` are skipped.
///
/// A field that the two set to different values is refused, so that neither value is silently ignored.
/// The exception is a container's `resources`, where a spec's limits replace the template's.
pub(crate) fn merge(template: &mut Value, overlay: Value) -> Result<()> {
    merge_at(template, overlay, "").map_err(|Conflict { path }| {
        let path = path.strip_prefix('.').unwrap_or(&path);
        let message = format!("`{path}` is set by the pod template or a setting, and this sandbox needs another value");
        Error::new(ErrorKind::InvalidInput, message).with_fix("leave it out")
    })
}

struct Conflict {
    path: String,
}

/// `path` leads to `base`, as in `.spec.containers.sandbox`.
fn merge_at(base: &mut Value, overlay: Value, path: &str) -> Result<(), Conflict> {
    let field = path.rsplit('.').next().unwrap_or_default();
    let is_keyed_by_name = LISTS_KEYED_BY_NAME.contains(&field);
    // Merging into an empty value, instead of copying the overlay, leaves the overlay's null fields out.
    if base.is_null() && overlay.is_object() {
        *base = Value::Object(Map::new());
    } else if base.is_null() && overlay.is_array() && is_keyed_by_name {
        *base = Value::Array(Vec::new());
    }
    match (base, overlay) {
        (_, Value::Null) => {}
        (Value::Object(fields), Value::Object(new_fields)) => {
            for (key, value) in new_fields.into_iter().filter(|(_, value)| !value.is_null()) {
                let path = format!("{path}.{key}");
                merge_at(fields.entry(key).or_insert(Value::Null), value, &path)?;
            }
        }
        (Value::Array(entries), Value::Array(new_entries)) if is_keyed_by_name => {
            for new_entry in new_entries {
                merge_named_entry(entries, new_entry, path)?;
            }
        }
        (Value::Array(entries), Value::Array(new_entries)) if field == "tolerations" => entries.extend(new_entries),
        (base, overlay) if base.is_null() || *base == overlay || path.contains(".resources.") => *base = overlay,
        _ => return Err(Conflict { path: path.into() }),
    }
    Ok(())
}

/// Merges `new_entry` into the entry of the same name, or appends it.
fn merge_named_entry(entries: &mut Vec<Value>, new_entry: Value, list_path: &str) -> Result<(), Conflict> {
    let name = &new_entry["name"];
    let index = match entries.iter().position(|entry| entry["name"] == *name) {
        Some(index) => index,
        None => {
            entries.push(Value::Null);
            entries.len() - 1
        }
    };
    let path = format!("{list_path}.{}", name.as_str().unwrap_or_default());
    merge_at(&mut entries[index], new_entry, &path)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn containers_merge_by_name_and_limits_are_replaced() {
        let mut pod = json!({"containers": [{"name": "a", "tty": true, "resources": {"cpu": 1}}], "tolerations": [1]});
        let containers = json!([{"name": "a", "resources": {"cpu": 2}}, {"name": "b", "image": null}]);
        merge(&mut pod, json!({"containers": containers, "tolerations": [2]})).unwrap();
        let containers = json!([{"name": "a", "tty": true, "resources": {"cpu": 2}}, {"name": "b"}]);
        assert_eq!(pod, json!({"containers": containers, "tolerations": [1, 2]}));
    }

    #[test]
    fn a_conflict_is_refused_with_its_path() {
        let mut pod = json!({"spec": {"hostPID": true}});
        let error = merge(&mut pod, json!({"spec": {"hostPID": false}})).unwrap_err();
        assert!(error.message().starts_with("`spec.hostPID`"), "{error}");
    }
}
