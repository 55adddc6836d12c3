//! Vercel Sandbox's API, as far as sandkit uses it.
//!
//! Its weaknesses: output is text, and what is not UTF-8 is mangled; a signal shows only in the exit code; a snapshot
//! stops the session; an end can only be put off; a sandbox has five tags, and stays listed once it has stopped.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, future, stream};
use sandkit::{Command, Outcome, Signal};
use serde_json::{Value, json};

use super::KEY;
use super::fleet::{Fleet, Logged, Machine, Program};
use super::request::{Call, Reply, json as reply, millis, streamed, texts};

const NOT_FOUND: (u16, &str) = (404, "not_found");
const STOPPED: (u16, &str) = (410, "sandbox_stopped");
const NO_STDIN: (u16, &str) = (400, "command_stdin_unavailable");
const LINES: &str = "application/x-ndjson";

pub(super) async fn serve(State(fleet): State<Arc<Fleet>>, request: Request) -> Response {
    // A service finishes what it has begun, whether or not its client stays.
    let served = tokio::spawn(async move { route(&fleet, &Call::of(request).await?).await })
        .await
        .unwrap();
    served.unwrap_or_else(|(status, code)| reply(status, json!({"error": {"code": code, "message": code}})))
}

async fn route(fleet: &Fleet, call: &Call) -> Reply {
    if (call.header("authorization"), call.asked("teamId")) != (&format!("Bearer {KEY}"), "team") {
        return Err((403, "forbidden"));
    }
    match (
        call.method.as_str(),
        &call.path.split('/').skip(1).collect::<Vec<_>>()[..],
    ) {
        ("POST", ["v3", "sandboxes"]) => create(fleet, call).await,
        ("GET", ["v2", "sandboxes"]) if (call.asked("project"), call.asked("sortBy")) == ("project", "name") => {
            let named = fleet
                .all()
                .into_iter()
                .filter(|machine| machine.id.starts_with(call.asked("namePrefix")));
            let (page, next) = call.page(
                named
                    .map(|machine| (machine.id.clone(), describe(&machine)["sandbox"].take()))
                    .collect(),
            );
            Ok(reply(
                200,
                json!({"pagination": {"count": page.len(), "next": next}, "sandboxes": page}),
            ))
        }
        ("DELETE", ["v2", "sandboxes", "snapshots", id]) => fleet
            .discard(id)
            .await
            .map(|facts| reply(200, json!({"snapshot": facts})))
            .ok_or(NOT_FOUND),
        (_, ["v2", "sandboxes", "sessions", session, rest @ ..]) => {
            let machine = session
                .strip_prefix("sbx_")
                .and_then(|name| fleet.get(name))
                .ok_or(NOT_FOUND)?;
            machine.end().ok_or(STOPPED)?;
            on_session(fleet, &machine, call, rest).await
        }
        (method, ["v2", "sandboxes", name]) if call.asked("projectId") == "project" => {
            let machine = fleet.get(name).ok_or(NOT_FOUND)?;
            match method {
                "PATCH" => machine.facts()["tags"] = tags(call.fields("tags")?)?,
                "DELETE" => fleet.delete(&machine).await,
                _ => {}
            }
            let orphan = machine.facts()["snapshot"].take();
            match orphan
                .as_str()
                .filter(|_| call.asked("deleteOrphanSnapshots") == "true")
            {
                Some(snapshot) => drop(fleet.discard(snapshot).await),
                None => machine.facts()["snapshot"] = orphan,
            }
            Ok(reply(200, describe(&machine)))
        }
        _ => Err(NOT_FOUND),
    }
}

fn tags(body: &Value) -> Result<Value, (u16, &'static str)> {
    if body["tags"].as_object().is_some_and(|tags| tags.len() > 5) {
        Err((400, "bad_request"))
    } else {
        Ok(body["tags"].clone())
    }
}

/// As the service reads it back.
fn policy(asked: &Value) -> Value {
    match asked["allow"].as_object() {
        Some(named) => {
            json!({"mode": "custom", "allowedDomains": named.keys().collect::<Vec<_>>(), "allowedCIDRs": asked["subnets"]["allow"]})
        }
        None => json!({"mode": asked["mode"].as_str().unwrap_or("allow-all")}),
    }
}

async fn create(fleet: &Fleet, call: &Call) -> Reply {
    let body = call.fields("projectId name image source timeout tags networkPolicy persistent region")?;
    let name = body["name"].as_str().unwrap();
    if fleet.get(name).is_some() {
        return Err((409, "conflict"));
    }
    if body["image"].as_str().is_some_and(|image| image != "debian") {
        return Err(NOT_FOUND);
    }
    let (facts, lasts) = (
        json!({"tags": tags(body)?, "policy": policy(&body["networkPolicy"])}),
        body["timeout"].as_u64().unwrap(),
    );
    let machine = fleet
        .create(
            name.into(),
            body["source"]["snapshotId"].as_str(),
            Duration::from_millis(lasts),
            facts,
        )
        .await;
    Ok(reply(200, describe(&*machine.ok_or((410, "snapshot_not_found"))?)))
}

