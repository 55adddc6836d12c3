//! Turns a spec into a pod.

use std::collections::BTreeMap;
use std::time::SystemTime;

use sandkit_core::{Error, ErrorKind, Result, Spec};
use sandkit_host::{ROOT_CAPABILITIES, shared_memory};
use sandkit_protocol::pod::UNCLAIMED_FOR;
use serde_json::{Value, json};

use crate::settings::Seal;
use crate::view::{DESCRIBE, INSTALL, MANAGED, SANDBOX, SEAL, millis, note};
use crate::{Cluster, template};

/// On the container's own `/dev`, so that it is no change to the image.
const FOLDER: &str = "/dev/.sandkit";
pub(crate) const PROGRAM: &str = "/dev/.sandkit/sandkit";

pub(crate) fn pod(cluster: &Cluster, name: &str, image: &str, spec: &Spec, seal: Seal) -> Result<Value> {
    let Cluster { config, agent, .. } = cluster;
    if let Some(key) = spec.get_labels().keys().find(|key| *key == MANAGED.0) {
        return Err(Error::new(
            ErrorKind::InvalidInput,
            format!("the label `{key}` is sandkit's own on Kubernetes"),
        ));
    }
    let labels = spec
        .get_labels()
        .iter()
        .map(|(key, value)| (key.as_str(), value.as_str()));
    let labels: BTreeMap<_, _> = labels
        .filter(|(key, value)| is_label(key, value))
        .chain([MANAGED, (SEAL, seal.name())])
        .collect();

    let (size, patience) = (agent.program.len(), UNCLAIMED_FOR.as_secs());
    let mut script = format!(
        "timeout {patience} head -c {size} >{PROGRAM}
[ $(wc -c <{PROGRAM}) = {size} ] || {{ echo 'the agent did not arrive' >&2; exit 1; }}
chmod 555 {PROGRAM}"
    );
    if seal == Seal::Down {
        script += &format!("\n{PROGRAM} offline");
    }
    let net_admin = (seal == Seal::Down).then_some("NET_ADMIN");
    let mut install = container(INSTALL, &config.init_image, &["sh", "-ec", &script], net_admin);
    (
        install["stdin"],
        install["stdinOnce"],
        install["volumeMounts"][0]["readOnly"],
    ) = (json!(true), json!(true), json!(false));

    let mut describe = container(DESCRIBE, image, &[PROGRAM, "describe"], []);
    if spec.get_user().is_none() {
        describe["securityContext"]["runAsUser"].take();
        describe["securityContext"]["runAsGroup"].take();
    }
    let first = if leaves_to_image(spec) {
        json!([install, describe])
    } else {
        json!([install])
    };

    let escalation = spec.allows_privilege_escalation();
    // The agent keeps SETPCAP from commands. Without AUDIT_WRITE, sudo complains on every run.
    let capabilities = ROOT_CAPABILITIES
        .into_iter()
        .chain(["SETPCAP"])
        .chain(escalation.then_some("AUDIT_WRITE"));
    let mut sandbox = container(SANDBOX, image, &[PROGRAM, "tethered"], capabilities);
    sandbox["securityContext"]["allowPrivilegeEscalation"] = escalation.into();
    let shared = json!({"name": "sandkit-shm", "mountPath": "/dev/shm"});
    sandbox["volumeMounts"] = json!([sandbox["volumeMounts"][0], shared]);
    let limits = spec.get_limits();
    let resources = json!({
        "memory": limits.memory.map(|limit| limit.as_u64().to_string()),
        "cpu": limits.cpus.map(|cores| format!("{}m", (cores * 1000.0).round())),
    });
    sandbox["resources"] = json!({"limits": resources, "requests": resources});

    let mut pod = config.template.clone();
    template::merge(&mut pod, json!({"spec": {"nodeSelector": config.node_selector}}))?;
    let ours = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": cluster.api.namespace,
            "labels": labels,
            "annotations": {note::START_BY: millis(SystemTime::now() + config.start_timeout)},
        },
        "spec": {
            "restartPolicy": "Never",
            "activeDeadlineSeconds": (config.start_timeout + config.max_lifetime).as_secs() + 1,
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "hostNetwork": false,
            "hostPID": false,
            "hostIPC": false,
            "shareProcessNamespace": false,
            "hostname": "sandbox",
            "runtimeClassName": config.runtime_class,
            "nodeSelector": {"kubernetes.io/os": "linux", "kubernetes.io/arch": agent.architecture},
            "tolerations": config.tolerations,
            "imagePullSecrets": config.pull_secrets.iter().map(|name| json!({"name": name})).collect::<Value>(),
            "initContainers": first,
            "containers": [sandbox],
            "volumes": [
                {"name": "sandkit", "emptyDir": {}},
                {"name": "sandkit-shm", "emptyDir": {"medium": "Memory", "sizeLimit": shared_memory(spec).to_string()}},
            ],
        },
    });
    template::merge(&mut pod, ours)?;
    Ok(completed(pod))
}

pub(crate) fn leaves_to_image(spec: &Spec) -> bool {
    spec.get_user().is_none() || spec.get_workdir().is_none()
}

fn container<'a>(name: &str, image: &str, argv: &[&str], capabilities: impl IntoIterator<Item = &'a str>) -> Value {
    json!({
        "name": name,
        "image": image,
        "command": argv,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "sandkit", "mountPath": FOLDER, "readOnly": true}],
        "securityContext": {
            // The agent applies the image's user to each command itself.
            "runAsUser": 0,
            "runAsGroup": 0,
            "privileged": false,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"], "add": capabilities.into_iter().collect::<Value>()},
        },
    })
}

/// Adds the defaults that a template may replace.
fn completed(mut pod: Value) -> Value {
    let default = |place: &mut Value, usual: Value| {
        if place.is_null() {
            *place = usual;
        }
    };
    let spec = &mut pod["spec"];
    default(
        &mut spec["securityContext"]["seccompProfile"],
        json!({"type": "RuntimeDefault"}),
    );
    let mut shared = json!({});
    for list in ["containers", "initContainers"] {
        let is_ours = |container: &&mut Value| {
            [SANDBOX, INSTALL, DESCRIBE]
                .iter()
                .any(|name| container["name"] == *name)
        };
        for container in spec[list].as_array_mut().into_iter().flatten().filter(is_ours) {
            // A quota wants resources on every container. A pod is charged only for its largest init container.
            for field in ["resources", "imagePullPolicy"] {
                default(&mut shared[field], container[field].clone());
                default(&mut container[field], shared[field].clone());
            }
            default(&mut container["imagePullPolicy"], json!("IfNotPresent"));
        }
    }
    pod
}

/// Whether Kubernetes can hold it.
pub(crate) fn is_label(key: &str, value: &str) -> bool {
    let is_word = |word: &str, most: usize, inner: fn(char) -> bool| {
        let is_edge = |letter: char| letter.is_ascii_alphanumeric();
        word.len() <= most && word.starts_with(is_edge) && word.ends_with(is_edge) && word.chars().all(inner)
    };
    let is_name = |name: &str| {
        is_word(name, 63, |letter| {
            letter.is_ascii_alphanumeric() || "-_.".contains(letter)
        })
    };
    let is_domain = |domain: &str| {
        let is_part = |part| is_word(part, 63, |letter| matches!(letter, 'a'..='z' | '0'..='9' | '-'));
        domain.len() <= 253 && domain.split('.').all(is_part)
    };
    let is_key = key
        .split_once('/')
        .map_or_else(|| is_name(key), |(domain, name)| is_domain(domain) && is_name(name));
    is_key && (value.is_empty() || is_name(value))
}
