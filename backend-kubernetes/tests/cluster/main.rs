//! What only a cluster does. `kubectl`, as its administrator, sees it apart from the code under test.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod faulty_proxy;
mod lab;

use std::process::{ExitCode, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use faulty_proxy::{Fault, FaultyProxy};
use futures_util::future::try_join_all;
use libtest_mimic::{Arguments, Trial};
use sandkit_core::{
    Backend, ByteSize, Command, EndCause, Error, ErrorKind, Filter, Network, Registry, Result, Sandbox, Spec,
};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, timeout};

const IMAGE: &str = "debian:test";

async fn open(settings: &str) -> Result<Backend> {
    let mut registry = Registry::new();
    registry.register(sandkit_kubernetes::Kubernetes::new())?;
    registry.open(&format!("kubernetes?{settings}")).await
}

/// Each test gets a namespace with the documented role, named after it.
macro_rules! trials {
    ($runtime:ident: $($test:ident,)+) => {
        vec![$({
            let runtime = $runtime.handle().clone();
            Trial::test(stringify!($test), move || {
                let test = async { $test(Namespace::new(stringify!($test)).await).await };
                runtime.block_on(async { timeout(Duration::from_secs(600), test).await }).map_err(Into::into)
            })
        }),+]
    };
}

fn main() -> ExitCode {
    lab::run_outside_lab().unwrap_or_else(|| {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let trials = trials![runtime:
            thirty_at_once_answer_and_leave_nothing,
            the_image_is_honoured_and_no_token_is_there,
            only_a_non_root_image_takes_a_second_pod,
            settings_and_labels_reach_the_pod,
            a_template_cannot_loosen_the_pod,
            only_a_direct_pod_reaches_its_node,
            without_net_admin_it_refuses_or_reports,
            a_pod_that_cannot_start_says_why,
            an_eviction_is_told_apart,
            a_death_at_the_memory_limit_is_told_apart,
            a_limit_that_ends_the_whole_pod_is_a_caveat,
            a_cut_or_stalled_stream_loses_and_repeats_nothing,
            a_long_outage_is_reported_and_repeats_nothing,
            the_agent_keeps_the_lease_and_gc_takes_the_pod,
            the_lifetime_stays_under_the_deadline,
            a_missing_right_is_named,
            no_error_shows_a_credential,
        ];
        libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
    })
}

struct Namespace(String);

impl Namespace {
    async fn new(test: &str) -> Self {
        let own = Self(test.replace('_', "-"));
        own.kubectl(&format!("create namespace {}", own.0), "").await;
        own.kubectl("create -f -", include_str!("../../role.yaml")).await;
        own.kubectl("create rolebinding sandkit --role sandkit --user sandkit", "")
            .await;
        own.kubectl("wait --for create serviceaccount/default", "").await;
        own
    }

    async fn kubectl(&self, words: &str, input: &str) -> String {
        let mut kubectl = tokio::process::Command::new("kubectl");
        kubectl
            .env("KUBECONFIG", std::env::var("SANDKIT_LAB_ADMIN").unwrap())
            .args(["-n", &self.0]);
        let mut child = kubectl
            .args(words.split(' '))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).await.unwrap();
        let output = child.wait_with_output().await.unwrap();
        assert!(output.status.success(), "kubectl {words}");
        String::from_utf8(output.stdout).unwrap()
    }

    async fn pods(&self) -> Vec<Value> {
        let listed: Value = serde_json::from_str(&self.kubectl("get pods -o json", "").await).unwrap();
        listed["items"].as_array().unwrap().clone()
    }

    async fn backend(&self, settings: &str) -> Result<sandkit_core::Backend> {
        open(&format!("namespace={}&{settings}", self.0)).await
    }

    async fn spawn(&self, settings: &str, spec: Spec) -> Result<Sandbox> {
        self.backend(settings).await?.spawn(spec).await
    }

    async fn with_template(&self, settings: &str, template: &str, spec: Spec) -> Result<Sandbox> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, template).unwrap();
        self.spawn(&format!("pod_template={}&{settings}", file.path().display()), spec)
            .await
    }
}

fn spec() -> Spec {
    Spec::image(IMAGE)
}

async fn run(sandbox: &Sandbox, line: &str) -> String {
    let output = sandbox.exec(Command::shell(line)).await.unwrap();
    assert!(output.success(), "{line}: {output:?}");
    output.stdout_text().into_owned()
}

