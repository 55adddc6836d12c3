//! Checks every request against the API description of Firecracker 1.16.1.

use serde_json::{Value, json};

use super::*;

/// The fields of each route and nested object in that description. A star marks a required field.
const SCHEMA: [(&str, &str); 9] = [
    (
        "PUT /machine-config",
        "*mem_size_mib=0.. *vcpu_count=1..32 smt=boolean track_dirty_pages=boolean huge_pages=None|2M",
    ),
    (
        "PUT /boot-source",
        "*kernel_image_path=string boot_args=string initrd_path=string",
    ),
    (
        "PUT /drives/",
        "*drive_id=string *is_root_device=boolean is_read_only=boolean path_on_host=string cache_type=Unsafe|Writeback",
    ),
    ("PUT /vsock", "*guest_cid=3.. *uds_path=string vsock_id=string"),
    ("PUT /actions", "*action_type=FlushMetrics|InstanceStart|SendCtrlAltDel"),
    ("PATCH /vm", "*state=Paused|Resumed"),
    (
        "PUT /snapshot/create",
        "*mem_file_path=string *snapshot_path=string snapshot_type=Full|Diff",
    ),
    (
        "PUT /snapshot/load",
        "*snapshot_path=string mem_backend=MemoryBackend resume_vm=boolean",
    ),
    ("MemoryBackend", "*backend_type=File|Uffd *backend_path=string"),
];

fn matches_schema(name: &str, value: &Value) -> bool {
    if let Some(((_, fields), sent)) = SCHEMA
        .iter()
        .find(|(route, _)| name.starts_with(route))
        .zip(value.as_object())
    {
        let fields: Vec<_> = fields.split(' ').map(|field| field.split_once('=').unwrap()).collect();
        let kind_of = |key: &str| fields.iter().find(|(field, _)| field.trim_start_matches('*') == key);
        return sent
            .iter()
            .all(|(key, value)| kind_of(key).is_some_and(|(_, kind)| matches_schema(kind, value)))
            && fields
                .iter()
                .filter_map(|(field, _)| field.strip_prefix('*'))
                .all(|required| sent.contains_key(required));
    }
    match (name, name.split_once("..")) {
        ("string", _) => value.is_string(),
        ("boolean", _) => value.is_boolean(),
        (_, Some((min, max))) => value
            .as_u64()
            .is_some_and(|number| (min.parse().unwrap()..=max.parse().unwrap_or(u64::MAX)).contains(&number)),
        (choices, None) => choices.split('|').any(|choice| value == choice),
    }
}

#[test]
fn every_request_keeps_to_the_description() {
    let calls = [
        boot(VmSize {
            cpus: 2,
            memory_mib: 512,
        }),
        load(),
        save(),
        vec![resume()],
    ]
    .concat();
    let lines = calls.iter().map(|ApiCall { method, path, body }| {
        assert!(
            matches_schema(&format!("{method} {path}"), body),
            "{method} {path} {body}"
        );
        format!("{method} {path} {body}")
    });
    insta::assert_snapshot!(lines.collect::<Vec<_>>().join("\n"));
}

#[test]
fn a_request_that_strays_is_noticed() {
    for (route, body) in [
        (
            "PUT /drives/a",
            json!({ "drive_id": "a", "is_root_device": false, "cache_type": "WriteBack" }),
        ),
        ("PUT /machine-config", json!({ "mem_size_mib": 128, "vcpu_count": 33 })),
        (
            "PUT /snapshot/create",
            json!({ "mem_file_path": "a", "snapshot_path": "b", "version": "1" }),
        ),
        (
            "PUT /snapshot/load",
            json!({ "snapshot_path": "a", "mem_backend": { "backend_type": "File" } }),
        ),
        ("PUT /nowhere", json!({})),
    ] {
        assert!(!matches_schema(route, &body), "{route}");
    }
}
