//! A spec loads back as it was written, in JSON, TOML and YAML.

use std::time::Duration;

use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use super::{MAX_LIFETIME, Spec};
use crate::{ByteSize, GuestPath, Isolation, Mount, Network, Secret, Shell, Tmpfs};

const SECRET_VALUE: &str = "hunter2";
const CASES: usize = 300;

/// Text with what each format must quote or escape.
fn text() -> impl Strategy<Value = String> {
    let lookalikes = [
        "true",
        "no",
        "null",
        "~",
        "1.5",
        "007",
        "0x1f",
        "1e3",
        "1_000",
        "2030-01-01",
        "<<",
        " a ",
        "a\r\n",
        ".inf",
    ];
    prop_oneof![
        select(Vec::from(lookalikes)).prop_map(String::from),
        "[ -~é😀\t\n\r\u{1b}\u{85}\u{2028}\u{feff}]{1,12}",
    ]
}

fn guest_path() -> impl Strategy<Value = GuestPath> {
    prop_oneof![
        "/w/[a-zé #:]{1,8}".prop_map(GuestPath::from),
        Just(b"/w/\xff"[..].into())
    ]
}

fn size() -> impl Strategy<Value = ByteSize> {
    prop_oneof![
        (16..9000_u64).prop_map(ByteSize::mib),
        (17..9000_u64).prop_map(|count| ByteSize::bytes(count * 1_000_000)),
        (1 << 24..=u64::MAX).prop_map(ByteSize::bytes)
    ]
}

fn duration() -> impl Strategy<Value = Duration> {
    let nanoseconds = prop_oneof![Just(0), 0..1_000_000_000_u32];
    (1..MAX_LIFETIME.as_secs(), nanoseconds).prop_map(|(seconds, nanoseconds)| Duration::new(seconds, nanoseconds))
}

fn rules() -> impl Strategy<Value = Vec<String>> {
    let rule = select(vec![
        "pypi.org",
        "*.example.com:443",
        "192.0.2.0/24",
        "[2001:db8::1]:80",
    ]);
    vec(rule.prop_map(String::from), 1..3)
}

/// Draws values. A spec has too many fields for a tuple of strategies.
struct Generator(TestRunner);

impl Generator {
    fn any<S: Strategy>(&mut self, strategy: S) -> S::Value {
        strategy.new_tree(&mut self.0).unwrap().current()
    }

    fn maybe<S: Strategy>(&mut self, strategy: S) -> Option<S::Value> {
        self.any(option::of(strategy))
    }

    fn flag(&mut self) -> bool {
        self.any(any::<bool>())
    }

    fn mount(&mut self, index: u32) -> Mount {
        let guest = self.any(guest_path()).join(index.to_string());
        let mut mount = match self.any(0..3) {
            0 => Mount::writable(self.any(text()), guest),
            1 => Mount::volume(self.any("[a-z0-9]{2,5}"), guest),
            _ => {
                let options = self.maybe(size()).map_or(Tmpfs::new(), |size| Tmpfs::new().size(size));
                return Mount::tmpfs(guest, options.mode(self.any(0..=0o7777_u32)));
            }
        };
        if self.flag() {
            mount = mount.into_read_only();
        }
        if self.flag() { mount.without_copy() } else { mount }
    }

    fn secret(&mut self, index: u32) -> Secret {
        let mut secret = Secret::new(format!("TOKEN_{index}"), "api.example.com:443", SECRET_VALUE);
        for header in self.any(vec("[A-Za-z-]{1,9}", 0..3)) {
            secret = secret.only_in(header);
        }
        self.maybe(text()).into_iter().fold(secret, Secret::trusting)
    }