#[track_caller]
fn refused<T: std::fmt::Debug>(attempt: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = attempt.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}

async fn thirty_at_once_answer_and_leave_nothing(own: Namespace) {
    let backend = own.backend("").await.unwrap();
    let all = try_join_all((0..30).map(|index| backend.spawn(spec().env("N", index.to_string()))))
        .await
        .unwrap();
    assert_eq!(
        (own.pods().await.len(), backend.list(Filter::all()).await.unwrap().len()),
        (30, 30)
    );
    for (index, sandbox) in all.iter().enumerate() {
        assert_eq!(run(sandbox, "echo $N").await, format!("{index}\n"));
    }
    try_join_all(all.iter().map(Sandbox::teardown)).await.unwrap();
    assert_eq!(own.pods().await.len(), 0);
}

async fn the_image_is_honoured_and_no_token_is_there(own: Namespace) {
    let sandbox = own.spawn("", Spec::image("busybox:configured")).await.unwrap();
    assert_eq!(
        run(&sandbox, "echo $(id -u) $PWD $HOME $FROM_IMAGE").await,
        "1000 /srv /home/app 1\n"
    );
    assert_eq!(
        run(&sandbox, "env | grep KUBERNETES; grep secrets /proc/mounts; true").await,
        ""
    );
    let other = open("").await.unwrap().connect(sandbox.id()).await.unwrap();
    assert_eq!(
        (&*other.info().await.unwrap().user, &*run(&other, "pwd").await),
        ("app", "/srv\n")
    );
    let chosen = own
        .spawn("", Spec::image("busybox:configured").user("root").workdir("/w"))
        .await
        .unwrap();
    assert_eq!(run(&chosen, "echo $(id -u) $PWD $FROM_IMAGE").await, "0 /w 1\n");
    assert_eq!(
        run(&chosen, "grep CapBnd /proc/self/status").await,
        "CapBnd:\t00000000800425fb\n"
    );
    assert!(
        !chosen
            .exec(Command::shell("touch /dev/.sandkit/file"))
            .await
            .unwrap()
            .success()
    );
}

/// The quota has room for one pod, so the second must wait for the first to go.
async fn only_a_non_root_image_takes_a_second_pod(own: Namespace) {
    own.kubectl("create quota one --hard pods=1", "").await;
    let backend = own.backend("").await.unwrap();
    for (spec, expected, init_containers) in [
        (spec(), "root /workspace\n", 1),
        (Spec::image("busybox:configured").user("app"), "app /srv\n", 1),
        (Spec::image("busybox:configured"), "app /srv\n", 2),
    ] {
        own.kubectl("wait --for jsonpath={.status.used.pods}=0 quota/one", "")
            .await;
        let sandbox = backend.spawn(spec).await.unwrap();
        assert_eq!(run(&sandbox, "echo $(id -un) $PWD").await, expected);
        let pods = own.pods().await;
        let count = pods[0]["spec"]["initContainers"].as_array().unwrap().len();
        assert_eq!((pods.len(), count), (1, init_containers));
        sandbox.teardown().await.unwrap();
    }
}

async fn settings_and_labels_reach_the_pod(own: Namespace) {
    let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "other"}, "handler": "runc"});
    own.kubectl("create -f -", &class.to_string()).await;
    let settings =
        "runtime_class=other&node_selector=kubernetes.io/hostname=lab&tolerations=a=b:NoSchedule,c&pull_secrets=login";
    let template = "\u{feff}metadata:\r\n  annotations: {team: red}\r\nspec:\r\n  containers:\r\n  - name: sandbox\r\n    \
        env: [{name: GIVEN, value: here}]\r\n    resources: {limits: {memory: 1Gi, cpu: 250m}}\r\n";
    let labelled = spec()
        .label("a.test/job", "7")
        .label("odd one", "?")
        .memory(ByteSize::mib(200));
    let sandbox = own.with_template(settings, template, labelled).await.unwrap();
    let (info, pod) = (sandbox.info().await.unwrap(), own.pods().await.remove(0));
    assert_eq!(
        (info.default_limits.cpus, info.default_limits.memory, info.labels.len()),
        (Some(0.25), None, 2)
    );
    assert_eq!(
        (&*info.details["node"], &*info.details["runtime_class"]),
        ("lab", "other")
    );
    assert_eq!(run(&sandbox, "echo $GIVEN").await, "here\n");
    for (path, value) in [
        ("/metadata/labels/a.test~1job", json!("7")),
        ("/metadata/annotations/team", json!("red")),
        ("/spec/nodeSelector/kubernetes.io~1hostname", json!("lab")),
        (
            "/spec/tolerations/0",
            json!({"key": "a", "operator": "Equal", "value": "b", "effect": "NoSchedule"}),
        ),
        ("/spec/tolerations/1", json!({"key": "c", "operator": "Exists"})),
        ("/spec/imagePullSecrets", json!([{"name": "login"}])),
        (
            "/spec/containers/0/resources/limits",
            json!({"memory": "209715200", "cpu": "250m"}),
        ),
    ] {
        assert_eq!(pod.pointer(path), Some(&value), "{path}");
    }
    refused(
        own.spawn("runtime_class=absent", spec()).await,
        ErrorKind::Unsupported,
        "absent",
    );
}

