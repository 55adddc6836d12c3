//! Daytona's v2 API and its toolbox, as far as sandkit uses them.
//!
//! The mock has these limitations of the real service:
//!
//! - A sandbox starts, a snapshot is built and a network policy is applied only after the response.
//! - A sandbox that starts from a snapshot has an open network.
//! - Access tokens expire.
//! - A creation may be refused for lack of capacity, with no time to come back.
//! - An idempotency key is refused if it comes again with another body.
//! - A sandbox has whole CPUs, and one that starts from a snapshot has the size of the snapshot's source.
//! - A process's log drops its oldest output.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use axum::extract::{Request, State};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::StreamExt;
use sandkit::{Command, Outcome, Signal};
use serde_json::{Value, json};

use super::KEY;
use super::fleet::{Fleet, LogItem, MockVm, Program};
use super::request::{ParsedRequest, RouteResult, json as reply, streamed, strings_in};

const APPLY_DELAY: Duration = Duration::from_millis(30);
const NOT_FOUND: (u16, &str) = (404, "NOT_FOUND");
const COMMON_CREATE_FIELDS: &str = "labels lifecycle_policy create_timeout_seconds wait_seconds name idempotency_key";
const SIZE_FIELDS: &str = "cpu cores_max memory_mib memory_max_mib";

pub(super) async fn serve(State(fleet): State<Arc<Fleet>>, request: Request) -> Response {
    // The request runs in its own task, because a real service finishes it even if the client disconnects.
    let served = tokio::spawn(async move { route(&fleet, &ParsedRequest::of(request).await?).await })
        .await
        .unwrap();
    served
        .unwrap_or_else(|(status, code)| reply(status, json!({"code": code, "message": code, "source": "DAYTONA_API"})))
}

fn format_time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

fn token(fleet: &Fleet, id: &str) -> String {
    format!("token-{id}-{}", fleet.epoch.load(Ordering::Relaxed))
}

async fn route(fleet: &Fleet, request: &ParsedRequest) -> RouteResult {
    let path: Vec<_> = request.path.split('/').skip(1).collect();
    let wanted = if let ["toolbox", id, ..] = path[..] {
        token(fleet, id)
    } else {
        KEY.into()
    };
    if request.header("authorization") != format!("Bearer {wanted}") {
        return Err((401, "UNAUTHORIZED"));
    }
    let live = |id| fleet.get(id).filter(|vm| vm.deadline().is_some()).ok_or(NOT_FOUND);
    match (request.method.as_str(), &path[..]) {
        (_, ["toolbox", id, rest @ ..]) => route_toolbox(fleet, &*live(id)?, request, rest).await,
        ("POST", ["sandboxes"]) => {
            create(
                fleet,
                request,
                request.checked_body(&format!("{COMMON_CREATE_FIELDS} image network_policy {SIZE_FIELDS}"))?,
            )
            .await
        }
        ("POST", ["sandboxes", "from-snapshot"]) => {
            create(
                fleet,
                request,
                request.checked_body(&format!("{COMMON_CREATE_FIELDS} snapshot"))?,
            )
            .await
        }
        ("GET", ["sandboxes"] | ["sandboxes", "search"]) => {
            let live = fleet.all().into_iter().filter(|vm| vm.deadline().is_some());
            let (page, next) = request.page(live.map(|vm| (vm.id.clone(), sandbox_json(&vm, request))).collect());
            Ok(reply(200, json!({"sandboxes": page, "next_cursor": next})))
        }
        // Only Daytona's own client waits this way.
        ("GET", ["sandboxes", "batch-wait"]) => {
            let found = request.query_param("ids").split(',').filter_map(|id| live(id).ok());
            Ok(reply(
                200,
                json!({"sandboxes": found.map(|vm| sandbox_json(&vm, request)).collect::<Value>()}),
            ))
        }
        (_, ["sandboxes", id, rest @ ..]) => route_sandbox(fleet, &live(id)?, request, rest).await,
        ("GET", ["snapshots"] | ["snapshots", "search"]) => {
            let all = fleet
                .snapshots
                .lock()
                .unwrap()
                .clone()
                .into_iter()
                .map(|(id, (_, metadata))| (id, metadata));
            let named =
                all.filter(|(_, metadata)| request.query.get("name").is_none_or(|name| metadata["name"] == *name));
            let (page, next) = request.page(named.collect());
            Ok(reply(200, json!({"snapshots": page, "next_cursor": next})))
        }
        ("GET", ["snapshots", id]) => {
            let mut snapshots = fleet.snapshots.lock().unwrap();
            let metadata = &mut snapshots.get_mut(*id).ok_or(NOT_FOUND)?.1;
            let reported = metadata.clone();
            metadata["status"] = "ready".into();
            Ok(reply(200, reported))
        }
        ("DELETE", ["snapshots", id]) => fleet
            .delete_snapshot(id)
            .await
            .map(|_| reply(204, Value::Null))
            .ok_or(NOT_FOUND),
        _ => Err(NOT_FOUND),
    }
}