    /// Has no `..`, so a new option does not compile until it is drawn here.
    fn spec(&mut self) -> Spec {
        let networks = prop_oneof![
            select(vec![Network::None, Network::Public, Network::Direct]),
            rules().prop_map(Network::Allow)
        ];
        let snapshot = self.maybe("docker-snap-[0-9a-f]{16}");
        let archive = self.maybe(text()).filter(|_| snapshot.is_none());
        Spec {
            image: self.maybe(text()),
            env: self.any(btree_map("[A-Za-z_]{1,4}|true|null", text(), 0..3)),
            workdir: self.maybe(guest_path()),
            user: self.maybe(text()),
            shell: self.maybe(vec(text(), 2..4).prop_map(Shell::new)),
            memory: self.maybe(size()),
            cpus: self.maybe(prop_oneof![Just(2.0), Just(0.1), 0.01..4096.0]),
            pids: self.maybe(8..5000_u32),
            disk: self.maybe(size()),
            shared_memory: self.maybe(size()),
            lifetime: self.maybe(duration()),
            labels: self.any(btree_map(text(), text(), 0..3)),
            mounts: (0..self.any(0..4_u32)).map(|index| self.mount(index)).collect(),
            network: self.maybe(networks),
            allow: self.maybe(rules()).unwrap_or_default(),
            secrets: (0..self.any(0..3_u32)).map(|index| self.secret(index)).collect(),
            group: self.maybe("[a-z][a-z0-9]{1,4}"),
            hostname: self.maybe("[a-z][a-z0-9]{1,4}"),
            peers: self.maybe(btree_map("[a-z]{1,4}", "[a-z]{1,4}", 0..3)),
            run_entrypoint: self.flag(),
            wait_healthy: self.flag(),
            image_as_is: self.flag(),
            min_isolation: self.maybe(select(vec![Isolation::InProcess, Isolation::VirtualMachine])),
            allow_privilege_escalation: self.flag(),
            after_restore: self.maybe(text()),
            flatten_owners: self.flag(),
            files_only: self.flag(),
            persistent: self.flag(),
            stop_when_idle: self.maybe(duration()),
            detached: self.flag(),
            snapshot: snapshot.map(|id| id.parse().unwrap()),
            archive: archive.map(Into::into),
            origin: None,
        }
    }
}

/// The spec's `Debug` form, and all that it hides but the secrets' values.
fn describe(spec: &Spec) -> String {
    let restrictions = spec
        .secrets
        .iter()
        .map(|secret| (secret.headers(), secret.authorities()));
    format!(
        "{spec:?} {:?}",
        (&spec.env, &spec.after_restore, Vec::from_iter(restrictions))
    )
}

#[test]
fn every_option_loads_back_in_every_format() {
    let mut generator = Generator(TestRunner::deterministic());
    for _ in 0..CASES {
        let spec = generator.spec();
        let json = serde_json::to_string(&spec).unwrap();
        let toml = toml::to_string(&spec).unwrap();
        let yaml = serde_saphyr::to_string(&spec).unwrap();
        for (text, loaded) in [
            (&json, serde_json::from_str(&json).map_err(|error| error.to_string())),
            (&toml, toml::from_str(&toml).map_err(|error| error.to_string())),
            (&yaml, serde_saphyr::from_str(&yaml).map_err(|error| error.to_string())),
        ] {
            assert_eq!(loaded.as_ref().map(describe), Ok(describe(&spec)), "{text}");
            assert!(!text.contains(SECRET_VALUE), "{text}");
        }
    }
}

#[test]
fn what_is_unset_is_not_written() {
    assert_eq!(serde_json::to_string(&Spec::new()).unwrap(), "{}");
}

#[test]
fn an_option_that_would_not_load_back_is_named() {
    let mut cases = vec![
        ("cpus", Spec::new().cpus(f64::NAN)),
        ("memory", Spec::new().memory(ByteSize::bytes(1))),
        ("network", Spec::new().network(Network::allow(["not a host"]))),
        ("secrets", Spec::new().secret(Secret::new("A=hunter2", "a.com", "x"))),
    ];
    #[cfg(unix)]
    {
        let path = crate::internal::host_path(&b"\xff"[..].into()).unwrap();
        cases.push(("mounts", Spec::new().mount(Mount::read_only(&path, "/a"))));
        cases.push(("archive", Spec::archive(path)));
    }
    for (option, spec) in cases {
        let error = serde_json::to_string(&spec).unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("the spec's `{option}` cannot be written: ")),
            "{error}"
        );
        assert!(!error.contains(SECRET_VALUE), "{error}");
    }
}

#[test]
fn a_malformed_table_is_refused_with_its_cause() {
    for (text, cause) in [
        (
            r#"secrets = [{ name = "A", host = "a.com", value = "x" }]"#,
            "unknown field `value`",
        ),
        (r#"secrets = [{ name = "A", host = "*.a.com" }]"#, "no wildcard"),
        (
            r#"secrets = [{ name = "A", host = "a.com", only_in = [] }]"#,
            "names no header",
        ),
        (r#"network = { deny = ["a.com"] }"#, "unknown field `deny`"),
        (
            r#"mounts = [{ host = "a", guest = "/a", copy = false }]"#,
            "only a volume",
        ),
    ] {
        let error = toml::from_str::<Spec>(text).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
    let both: Spec = toml::from_str("snapshot = 'docker-snap-1'\narchive = 'a.tar'").unwrap();
    assert!(both.validate().unwrap_err().message().contains("not both"));
}
