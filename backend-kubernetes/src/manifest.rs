//! Builds a pod's manifest from a spec, the backend's settings and the operator's template.

use std::collections::BTreeMap;
use std::time::SystemTime;

use sandkit_core::{Error, ErrorKind, Result, Spec, Tmpfs};
use sandkit_host::{root_linux_capabilities, shared_memory_size};
use sandkit_protocol::Role;
use sandkit_protocol::config::DEFAULT_HOSTNAME;
use sandkit_protocol::pod::OWNER_CONNECT_TIMEOUT;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::image_defaults::DefaultsSource;
use crate::names::{
    DESCRIBE_CONTAINER, GROUP_LABEL, INSTALL_CONTAINER, MANAGED_BY_LABEL, MANAGED_BY_VALUE, NETWORK_MODE_LABEL,
    PROGRAM_FOLDER, PROGRAM_PATH, SANDBOX_CONTAINER, annotation, encode_time, is_valid_label,
};
use crate::pod_status::{EXIT_NETWORK_STILL_UP, EXIT_UPLOAD_INCOMPLETE};
use crate::settings::NetworkMode;
use crate::template;

const PROGRAM_VOLUME: &str = "sandkit";
const SHARED_MEMORY_VOLUME: &str = "sandkit-shm";
/// Karpenter moves pods to empty a node, and a sandbox cannot be moved. Cluster Autoscaler spares a bare pod unasked.
const NO_CONSOLIDATION_ANNOTATION: &str = "karpenter.sh/do-not-disrupt";
/// The part of the metadata, the key and the value that keep a pod out of each service mesh.
const MESH_OPT_OUTS: [(&str, &str, &str); 5] = [
    ("labels", "sidecar.istio.io/inject", "false"),
    ("labels", "istio.io/dataplane-mode", "none"),
    ("labels", "kuma.io/sidecar-injection", "disabled"),
    ("annotations", "linkerd.io/inject", "disabled"),
    ("annotations", "consul.hashicorp.com/connect-inject", "false"),
];

pub(crate) fn build(
    cluster: &Cluster,
    name: &str,
    image: &str,
    spec: &Spec,
    network_mode: NetworkMode,
    needs_link: bool,
    defaults_source: DefaultsSource,
) -> Result<Value> {
    let Cluster { config, agent, .. } = cluster;
    let labels = pod_labels(spec, network_mode)?;
    let mut init_containers = vec![install_container_spec(
        &config.init_image,
        agent.size(),
        network_mode,
        needs_link,
    )];
    if defaults_source == DefaultsSource::DescribeContainer {
        init_containers.push(describe_container_spec(image, spec));
    }
    let pull_secrets: Value = config.pull_secrets.iter().map(|name| json!({"name": name})).collect();
    let shared_memory_size = shared_memory_size(spec).to_string();
    let mut own_fields = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": cluster.api.namespace,
            "labels": labels,
            "annotations": {annotation::START_DEADLINE: encode_time(SystemTime::now() + config.start_timeout)},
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
            "hostname": pod_hostname(spec)?,
            "runtimeClassName": config.runtime_class,
            "nodeSelector": {"kubernetes.io/os": "linux", "kubernetes.io/arch": agent.architecture},
            "tolerations": config.tolerations,
            "imagePullSecrets": pull_secrets,
            "initContainers": init_containers,
            "containers": [sandbox_container(image, spec, network_mode)],
            "volumes": [
                {"name": PROGRAM_VOLUME, "emptyDir": {}},
                {"name": SHARED_MEMORY_VOLUME, "emptyDir": {"medium": "Memory", "sizeLimit": shared_memory_size}},
            ],
        },
    });
    add_tmpfs_mounts(&mut own_fields["spec"], spec)?;

    let mut pod = config.template.clone();
    template::merge(&mut pod, json!({"spec": {"nodeSelector": config.node_selector}}))?;
    template::merge(&mut pod, own_fields)?;
    add_defaults(&mut pod["spec"]);
    add_default_metadata(&mut pod["metadata"], network_mode);
    if defaults_source == DefaultsSource::SandboxContainer && spec.get_user().is_none() {
        // This follows the merge, which refuses a template that gives the container another user than root.
        containers_named(&mut pod["spec"]["containers"], &[SANDBOX_CONTAINER]).for_each(run_as_image_user);
    }
    Ok(pod)
}