async fn create(fleet: &Fleet, request: &ParsedRequest, body: &Value) -> RouteResult {
    let key = Some(request.header("idempotency-key"))
        .filter(|key| !key.is_empty())
        .ok_or((400, "IDEMPOTENCY_KEY_REQUIRED"))?;
    if body["image"].as_str().is_some_and(|image| image != "debian") {
        return Err((404, "IMAGE_NOT_FOUND"));
    }
    let first_body = fleet
        .first_bodies
        .lock()
        .unwrap()
        .entry(key.into())
        .or_insert(body.clone())
        .clone();
    if first_body != *body {
        return Err((409, "IDEMPOTENCY_KEY_REUSED"));
    }
    let vm = match fleet.all().into_iter().find(|vm| vm.metadata()["key"] == key) {
        Some(replayed) => replayed,
        None => {
            let size = size_json(fleet, body)?;
            fleet.admit(1).map_err(|_| (503, "NO_CAPACITY"))?;
            let time_to_live = Duration::from_secs(body["lifecycle_policy"]["timeout_seconds"].as_u64().unwrap_or(900));
            let policy = policy_json(&body["network_policy"]);
            let network = json!({"desired": policy, "applied": policy, "desired_revision": 1, "applied_revision": 1});
            let metadata = json!({
                "key": key, "labels": body["labels"], "network": network,
                "cpus": size["cpus"], "memory_mib": size["memory_mib"],
            });
            fleet
                .create(fleet.new_id("sbx"), body["snapshot"].as_str(), time_to_live, metadata)
                .await
                .ok_or((404, "SNAPSHOT_NOT_FOUND"))?
        }
    };
    let mut created = sandbox_json(&vm, request);
    (created["wait_cap_seconds"], created["access_token"]) = (0.into(), token(fleet, &vm.id).into());
    Ok(reply(201, created))
}

/// The size of the sandbox that `body` asks for.
fn size_json(fleet: &Fleet, body: &Value) -> Result<Value, (u16, &'static str)> {
    if let Some(id) = body["snapshot"].as_str() {
        let snapshots = fleet.snapshots.lock().unwrap();
        return Ok(snapshots.get(id).ok_or((404, "SNAPSHOT_NOT_FOUND"))?.1["source_size"].clone());
    }
    let cpus = body["cores_max"].as_f64().map(|cores| cores * 2.0);
    if cpus.is_some_and(|cpus| cpus.fract() != 0.0) {
        return Err((400, "BAD_REQUEST"));
    }
    Ok(json!({"cpus": cpus, "memory_mib": body["memory_max_mib"]}))
}

fn policy_json(requested: &Value) -> Value {
    let (cidr_blocks, domains): (Vec<_>, _) = (
        strings_in(&requested["allow_cidrs"]).collect(),
        &requested["allow_domains"],
    );
    let is_blocked = requested["block_all"] == true || domains.is_array();
    if is_blocked {
        json!({"block_all": true, "allow_cidrs": cidr_blocks, "allow_domains": domains, "version": 2})
    } else {
        Value::Null
    }
}