fn describe(machine: &Machine) -> Value {
    let (facts, started, end) = (machine.facts().clone(), millis(machine.started_at), machine.end());
    let (session, status) = (format!("sbx_{}", machine.id), end.map_or("stopped", |_| "running"));
    json!({
        "sandbox": {"name": machine.id, "currentSessionId": session, "status": status, "image": "debian", "tags": facts["tags"]},
        "session": {
            "id": session, "status": status, "cwd": "/home/user", "vcpus": 1, "memory": 2048, "requestedAt": started,
            "startedAt": started, "timeout": end.map_or(0, |end| millis(end) - started), "networkPolicy": facts["policy"],
        },
        "routes": [],
    })
}

async fn on_session(fleet: &Fleet, machine: &Machine, call: &Call, rest: &[&str]) -> Reply {
    match (call.method.as_str(), rest) {
        (_, ["cmd", rest @ ..]) => return on_commands(fleet, machine, call, rest).await,
        ("POST", ["extend-timeout"]) => {
            let more = call.fields("duration")?["duration"].as_u64().unwrap();
            machine.move_end(|end| end + Duration::from_millis(more));
        }
        ("POST", ["network-policy"]) => machine.facts()["policy"] = policy(call.fields("mode allow subnets")?),
        ("POST", ["snapshot"]) => {
            call.fields("expiration")?;
            let (id, session) = (fleet.fresh("snap"), format!("sbx_{}", machine.id));
            let facts = json!({
                "id": id, "sourceSessionId": session, "region": "iad1", "status": "created", "sizeBytes": 0, "createdAt": 0, "updatedAt": 0,
            });
            fleet.save(machine, id.clone(), facts.clone()).await;
            machine.facts()["snapshot"] = id.into();
            machine.stop().await;
            return Ok(reply(
                201,
                json!({"snapshot": facts, "session": describe(machine)["session"]}),
            ));
        }
        _ => return Err(NOT_FOUND),
    }
    Ok(reply(200, describe(machine)))
}

fn command(session: &str, program: &Program) -> Value {
    let code = program.end().flatten().map(|outcome| match outcome {
        Outcome::Signalled(signal) => 128 + signal.number(),
        other => other.code().unwrap_or(127),
    });
    let (name, args): (_, Vec<_>) = (&program.request["command"], texts(&program.request["args"]).collect());
    json!({"id": program.id, "name": name, "args": args, "cwd": "/", "sessionId": session, "exitCode": code, "startedAt": 0})
}

async fn on_commands(fleet: &Fleet, machine: &Machine, call: &Call, rest: &[&str]) -> Reply {
    let session = format!("sbx_{}", machine.id);
    let program = match (call.method.as_str(), rest) {
        ("POST", []) => {
            let body = call.fields("command args cwd env sudo attachStdin wait logs")?;
            let asked = Command::new(body["command"].as_str().unwrap()).args(texts(&body["args"]));
            let asked = if body["sudo"] == true {
                asked.env("SUDO_USER", "user")
            } else {
                asked.user("user")
            };
            let asked = if body["attachStdin"] == true {
                asked.open_stdin()
            } else {
                asked
            };
            let program = fleet.start(machine, body, asked).await.ok_or(STOPPED)?;
            if body["wait"] == true
                && body["logs"] == true
                && (call.asked("wait"), call.asked("logs")) == ("true", "true")
            {
                let mut first = command(&session, &program);
                first["exitCode"].take();
                let first = stream::once(future::ready(format!("{}\n", json!({"command": first}))));
                return Ok(streamed(
                    LINES,
                    first.chain(program.follow().map(move |logged| line(&session, &program, logged))),
                ));
            }
            program
        }
        ("GET", []) => {
            let all: Value = machine
                .programs
                .lock()
                .unwrap()
                .iter()
                .map(|program| command(&session, program))
                .collect();
            return Ok(reply(200, json!({"commands": all})));
        }
        (_, [id, ..]) => machine.program(id).ok_or(NOT_FOUND)?,
        _ => return Err(NOT_FOUND),
    };
    let mut answer = json!({});
    match rest {
        [_] if call.asked("wait") == "true" => program.wait().await,
        [_, "kill"] => {
            let number = call.fields("signal")?["signal"].as_i64().unwrap().try_into().unwrap();
            program.process.signal(Signal::from_number(number)).await.ok();
        }
        [_, "stdin"] => {
            let (body, mut written) = (call.fields("data offset close")?, program.written.lock().await);
            let mut data = BASE64_STANDARD
                .decode(body["data"].as_str().unwrap_or_default())
                .unwrap();
            let offset = body["offset"]
                .as_u64()
                .map_or(*written, |offset| offset.try_into().unwrap());
            data.drain(..written.checked_sub(offset).ok_or((400, "bad_request"))?.min(data.len()));
            if !data.is_empty() {
                program.process.write(data.clone()).await.map_err(|_| NO_STDIN)?;
            }
            if body["close"] == true {
                program.process.close_stdin().await.map_err(|_| NO_STDIN)?;
            }
            *written += data.len();
            answer["bytesWritten"] = (*written).into();
        }
        [] | [_] => {}
        _ => return Err(NOT_FOUND),
    }
    answer["command"] = command(&session, &program);
    Ok(reply(200, answer))
}

fn line(session: &str, program: &Program, logged: Logged) -> String {
    let line = match logged {
        Logged::Frame(_, stream, data) => json!({"stream": stream, "data": String::from_utf8_lossy(&data)}),
        Logged::End(Some(_)) => json!({"command": command(session, program)}),
        _ => json!({"stream": "error", "data": {"code": "sandbox_stream_closed", "message": "the stream closed"}}),
    };
    line.to_string() + "\n"
}