/// The parts of `spec` that no pod can have.
pub(crate) fn refusals(spec: &Spec) -> impl Iterator<Item = Error> {
    let refusals = [
        pod_labels(spec, NetworkMode::InterfacesDown).err(),
        pod_hostname(spec).err(),
        add_tmpfs_mounts(&mut json!({"containers": [{}]}), spec).err(),
    ];
    refusals.into_iter().flatten()
}

/// To learn the image's user, a container must run as that user.
fn run_as_image_user(container: &mut Value) {
    if let Some(security_context) = container["securityContext"].as_object_mut() {
        security_context.remove("runAsUser");
        security_context.remove("runAsGroup");
    }
}

/// Adds a volume in memory for each of the spec's mounts, which can only be of that kind.
fn add_tmpfs_mounts(pod_spec: &mut Value, spec: &Spec) -> Result<()> {
    for (index, mount) in spec.get_mounts().iter().enumerate() {
        let Some(tmpfs) = mount.get_tmpfs() else { continue };
        let (Some(target), true) = (mount.guest().to_str(), tmpfs.get_mode() == Tmpfs::new().get_mode()) else {
            let message = "on Kubernetes, a tmpfs has the `mode` 1777 and a path that is UTF-8";
            return Err(Error::new(ErrorKind::Unsupported, message).with_path(mount.guest()));
        };
        let name = format!("sandkit-tmpfs-{index}");
        let size = tmpfs.get_size().map(|size| size.as_u64().to_string());
        push(
            &mut pod_spec["volumes"],
            json!({"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": size}}),
        );
        push(
            &mut pod_spec["containers"][0]["volumeMounts"],
            json!({"name": name, "mountPath": target}),
        );
    }
    Ok(())
}

fn push(list: &mut Value, item: Value) {
    if let Value::Array(items) = list {
        items.push(item);
    }
}

fn pod_hostname(spec: &Spec) -> Result<&str> {
    match spec.get_hostname() {
        Some(name) if name.contains('_') => {
            let message = format!("Kubernetes cannot give a pod the `hostname` {name}, which has an underscore");
            Err(Error::new(ErrorKind::Unsupported, message).with_fix("use `-`"))
        }
        name => Ok(name.unwrap_or(DEFAULT_HOSTNAME)),
    }
}

