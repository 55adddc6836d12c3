//! Vercel Sandbox's API, as far as sandkit uses it.
//!
//! The mock has these limitations of the real service:
//!
//! - Output is text, so bytes that are not UTF-8 are corrupted.
//! - A fatal signal shows only in the exit code.
//! - A snapshot stops the session.
//! - A deadline can only be postponed.
//! - A sandbox has at most five tags, and stays listed after it has stopped.
//! - A sandbox has one CPU or an even number, with 2 GiB for each, and a plan limits how many CPUs are created.
//! - A command's variables may have 4 KiB in all. That is known of a sandbox's variables, and assumed of a command's.
//! - A signal for a command that runs as root reaches only `sudo`.
//! - An OIDC token expires.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use futures_util::{StreamExt, future, stream};
use sandkit::{Command, Outcome, Signal};
use serde_json::{Value, json};

use super::KEY;
use super::fleet::{Fleet, LogItem, MockVm, Program};
use super::request::{ParsedRequest, RouteResult, json as reply, millis, streamed, strings_in};

const NOT_FOUND: (u16, &str) = (404, "not_found");
const STOPPED: (u16, &str) = (410, "sandbox_stopped");
const NO_STDIN: (u16, &str) = (400, "command_stdin_unavailable");
const JSON_LINES_TYPE: &str = "application/x-ndjson";
const DEFAULT_CPUS: u64 = 2;
const MEMORY_PER_CPU_MIB: u64 = 2048;
const MAX_VARIABLES_BYTES: usize = 4096;
/// Like `sudo`, this shell stays the command's parent.
const SUDO: &str = r#"exec 3>&2 2>/dev/null; (exec "$@" 2>&3 3>&-); exit $?"#;

pub(super) async fn serve(State(fleet): State<Arc<Fleet>>, request: Request) -> Response {
    // The request runs in its own task, because a real service finishes it even if the client disconnects.
    let served = tokio::spawn(async move { route(&fleet, &ParsedRequest::of(request).await?).await })
        .await
        .unwrap();
    served.unwrap_or_else(|(status, code)| reply(status, json!({"error": {"code": code, "message": code}})))
}

async fn route(fleet: &Fleet, request: &ParsedRequest) -> RouteResult {
    let token = request.header("authorization").trim_start_matches("Bearer ");
    if !is_valid(token) || request.query_param("teamId") != "team" {
        return Err((403, "forbidden"));
    }
    match (
        request.method.as_str(),
        &request.path.split('/').skip(1).collect::<Vec<_>>()[..],
    ) {
        ("POST", ["v3", "sandboxes"]) => create(fleet, request).await,
        ("GET", ["v2", "sandboxes"])
            if (request.query_param("project"), request.query_param("sortBy")) == ("project", "name") =>
        {
            let named = fleet
                .all()
                .into_iter()
                .filter(|vm| vm.id.starts_with(request.query_param("namePrefix")));
            let (page, next) = request.page(
                named
                    .map(|vm| (vm.id.clone(), sandbox_json(&vm)["sandbox"].take()))
                    .collect(),
            );
            Ok(reply(
                200,
                json!({"pagination": {"count": page.len(), "next": next}, "sandboxes": page}),
            ))
        }
        ("DELETE", ["v2", "sandboxes", "snapshots", id]) => fleet
            .delete_snapshot(id)
            .await
            .map(|metadata| reply(200, json!({"snapshot": metadata})))
            .ok_or(NOT_FOUND),
        (_, ["v2", "sandboxes", "sessions", session, rest @ ..]) => {
            let vm = session
                .strip_prefix("sbx_")
                .and_then(|name| fleet.get(name))
                .ok_or(NOT_FOUND)?;
            vm.deadline().ok_or(STOPPED)?;
            route_session(fleet, &vm, request, rest).await
        }
        (method, ["v2", "sandboxes", name]) if request.query_param("projectId") == "project" => {
            let vm = fleet.get(name).ok_or(NOT_FOUND)?;
            match method {
                "PATCH" => vm.metadata()["tags"] = checked_tags(request.checked_body("tags")?)?,
                "DELETE" => fleet.delete(&vm).await,
                _ => {}
            }
            let orphan = vm.metadata()["snapshot"].take();
            match orphan
                .as_str()
                .filter(|_| request.query_param("deleteOrphanSnapshots") == "true")
            {
                Some(snapshot) => drop(fleet.delete_snapshot(snapshot).await),
                None => vm.metadata()["snapshot"] = orphan,
            }
            Ok(reply(200, sandbox_json(&vm)))
        }
        _ => Err(NOT_FOUND),
    }
}