async fn a_template_cannot_loosen_the_pod(own: Namespace) {
    for (template, named) in [
        ("spec: {hostNetwork: true}", "`spec.hostNetwork`"),
        (
            "spec: {automountServiceAccountToken: true}",
            "`spec.automountServiceAccountToken`",
        ),
        (
            "spec: {containers: [{name: sandbox, securityContext: {privileged: true}}]}",
            "securityContext.privileged`",
        ),
        (
            "spec: {containers: [{name: sandbox, securityContext: {runAsUser: 5}}]}",
            "securityContext.runAsUser`",
        ),
        ("spec: {containers: 3}", "`spec.containers`"),
        ("spec: {securityContext: []}", "`spec.securityContext`"),
        ("spec: {priorityClasName: a}", "priorityClasName"),
        ("spec: {containers: [{name: sandbox, workingDir: /a}]}", "`workingDir`"),
        ("spec: {initContainers: [{name: sandkit-describe}]}", "init containers"),
        ("specs: {}", "`specs`"),
        ("metadata: {}\nspec: {a: [}", "line 2"),
        ("", "not a mapping"),
    ] {
        refused(
            own.with_template("", template, spec()).await,
            ErrorKind::InvalidInput,
            named,
        );
    }
    for (settings, named) in [
        ("network=open", "open"),
        ("tolerations=a:Never", "a:Never"),
        ("node_selector=a", "`a`"),
    ] {
        refused(own.backend(settings).await, ErrorKind::InvalidInput, named);
    }
    refused(
        own.spawn("", spec().label("sandkit/network", "a")).await,
        ErrorKind::InvalidInput,
        "sandkit/network",
    );
    let token = "spec:
      volumes: [{name: token, projected: {sources: [{serviceAccountToken: {path: token}}]}}]
      containers: [{name: sandbox, volumeMounts: [{name: token, mountPath: /token}]}]";
    refused(
        own.with_template("", token, spec()).await,
        ErrorKind::Unsupported,
        "service-account token",
    );
    refused(
        own.spawn("", Spec::image("/bin/sh")).await,
        ErrorKind::Unsupported,
        "on this machine",
    );
    assert_eq!(own.pods().await.len(), 0);
}

/// The node's address is in the lab's own network namespace.
async fn reaches_its_node(sandbox: &Sandbox) -> bool {
    let listener = std::net::TcpListener::bind("10.99.0.1:0").unwrap();
    let line = format!(
        "timeout 5 bash -c ': </dev/tcp/10.99.0.1/{}'",
        listener.local_addr().unwrap().port()
    );
    sandbox.exec(Command::shell(line)).await.unwrap().success()
}

async fn only_a_direct_pod_reaches_its_node(own: Namespace) {
    let (closed, direct) =
        tokio::try_join!(own.spawn("", spec()), own.spawn("", spec().network(Network::Direct))).unwrap();
    assert_eq!(
        (reaches_its_node(&closed).await, reaches_its_node(&direct).await),
        (false, true)
    );
    let raise =
        "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'eth0', 1))";
    let raised = closed.exec(Command::new("python3").args(["-c", raise])).await.unwrap();
    assert!(raised.stderr_text().contains("PermissionError"), "{raised:?}");
}

