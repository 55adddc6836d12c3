//! Pins the JSON names that differ from their Rust names. Agents and keepers of earlier releases depend on them.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::config::{AgentConfig, ContainerAgentConfig};
use crate::layer::{LayerJob, Ownership};
use crate::plan::{KeeperResponse, LaunchPlan, PlannedEntry, RootSetup};
use crate::pod::RelayHello;
use crate::vm::{BootSnapshot, VmHello};
use crate::wire::{Message, Request};

const SECRET: &str = "hunter2";

/// Asserts that `released` is read as a `T`, and written again exactly. Also that `Debug` hides [`SECRET`].
#[track_caller]
fn assert_round_trip<T: Serialize + DeserializeOwned + std::fmt::Debug>(released: Value) {
    let parsed: T = serde_json::from_value(released.clone()).unwrap();
    assert_eq!(serde_json::to_value(&parsed).unwrap(), released);
    assert!(!format!("{parsed:?}").contains(SECRET), "{parsed:?}");
}

fn duration() -> Value {
    json!({"secs": 1, "nanos": 0})
}

fn time() -> Value {
    json!({"secs_since_epoch": 1, "nanos_since_epoch": 0})
}

fn agent_config() -> Value {
    json!({
        "key": vec![7; 16], "env": {"TOKEN": SECRET}, "workdir": "/work", "user": "root",
        "confinement": {
            "shield_host_root": true, "capabilities": 0, "allow_escalation": false, "process_limit": 9,
            "stops_by_tracing": false, "seccomp": [[6, 0, 0, 0]],
        },
    })
}

fn vm_setup() -> Value {
    json!({"limits": [], "shared_memory": 1, "restore": null})
}

#[test]
fn the_agents_settings_keep_their_names() {
    assert_round_trip::<AgentConfig>(agent_config());
    assert_round_trip::<ContainerAgentConfig>(json!({
        "boot": agent_config(), "lifetime": duration(), "memory_is_limited": true, "restore": null,
        "volumes": [], "shortcut": "/socket",
    }));
    assert_round_trip::<RelayHello>(json!({
        "key": vec![7; 16], "tether": 1, "received": 2,
        "claim": {
            "boot": agent_config(), "lifetime": duration(), "lease": duration(), "memory_is_limited": true,
            "is_offline": true,
        },
    }));
    assert_round_trip::<VmHello>(json!({
        "boot": agent_config(), "now": time(), "seed": vec![0; 32], "furnishing": vm_setup(),
    }));
}

#[test]
fn the_launch_plan_keeps_its_names() {
    let api_call = json!({"method": "PUT", "path": "/vm", "body": {}});
    assert_round_trip::<LaunchPlan>(json!({
        "folder": "/f", "contents": [], "image": null, "cgroups": [], "oom_counter": null,
        "memory_watch": {"statistics": "/s", "limit": 1, "allowance": 2},
        "argv": [], "transport": "Vsock",
        "checkpoints": {"save": [], "restore": [], "restart": [], "stale": ["a"]},
        "machine": {
            "folder": "vm", "owner": 1, "format": null, "start": [], "save": [], "resume": api_call,
            "booted": {"KeepAs": "/b"}, "patience": duration(), "furnishing": vm_setup(),
        },
        "boot": agent_config(), "lifetime": duration(),
    }));
    assert_round_trip::<BootSnapshot>(json!({"Load": "/b"}));
    assert_round_trip::<Vec<PlannedEntry>>(json!([
        {"File": ["a", SECRET]}, {"Link": ["a", "b"]}, {"Copy": ["a", "b"]}, {"Duplicate": ["a", "b"]},
    ]));
    assert_round_trip::<RootSetup>(json!({
        "target": "/", "own_namespaces": true, "overlay": null, "restore": null, "mounted": [], "hold_tmp": true,
    }));
}

#[test]
fn the_keepers_responses_keep_their_names() {
    assert_round_trip::<Vec<KeeperResponse>>(json!([
        {"Saved": "Handover"},
        {"Trouble": {"report": "r", "restarted": true}},
        {"Status": {"record": SECRET, "expires_at": time(), "paused": false, "halted": true, "network": null}},
        {"Ended": {"Refused": {"kind": "InvalidLayer", "message": "m", "path": null}}},
    ]));
}

#[test]
fn layer_jobs_keep_their_names() {
    let disk = json!({"written": "/w", "image": "/i", "skeleton": null, "mounted": [], "sole_owner": null});
    assert_round_trip::<Vec<LayerJob>>(json!([{"Survey": disk}]));
    assert_round_trip::<Vec<Ownership>>(json!(["Kept", {"GivenTo": "ann"}, {"Only": [1, 2]}, "Flattened"]));
}

#[test]
fn requests_and_messages_keep_their_names() {
    assert_round_trip::<Vec<Request>>(json!([
        {"Hold": {"checkpoint": {"deleted_files": true, "polled_tcp": false}}},
        {"PackOwn": "Changes"},
        {"Take": "Proxy"},
        {"Process": {"id": 1, "call": "Supply"}},
        {"Proxy": {"variables": {"TOKEN": SECRET}, "authority": "PEM", "rank": 1}},
        {"Exec": {
            "id": 1, "argv": ["echo", SECRET], "cwd": "/", "env": {"TOKEN": SECRET}, "user": null,
            "open_stdin": false, "timeout": null, "terminal": null, "tied": true,
        }},
    ]));
    assert_round_trip::<Vec<Message>>(json!([
        {"Held": {"home": "/root", "mounted": []}},
        "Knocked",
        {"Live": {"pid": 1, "command": SECRET, "cpu": duration(), "memory": 2}},
        {"Cpu": duration()},
    ]));
}