fn sandbox_json(vm: &MockVm, request: &ParsedRequest) -> Value {
    let metadata = vm.metadata().clone();
    json!({
        "id": vm.id,
        "name": vm.id,
        "cursor": vm.id,
        "status": if vm.started_at + APPLY_DELAY > SystemTime::now() { "booting" } else { "running" },
        "class": "linux",
        "cpu": 0.5,
        "cores_max": metadata["cpus"].as_f64().unwrap_or(2.0) / 2.0,
        "memory_mib": 1024,
        "memory_max_mib": metadata["memory_mib"].as_u64().unwrap_or(2048),
        "disk_mib": 4096,
        "port_map": [],
        "region_id": "earth",
        "labels": metadata["labels"],
        "lifecycle_policy": {"timeout_at": vm.deadline().map(format_time), "on_timeout": "delete", "wake_on_request": false},
        "toolbox_proxy_url": format!("http://{}/toolbox/{{sandbox_id}}", request.header("host")),
    })
}

async fn route_sandbox(fleet: &Fleet, vm: &Arc<MockVm>, request: &ParsedRequest, rest: &[&str]) -> RouteResult {
    Ok(match (request.method.as_str(), rest) {
        ("GET", []) => reply(200, sandbox_json(vm, request)),
        ("DELETE", []) => {
            fleet.delete(vm).await;
            reply(202, json!({"id": vm.id, "status": "deleting"}))
        }
        ("PUT", ["labels"]) => {
            vm.metadata()["labels"] = request.checked_body("labels")?["labels"].clone();
            reply(200, json!({"id": vm.id, "labels": request.body["labels"]}))
        }
        ("PATCH", ["lifecycle-policy"]) => {
            let seconds = request.checked_body("timeout_seconds on_timeout")?["timeout_seconds"]
                .as_u64()
                .unwrap();
            vm.move_deadline(|_| SystemTime::now() + Duration::from_secs(seconds));
            reply(200, sandbox_json(vm, request))
        }
        ("POST", ["access-token"]) => {
            let operations = &request.checked_body("operations ports")?["operations"];
            let (token, until) = (
                token(fleet, &vm.id),
                format_time(SystemTime::now() + Duration::from_secs(3600)),
            );
            reply(
                201,
                json!({"access_token": token, "expires_at": until, "operations": operations, "token_type": "Bearer"}),
            )
        }
        (_, ["network-policy"]) => route_network_policy(vm, request)?,
        ("POST", ["snapshots"]) => {
            let (id, now, name) = (
                fleet.new_id("snap"),
                format_time(SystemTime::now()),
                &request.checked_body("name")?["name"],
            );
            let source = vm.metadata().clone();
            let metadata = json!({
                "source_size": {"cpus": source["cpus"], "memory_mib": source["memory_mib"]},
                "id": id, "cursor": id, "name": name, "status": "building", "class": "linux", "kind": "full",
                "region_id": "earth", "region_ids": ["earth"], "created_at": now, "updated_at": now,
            });
            fleet.save_snapshot(vm, id.clone(), metadata).await;
            reply(202, json!({"id": id, "status": "pending"}))
        }
        _ => return Err(NOT_FOUND),
    })
}

fn route_network_policy(vm: &Arc<MockVm>, request: &ParsedRequest) -> RouteResult {
    let state = &mut vm.metadata()["network"];
    let tag = |state: &Value| format!("\"{}\"", state["desired_revision"]);
    if request.method == "PUT" {
        if request.header("if-match") != tag(state) {
            return Err((412, "PRECONDITION_FAILED"));
        }
        state["desired"] = policy_json(request.checked_body("block_all allow_cidrs allow_domains")?);
        state["desired_revision"] = (state["desired_revision"].as_u64().unwrap() + 1).into();
        let vm = Arc::clone(vm);
        tokio::spawn(async move {
            tokio::time::sleep(APPLY_DELAY).await;
            let state = &mut vm.metadata()["network"];
            (state["applied"], state["applied_revision"]) =
                (state["desired"].clone(), state["desired_revision"].clone());
        });
    }
    let mut response = reply(200, state.clone());
    response.headers_mut().insert("etag", tag(state).parse().unwrap());
    Ok(response)
}