async fn without_net_admin_it_refuses_or_reports(own: Namespace) {
    own.kubectl(
        &format!("label namespace {} pod-security.kubernetes.io/enforce=baseline", own.0),
        "",
    )
    .await;
    refused(
        own.backend("").await.unwrap().probe().await,
        ErrorKind::Unsupported,
        "network=policy",
    );
    refused(own.spawn("", spec()).await, ErrorKind::Unsupported, "forbids NET_ADMIN");

    let vouched = own.spawn("network=policy", spec().allow("a.invalid")).await.unwrap();
    assert_eq!(vouched.info().await.unwrap().details["network"], "policy");
    let pod = own.pods().await.remove(0);
    assert_eq!(pod["metadata"]["labels"]["sandkit/network"], "policy");
    // This cluster ignores policies, and the proxy still serves nobody outside.
    let mut outsider = tokio::net::TcpStream::connect((pod["status"]["podIP"].as_str().unwrap(), 13128))
        .await
        .unwrap();
    outsider
        .write_all(b"GET http://b.invalid/ HTTP/1.1\r\nHost: b.invalid\r\n\r\n")
        .await
        .ok();
    assert!(tokio::io::AsyncReadExt::read_u8(&mut outsider).await.is_err());

    let open = own.spawn("network=cluster", spec()).await.unwrap();
    let info = open.info().await.unwrap();
    assert_eq!(
        (info.network, &*info.details["network"], reaches_its_node(&open).await),
        (Network::Direct, "cluster", true)
    );
    refused(
        own.spawn("network=cluster", spec().network(Network::None)).await,
        ErrorKind::Unsupported,
        "`none`",
    );
    refused(
        own.spawn("network=cluster", spec().allow("a.invalid")).await,
        ErrorKind::Unsupported,
        "allow_list",
    );
}

async fn a_pod_that_cannot_start_says_why(own: Namespace) {
    refused(
        own.spawn("schedule_timeout=8s", spec().cpus(4000.0)).await,
        ErrorKind::Unschedulable,
        "Insufficient cpu",
    );

    // A registry that has nothing, and lets nobody see what is private.
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let registry = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let mut request = [0; 4096];
            tokio::io::AsyncReadExt::read(&mut client, &mut request).await.ok();
            let status = if String::from_utf8_lossy(&request).contains("private") {
                "403 Forbidden"
            } else {
                "404 Not Found"
            };
            client
                .write_all(format!("HTTP/1.1 {status}\r\nContent-Length: 0\r\n\r\n").as_bytes())
                .await
                .ok();
        }
    });
    refused(
        own.spawn("", Spec::image(format!("{registry}/absent:1"))).await,
        ErrorKind::ImageNotFound,
        "absent:1",
    );
    refused(
        own.spawn(&format!("init_image={registry}/private"), spec()).await,
        ErrorKind::Unauthorized,
        "pull_secrets",
    );
    refused(
        own.spawn("init_image=127.0.0.1:1/a", spec()).await,
        ErrorKind::Unreachable,
        "127.0.0.1:1/a",
    );

    own.kubectl("create quota small --hard limits.memory=300Mi", "").await;
    own.kubectl("wait --for jsonpath={.status.used} quota/small", "").await;
    let first = own.spawn("", spec().memory(ByteSize::mib(200))).await.unwrap();
    let error = refused(
        own.spawn("", spec().memory(ByteSize::mib(200))).await,
        ErrorKind::QuotaExceeded,
        "small",
    );
    assert!(error.is_retry_safe());
    refused(own.spawn("", spec()).await, ErrorKind::QuotaExceeded, "set `memory`");
    first.teardown().await.unwrap();
    assert_eq!(own.pods().await.len(), 0);
}

async fn an_eviction_is_told_apart(own: Namespace) {
    let drained = own.spawn("", spec()).await.unwrap();
    let name = own.pods().await[0]["metadata"]["name"].as_str().unwrap().to_owned();
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}).to_string();
    let words = format!("create --raw /api/v1/namespaces/{}/pods/{name}/eviction -f -", own.0);
    let (cut, _) = tokio::join!(
        drained.exec(Command::shell("sleep 500")),
        own.kubectl(&words, &eviction)
    );
    assert_eq!(
        refused(cut, ErrorKind::Gone, "Eviction API").end_cause(),
        Some(EndCause::Evicted)
    );

    let template = "spec: {containers: [{name: sandbox, resources: {limits: {ephemeral-storage: 20Mi}}}]}";
    let full = own.with_template("", template, spec()).await.unwrap();
    let cut = full
        .exec(Command::shell("head -c 50000000 /dev/zero >large; sleep 500"))
        .await;
    assert_eq!(
        refused(cut, ErrorKind::Gone, "ephemeral").end_cause(),
        Some(EndCause::Evicted)
    );
}