/// Accepts the lasting token, and any OIDC token until its expiry.
fn is_valid(token: &str) -> bool {
    let claims = token
        .split('.')
        .nth(1)
        .and_then(|part| BASE64_URL_SAFE_NO_PAD.decode(part).ok());
    let claims: Value = serde_json::from_slice(&claims.unwrap_or_default()).unwrap_or_default();
    token == KEY || claims["exp"].as_u64() > Some(millis(SystemTime::now()) / 1000)
}

fn checked_tags(body: &Value) -> Result<Value, (u16, &'static str)> {
    if body["tags"].as_object().is_some_and(|tags| tags.len() > 5) {
        Err((400, "bad_request"))
    } else {
        Ok(body["tags"].clone())
    }
}

/// Converts a requested network policy to the form in which Vercel reports it.
fn policy_json(requested: &Value) -> Value {
    match requested["allow"].as_object() {
        Some(named) => {
            json!({"mode": "custom", "allowedDomains": named.keys().collect::<Vec<_>>(), "allowedCIDRs": requested["subnets"]["allow"]})
        }
        None => json!({"mode": requested["mode"].as_str().unwrap_or("allow-all")}),
    }
}

async fn create(fleet: &Fleet, request: &ParsedRequest) -> RouteResult {
    let body =
        request.checked_body("projectId name image source timeout tags networkPolicy persistent region resources")?;
    let name = body["name"].as_str().unwrap();
    if fleet.get(name).is_some() {
        return Err((409, "conflict"));
    }
    if body["image"].as_str().is_some_and(|image| image != "debian") {
        return Err(NOT_FOUND);
    }
    let asked_cpus = body["resources"]["vcpus"].as_u64();
    let cpus = asked_cpus.unwrap_or(DEFAULT_CPUS);
    if cpus != 1 && !cpus.is_multiple_of(2) {
        return Err((400, "bad_request"));
    }
    if let Err(seconds) = fleet.admit(cpus.try_into().unwrap()) {
        let refusal = reply(
            429,
            json!({"error": {"code": "rate_limited", "message": "too many sandboxes"}}),
        );
        return Ok(([("retry-after", seconds.to_string())], refusal).into_response());
    }
    let metadata = json!({
        "tags": checked_tags(body)?, "policy": policy_json(&body["networkPolicy"]),
        "cpus": asked_cpus, "memory_mib": asked_cpus.map(|cpus| cpus * MEMORY_PER_CPU_MIB),
    });
    let time_to_live = body["timeout"].as_u64().unwrap();
    let vm = fleet
        .create(
            name.into(),
            body["source"]["snapshotId"].as_str(),
            Duration::from_millis(time_to_live),
            metadata,
        )
        .await;
    Ok(reply(200, sandbox_json(&*vm.ok_or((410, "snapshot_not_found"))?)))
}

fn sandbox_json(vm: &MockVm) -> Value {
    let (metadata, started, end) = (vm.metadata().clone(), millis(vm.started_at), vm.deadline());
    let (session, status) = (format!("sbx_{}", vm.id), end.map_or("stopped", |_| "running"));
    let cpus = metadata["cpus"].as_u64().unwrap_or(DEFAULT_CPUS);
    json!({
        "sandbox": {"name": vm.id, "currentSessionId": session, "status": status, "image": "debian", "tags": metadata["tags"]},
        "session": {
            "id": session, "status": status, "cwd": "/home/user", "vcpus": cpus, "memory": cpus * MEMORY_PER_CPU_MIB,
            "requestedAt": started, "startedAt": started, "timeout": end.map_or(0, |end| millis(end) - started), "networkPolicy": metadata["policy"],
        },
        "routes": [],
    })
}

async fn route_session(fleet: &Fleet, vm: &MockVm, request: &ParsedRequest, rest: &[&str]) -> RouteResult {
    match (request.method.as_str(), rest) {
        (_, ["cmd", rest @ ..]) => return route_commands(fleet, vm, request, rest).await,
        ("POST", ["extend-timeout"]) => {
            let more = request.checked_body("duration")?["duration"].as_u64().unwrap();
            vm.move_deadline(|end| end + Duration::from_millis(more));
        }
        ("POST", ["network-policy"]) => {
            vm.metadata()["policy"] = policy_json(request.checked_body("mode allow subnets")?)
        }
        ("POST", ["snapshot"]) => {
            request.checked_body("expiration")?;
            let (id, session) = (fleet.new_id("snap"), format!("sbx_{}", vm.id));
            let metadata = json!({
                "id": id, "sourceSessionId": session, "region": "iad1", "status": "created", "sizeBytes": 0, "createdAt": 0, "updatedAt": 0,
            });
            fleet.save_snapshot(vm, id.clone(), metadata.clone()).await;
            vm.metadata()["snapshot"] = id.into();
            vm.stop().await;
            return Ok(reply(
                201,
                json!({"snapshot": metadata, "session": sandbox_json(vm)["session"]}),
            ));
        }
        _ => return Err(NOT_FOUND),
    }
    Ok(reply(200, sandbox_json(vm)))
}