/// sandkit's own labels, and the spec's labels that are valid in Kubernetes. The descriptor keeps all of the spec's
/// labels.
fn pod_labels(spec: &Spec, network_mode: NetworkMode) -> Result<BTreeMap<&str, &str>> {
    let mut labels = BTreeMap::new();
    for (key, value) in spec.get_labels() {
        if key == MANAGED_BY_LABEL {
            let message = format!("the label `{key}` is sandkit's own on Kubernetes");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        if is_valid_label(key, value) {
            labels.insert(key.as_str(), value.as_str());
        }
    }
    labels.insert(MANAGED_BY_LABEL, MANAGED_BY_VALUE);
    labels.insert(NETWORK_MODE_LABEL, network_mode.name());
    labels.extend(spec.get_group().map(|group| (GROUP_LABEL, group)));
    Ok(labels)
}

/// The init container that reads the static program from its stdin, and sets the network up if need be.
fn install_container_spec(init_image: &str, program_size: usize, network_mode: NetworkMode, needs_link: bool) -> Value {
    let mut script = receive_program_script(PROGRAM_PATH, program_size);
    let mut capabilities = Vec::new();
    if network_mode == NetworkMode::InterfacesDown {
        script.push('\n');
        script += &disable_network_script(PROGRAM_PATH);
        if needs_link {
            // If this fails, the agent cannot open the link, which its client reports.
            script += &format!("\n{PROGRAM_PATH} {} || true", Role::CreateLink.argument());
        }
        capabilities.push("NET_ADMIN");
    }
    let mut container = base_container(INSTALL_CONTAINER, init_image, &["sh", "-ec", &script], &capabilities);
    container["stdin"] = true.into();
    container["stdinOnce"] = true.into();
    container["volumeMounts"][0]["readOnly"] = false.into();
    container
}

/// The script echoes one empty line before it reads the program, which shows the client that its attach has worked.
fn receive_program_script(path: &str, size: usize) -> String {
    let timeout_seconds = OWNER_CONNECT_TIMEOUT.as_secs();
    format!(
        "timeout {timeout_seconds} sh -c 'read -r line; echo; exec head -c {size} >{path}'
[ $(wc -c <{path}) = {size} ] || {{ echo 'the agent did not arrive' >&2; exit {EXIT_UPLOAD_INCOMPLETE}; }}
chmod 555 {path}"
    )
}

/// The program exits with 1 when it fails, but so do `head` and `chmod`, so that code is replaced by a distinct one.
/// Any other code, such as the shell's 126 for a program that cannot run, is passed on.
fn disable_network_script(path: &str) -> String {
    let role = Role::DisableNetwork.argument();
    format!("{path} {role} || {{ code=$?; [ $code != 1 ] || code={EXIT_NETWORK_STILL_UP}; exit $code; }}")
}

/// The init container that reports the user and the working directory with which the image starts.
fn describe_container_spec(image: &str, spec: &Spec) -> Value {
    let mut container = base_container(
        DESCRIBE_CONTAINER,
        image,
        &[PROGRAM_PATH, Role::DescribeImage.argument()],
        &[],
    );
    if spec.get_user().is_none() {
        run_as_image_user(&mut container);
    }
    container
}

fn sandbox_container(image: &str, spec: &Spec, network_mode: NetworkMode) -> Value {
    let allows_escalation = spec.allows_privilege_escalation();
    let mut capabilities = root_linux_capabilities(allows_escalation, network_mode != NetworkMode::InterfacesDown);
    // This capability is for the relays. The agent does not pass it on to commands.
    capabilities.push("MKNOD");
    let limits = spec.get_limits();
    let resources = json!({
        "memory": limits.memory.map(|limit| limit.as_u64().to_string()),
        "cpu": limits.cpus.map(|cores| format!("{}m", (cores * 1000.0).round())),
    });
    let mut container = base_container(
        SANDBOX_CONTAINER,
        image,
        &[PROGRAM_PATH, Role::PodAgent.argument()],
        &capabilities,
    );
    container["securityContext"]["allowPrivilegeEscalation"] = allows_escalation.into();
    container["volumeMounts"] = json!([program_mount(), {"name": SHARED_MEMORY_VOLUME, "mountPath": "/dev/shm"}]);
    container["resources"] = json!({"limits": resources, "requests": resources});
    container
}

fn base_container(name: &str, image: &str, argv: &[&str], capabilities: &[&str]) -> Value {
    json!({
        "name": name,
        "image": image,
        "command": argv,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [program_mount()],
        "securityContext": {
            // The agent applies the image's user to each command itself.
            "runAsUser": 0,
            "runAsGroup": 0,
            "privileged": false,
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"], "add": capabilities},
        },
    })
}

fn program_mount() -> Value {
    json!({"name": PROGRAM_VOLUME, "mountPath": PROGRAM_FOLDER, "readOnly": true})
}

/// Adds the defaults that a template may override, and gives sandkit's init containers the sandbox's resources.
///
/// A quota wants resources on every container. Repeating them costs nothing, because a pod is charged only for
/// the larger of its containers' sum and its largest init container.
fn add_defaults(pod_spec: &mut Value) {
    set_if_null(
        &mut pod_spec["securityContext"]["seccompProfile"],
        json!({"type": "RuntimeDefault"}),
    );
    // As under Docker, any user can ping, and listen on any port. Kubernetes counts both sysctls as safe.
    set_if_null(
        &mut pod_spec["securityContext"]["sysctls"],
        json!([
            {"name": "net.ipv4.ping_group_range", "value": "0 65535"},
            {"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"},
        ]),
    );
    let mut resources = Value::Null;
    let mut pull_policy = Value::Null;
    for sandbox in containers_named(&mut pod_spec["containers"], &[SANDBOX_CONTAINER]) {
        set_if_null(&mut sandbox["imagePullPolicy"], json!("IfNotPresent"));
        resources = sandbox["resources"].clone();
        pull_policy = sandbox["imagePullPolicy"].clone();
    }
    for container in containers_named(
        &mut pod_spec["initContainers"],
        &[INSTALL_CONTAINER, DESCRIBE_CONTAINER],
    ) {
        container["resources"] = resources.clone();
        container["imagePullPolicy"] = pull_policy.clone();
    }
}

/// Adds the labels and annotations that a template may override.
fn add_default_metadata(metadata: &mut Value, network_mode: NetworkMode) {
    set_if_null(&mut metadata["annotations"][NO_CONSOLIDATION_ANNOTATION], json!("true"));
    // With the interfaces down, a mesh's proxy would never become ready, and may hold the start up until it does.
    if network_mode == NetworkMode::InterfacesDown {
        for (part, key, value) in MESH_OPT_OUTS {
            set_if_null(&mut metadata[part][key], json!(value));
        }
    }
}

fn containers_named<'a>(list: &'a mut Value, names: &'a [&str]) -> impl Iterator<Item = &'a mut Value> {
    let containers = list.as_array_mut().into_iter().flatten();
    containers.filter(|container| names.iter().any(|name| container["name"] == *name))
}

fn set_if_null(field: &mut Value, default: Value) {
    if field.is_null() {
        *field = default;
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    fn exit_code_of(script: &str) -> Option<i32> {
        let output = Command::new("sh")
            .args(["-ec", script])
            .stdin(Stdio::null())
            .output()
            .unwrap();
        output.status.code()
    }

    #[test]
    fn a_short_upload_has_its_own_exit_code() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path().to_str().unwrap();
        assert_eq!(
            exit_code_of(&receive_program_script(path, 1)),
            Some(EXIT_UPLOAD_INCOMPLETE)
        );
        assert_eq!(exit_code_of(&receive_program_script(path, 0)), Some(0));
    }

    #[test]
    fn only_the_programs_own_failure_means_that_the_network_is_still_up() {
        assert_eq!(exit_code_of(&disable_network_script("true")), Some(0));
        assert_eq!(
            exit_code_of(&disable_network_script("false")),
            Some(EXIT_NETWORK_STILL_UP)
        );
        assert_eq!(exit_code_of(&disable_network_script("/no/such/program")), Some(127));
    }

    #[test]
    fn only_sandkits_init_containers_get_the_sandboxs_resources() {
        let mut spec = json!({
            "containers": [{"name": SANDBOX_CONTAINER, "resources": {"limits": {"cpu": "1"}}}],
            "initContainers": [{"name": "other"}, {"name": INSTALL_CONTAINER}],
        });
        add_defaults(&mut spec);
        assert_eq!(spec["initContainers"][0], json!({"name": "other"}));
        assert_eq!(
            spec["initContainers"][1]["resources"],
            spec["containers"][0]["resources"]
        );
        assert_eq!(spec["initContainers"][1]["imagePullPolicy"], "IfNotPresent");
    }
}