/// No process can be killed to free files in memory, so the agent dies.
async fn a_death_at_the_memory_limit_is_told_apart(own: Namespace) {
    let template = "spec:
      volumes: [{name: more, emptyDir: {medium: Memory}}]
      containers: [{name: sandbox, volumeMounts: [{name: more, mountPath: /more}]}]";
    let sandbox = own
        .with_template("", template, spec().memory(ByteSize::mib(128)))
        .await
        .unwrap();
    sandbox
        .files()
        .write("/dev/shm/large", vec![1; 50 << 20])
        .await
        .unwrap();
    let cut = sandbox.files().write("/more/large", vec![1; 100 << 20]).await;
    assert_eq!(
        refused(cut, ErrorKind::Gone, "memory").end_cause(),
        Some(EndCause::OutOfMemory)
    );
}

/// A volume plays the container's cgroup of version 2, and a LimitRange the defaults of GKE Autopilot.
async fn a_limit_that_ends_the_whole_pod_is_a_caveat(own: Namespace) {
    let caveats_with = async |oom_group: &str| {
        let item = json!({"path": "memory.oom.group", "fieldRef": {"fieldPath": "metadata.annotations['oom']"}});
        let template = json!({
            "metadata": {"annotations": {"oom": oom_group}},
            "spec": {
                "volumes": [{"name": "cgroup", "downwardAPI": {"items": [item]}}],
                "containers": [{"name": "sandbox", "volumeMounts": [{"name": "cgroup", "mountPath": "/sys/fs/cgroup"}]}],
            },
        });
        let spec = spec().memory(ByteSize::mib(128));
        let sandbox = own.with_template("", &template.to_string(), spec).await.unwrap();
        assert_eq!(sandbox.info().await.unwrap().caveats, sandbox.caveats());
        let other_client = own.backend("").await.unwrap().connect(sandbox.id()).await.unwrap();
        assert_eq!(other_client.caveats(), sandbox.caveats());
        sandbox.teardown().await.unwrap();
        Vec::from_iter(sandbox.caveats().iter().map(|caveat| caveat.name().to_owned()))
    };
    assert_eq!(caveats_with("0\n").await, [""; 0]);

    let limits = json!([{"type": "Container", "default": {"ephemeral-storage": "1Gi"}}]);
    let range =
        json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "disk"}, "spec": {"limits": limits}});
    own.kubectl("create -f -", &range.to_string()).await;
    assert_eq!(
        caveats_with("1\n").await,
        ["eviction_at_disk_limit", "oom_ends_sandbox"]
    );
}

async fn a_cut_or_stalled_stream_loses_and_repeats_nothing(own: Namespace) {
    let proxy = FaultyProxy::open().await;
    let sandbox = own.spawn(&proxy.setting(), spec()).await.unwrap();
    let input: String = (0..400_000).map(|number| format!("{number}\n")).collect();
    let slowly = "echo >>runs; split -b 100000 --filter 'cat; sleep 0.2'; while [ ! -e done ]; do sleep 0.1; done";
    let faults = async {
        for fault in [Fault::Stall, Fault::Cut, Fault::Cut, Fault::Cut] {
            sleep(Duration::from_millis(700)).await;
            let before = proxy.connections.load(SeqCst);
            proxy.inject(fault);
            run(&sandbox, "echo >>others").await;
            assert!(proxy.connections.load(SeqCst) > before);
        }
        run(&sandbox, "touch done").await;
    };
    let (output, ()) = tokio::join!(sandbox.exec(Command::shell(slowly).stdin(input.clone())), faults);
    assert!(output.unwrap().stdout_text() == input);
    assert_eq!(run(&sandbox, "wc -l <runs; wc -l <others").await, "1\n4\n");
}