fn process_json(program: &Program) -> Value {
    let mut reported = json!({
        "id": program.id, "kind": "exec", "state": program.end().map_or("running", |_| "terminal"), "cwd": "/",
        "tag": program.request["tag"], "stdin": program.request["stdin"].as_str().unwrap_or("closed"),
        "keepLogs": "on_exit_ttl", "createdAt": format_time(SystemTime::now()), "truncatedHead": program.log.borrow().evicted > 0,
    });
    match program.end() {
        Some(Some(Outcome::Signalled(_))) => {
            (reported["reason"], reported["signal"]) = ("signaled".into(), "SIGKILL".into())
        }
        Some(Some(outcome)) => {
            (reported["reason"], reported["exitCode"]) = ("exited".into(), outcome.code().unwrap_or(127).into())
        }
        _ => {}
    }
    reported
}

async fn route_toolbox(fleet: &Fleet, vm: &MockVm, request: &ParsedRequest, rest: &[&str]) -> RouteResult {
    let program = |id| vm.program(id).ok_or((404, "PROCESS_NOT_FOUND"));
    Ok(match (request.method.as_str(), rest) {
        ("POST", ["processes"]) => {
            let body = request.checked_body("kind argv cwd env user tag stdin keepLogs")?;
            let argv: Vec<_> = strings_in(&body["argv"]).collect();
            let command = Command::new(&argv[0])
                .args(&argv[1..])
                .user(body["user"].as_str().unwrap_or("user"));
            let command = if body["stdin"] == "open" {
                command.open_stdin()
            } else {
                command
            };
            reply(
                201,
                process_json(
                    &*fleet
                        .start(vm, body, command)
                        .await
                        .ok_or((409, "SANDBOX_NOT_RUNNING"))?,
                ),
            )
        }
        ("GET", ["processes"]) => {
            let programs = vm.programs.lock().unwrap();
            let tagged = programs
                .iter()
                .filter(|program| program.request["tag"] == request.query_param("tag"));
            let reported = tagged
                .map(|program| process_json(program))
                .filter(|reported| reported["state"] == request.query_param("state"));
            reply(200, json!({"items": reported.collect::<Value>()}))
        }
        ("GET", ["processes", id, "logs"])
            if (request.query_param("follow"), request.query_param("encoding")) == ("true", "base64") =>
        {
            let program = program(id)?;
            streamed(
                "text/event-stream",
                program.follow().map(move |item| event(&program, item)),
            )
        }
        ("POST", ["processes", id, "stdin"]) => {
            let (body, process) = (request.checked_body("data encoding eof")?, program(id)?.process.clone());
            let data = body["data"].as_str().unwrap_or_default();
            let data = if body["encoding"] == "base64" {
                BASE64_STANDARD.decode(data).unwrap()
            } else {
                data.into()
            };
            process.write(data).await.or_else(|_| {
                if body["eof"] == true {
                    Ok(())
                } else {
                    Err((409, "STDIN_CLOSED"))
                }
            })?;
            if body["eof"] == true {
                process.close_stdin().await.map_err(|_| (409, "STDIN_CLOSED"))?;
            }
            reply(204, Value::Null)
        }
        ("POST", ["processes", id, "signals"]) if request.checked_body("signal")?["signal"] == "SIGKILL" => {
            let program = Some(program(id)?)
                .filter(|program| program.end().is_none())
                .ok_or((409, "PROCESS_TERMINAL"))?;
            program.process.signal(Signal::KILL).await.ok();
            reply(204, Value::Null)
        }
        _ => return Err(NOT_FOUND),
    })
}

fn event(program: &Program, item: LogItem) -> String {
    let event = |name: &str, data: Value| format!("event: {name}\ndata: {data}\n\n");
    match item {
        LogItem::Frame(number, channel, data) => {
            let data = BASE64_STANDARD.encode(data);
            format!(
                "event: log\ndata: {{\"channel\":\"{channel}\",\"cursor\":\"{number}\",\"timestamp\":0,\"data\":\"{data}\"}}\n\n"
            )
        }
        LogItem::Gap(last) => event(
            "warning",
            json!({"cursor": "0", "firstAvailableCursor": last.to_string(), "message": "evicted"}),
        ),
        LogItem::End(None) => event("error", json!({"cursor": "0", "message": "the daemon has gone"})),
        LogItem::End(Some(_)) => {
            let mut state = process_json(program);
            state["cursor"] = "end".into();
            event("state", state) + &event("eof", json!({"cursor": "end"}))
        }
    }
}