fn command_json(session: &str, program: &Program) -> Value {
    let code = program.end().flatten().map(|outcome| match outcome {
        Outcome::Signalled(signal) => 128 + signal.number(),
        other => other.code().unwrap_or(127),
    });
    let (name, args): (_, Vec<_>) = (
        &program.request["command"],
        strings_in(&program.request["args"]).collect(),
    );
    json!({"id": program.id, "name": name, "args": args, "cwd": "/", "sessionId": session, "exitCode": code, "startedAt": 0})
}

async fn route_commands(fleet: &Fleet, vm: &MockVm, request: &ParsedRequest, rest: &[&str]) -> RouteResult {
    let session = format!("sbx_{}", vm.id);
    let program = match (request.method.as_str(), rest) {
        ("POST", []) => {
            let body = request.checked_body("command args cwd env sudo attachStdin wait logs")?;
            let variables = body["env"].as_object().into_iter().flatten();
            let sizes = variables.map(|(name, value)| name.len() + value.as_str().unwrap().len());
            if sizes.sum::<usize>() > MAX_VARIABLES_BYTES {
                return Err((400, "bad_request"));
            }
            let program = body["command"].as_str().unwrap();
            let to_run = if body["sudo"] == true {
                Command::new("sh")
                    .args(["-c", SUDO, "sudo", program])
                    .env("SUDO_USER", "user")
            } else {
                Command::new(program).user("user")
            };
            let to_run = to_run.args(strings_in(&body["args"]));
            let to_run = if body["attachStdin"] == true {
                to_run.open_stdin()
            } else {
                to_run
            };
            let program = fleet.start(vm, body, to_run).await.ok_or(STOPPED)?;
            if body["wait"] == true
                && body["logs"] == true
                && (request.query_param("wait"), request.query_param("logs")) == ("true", "true")
            {
                let mut first = command_json(&session, &program);
                first["exitCode"].take();
                let first = stream::once(future::ready(format!("{}\n", json!({"command": first}))));
                return Ok(streamed(
                    JSON_LINES_TYPE,
                    first.chain(program.follow().map(move |item| log_line(&session, &program, item))),
                ));
            }
            program
        }
        ("GET", []) => {
            let all: Value = vm
                .programs
                .lock()
                .unwrap()
                .iter()
                .map(|program| command_json(&session, program))
                .collect();
            return Ok(reply(200, json!({"commands": all})));
        }
        (_, [id, ..]) => vm.program(id).ok_or(NOT_FOUND)?,
        _ => return Err(NOT_FOUND),
    };
    let mut answer = json!({});
    match rest {
        [_] if request.query_param("wait") == "true" => program.wait().await,
        [_, "kill"] => {
            let number = request.checked_body("signal")?["signal"]
                .as_i64()
                .unwrap()
                .try_into()
                .unwrap();
            match program.process.pid().filter(|_| program.request["sudo"] == true) {
                // `signal` would reach the whole process group.
                Some(sudo) => drop(vm.sandbox.exec(Command::shell(format!("kill -{number} {sudo}"))).await),
                None => drop(program.process.signal(Signal::from_number(number)).await),
            }
        }
        [_, "stdin"] => {
            let (body, mut stdin_bytes) = (
                request.checked_body("data offset close")?,
                program.stdin_bytes.lock().await,
            );
            let mut data = BASE64_STANDARD
                .decode(body["data"].as_str().unwrap_or_default())
                .unwrap();
            let offset = body["offset"]
                .as_u64()
                .map_or(*stdin_bytes, |offset| offset.try_into().unwrap());
            data.drain(
                ..stdin_bytes
                    .checked_sub(offset)
                    .ok_or((400, "bad_request"))?
                    .min(data.len()),
            );
            if !data.is_empty() {
                program.process.write(data.clone()).await.map_err(|_| NO_STDIN)?;
            }
            if body["close"] == true {
                program.process.close_stdin().await.map_err(|_| NO_STDIN)?;
            }
            *stdin_bytes += data.len();
            answer["bytesWritten"] = (*stdin_bytes).into();
        }
        [] | [_] => {}
        _ => return Err(NOT_FOUND),
    }
    answer["command"] = command_json(&session, &program);
    Ok(reply(200, answer))
}

fn log_line(session: &str, program: &Program, item: LogItem) -> String {
    let line = match item {
        LogItem::Frame(_, stream, data) => json!({"stream": stream, "data": String::from_utf8_lossy(&data)}),
        LogItem::End(Some(_)) => json!({"command": command_json(session, program)}),
        _ => json!({"stream": "error", "data": {"code": "sandbox_stream_closed", "message": "the stream closed"}}),
    };
    line.to_string() + "\n"
}