async fn a_long_outage_is_reported_and_repeats_nothing(own: Namespace) {
    let proxy = FaultyProxy::open().await;
    let sandbox = own
        .spawn(&format!("lease=5m&{}", proxy.setting()), spec())
        .await
        .unwrap();
    let started = sandbox
        .start(Command::shell("until [ -e done ]; do sleep 0.1; done"))
        .await
        .unwrap();
    let outage = async {
        run(&sandbox, "until [ -s pid ]; do sleep 0.1; done").await;
        proxy.is_shut.store(true, SeqCst);
        proxy.inject(Fault::Cut);
    };
    let (cut, ()) = tokio::join!(sandbox.exec(Command::shell("echo $$ >>pid; exec sleep 500")), outage);
    assert!(!refused(cut, ErrorKind::Unreachable, "API server").is_retry_safe());
    proxy.is_shut.store(false, SeqCst);
    assert_eq!(
        run(
            &sandbox,
            "while kill -0 $(cat pid); do sleep 0.1; done; touch done; wc -l <pid"
        )
        .await,
        "1\n"
    );
    assert!(started.wait().await.unwrap().outcome.success());
}

async fn the_agent_keeps_the_lease_and_gc_takes_the_pod(own: Namespace) {
    let (proxy, observer) = (FaultyProxy::open().await, own.backend("").await.unwrap());
    let sandbox = own
        .spawn(&format!("lease=9s&{}", proxy.setting()), spec())
        .await
        .unwrap();
    let other = observer.connect(sandbox.id()).await.unwrap();
    assert_eq!(
        (
            run(&other, "sleep 12; echo kept").await,
            observer.gc().await.unwrap().removed
        ),
        ("kept\n".into(), vec![])
    );
    proxy.is_shut.store(true, SeqCst);
    proxy.inject(Fault::Cut);
    let error = refused(other.exec(Command::shell("sleep 500")).await, ErrorKind::Gone, "owner");
    assert_eq!(error.end_cause(), Some(EndCause::OwnerGone));
    assert_eq!(observer.gc().await.unwrap().removed, [sandbox.id().clone()]);
    own.kubectl("wait --for delete pods --all --timeout 5m", "").await;
}

async fn the_lifetime_stays_under_the_deadline(own: Namespace) {
    let (settings, hours) = ("max_lifetime=2h&start_timeout=5m", |count: u64| {
        Duration::from_secs(count * 3600)
    });
    refused(
        own.spawn(settings, spec().lifetime(hours(3))).await,
        ErrorKind::LimitExceeded,
        "max_lifetime",
    );
    let sandbox = own.spawn(settings, spec()).await.unwrap();
    assert_eq!(own.pods().await[0]["spec"]["activeDeadlineSeconds"], 7501);
    refused(
        sandbox.extend_lifetime(hours(3)).await,
        ErrorKind::LimitExceeded,
        "max_lifetime",
    );
    let (late, _) = tokio::try_join!(
        sandbox.extend_lifetime(hours(3) / 2),
        sandbox.extend_lifetime(hours(4) / 3)
    )
    .unwrap();
    assert_eq!(sandbox.info().await.unwrap().expires_at, late);
}

async fn a_missing_right_is_named(own: Namespace) {
    let backend = own.backend("").await.unwrap();
    backend.probe().await.unwrap();
    own.kubectl(
        "replace -f -",
        &include_str!("../../role.yaml").replace("pods/attach, ", ""),
    )
    .await;
    refused(backend.spawn(spec()).await, ErrorKind::Unauthorized, "pods/attach");
    refused(
        backend.probe().await,
        ErrorKind::Unauthorized,
        "get pods/attach, create pods/attach",
    );
    assert_eq!(own.pods().await.len(), 0);
}

async fn no_error_shows_a_credential(own: Namespace) {
    let (file, usual) = (
        tempfile::NamedTempFile::new().unwrap(),
        std::env::var("KUBECONFIG").unwrap(),
    );
    let plugin =
        "exec: {apiVersion: client.authentication.k8s.io/v1, command: sh, args: [-c, 'echo hidden; exit 1']}, extra";
    for (user, kind) in [
        (plugin, ErrorKind::Unauthorized),
        ("token: hidden, [", ErrorKind::Unavailable),
    ] {
        std::fs::write(&file, std::fs::read_to_string(&usual).unwrap().replace("token", user)).unwrap();
        let error = refused(
            own.backend(&format!("kubeconfig={}", file.path().display())).await,
            kind,
            "kubeconfig",
        );
        assert!(!format!("{error:?}").contains("hidden"), "{error:?}");
    }
}
