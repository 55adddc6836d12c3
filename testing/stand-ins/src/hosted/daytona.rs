//! Daytona's v2 API and its toolbox, as far as sandkit uses them.
//!
//! Its weaknesses: a sandbox starts, a snapshot is built and a policy is applied only after the answer; a sandbox
//! from a snapshot has an open network; tokens expire; and a log loses its head.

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
use super::fleet::{Fleet, Logged, Machine, Program};
use super::request::{Call, Reply, json as reply, streamed, texts};

const LAG: Duration = Duration::from_millis(30);
const NOT_FOUND: (u16, &str) = (404, "NOT_FOUND");
const CREATE: &str = "labels lifecycle_policy create_timeout_seconds wait_seconds name idempotency_key";

pub(super) async fn serve(State(fleet): State<Arc<Fleet>>, request: Request) -> Response {
    // A service finishes what it has begun, whether or not its client stays.
    let served = tokio::spawn(async move { route(&fleet, &Call::of(request).await?).await })
        .await
        .unwrap();
    served
        .unwrap_or_else(|(status, code)| reply(status, json!({"code": code, "message": code, "source": "DAYTONA_API"})))
}

fn time(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

fn token(fleet: &Fleet, id: &str) -> String {
    format!("token-{id}-{}", fleet.epoch.load(Ordering::Relaxed))
}

async fn route(fleet: &Fleet, call: &Call) -> Reply {
    let path: Vec<_> = call.path.split('/').skip(1).collect();
    let wanted = if let ["toolbox", id, ..] = path[..] {
        token(fleet, id)
    } else {
        KEY.into()
    };
    if call.header("authorization") != format!("Bearer {wanted}") {
        return Err((401, "UNAUTHORIZED"));
    }
    let live = |id| fleet.get(id).filter(|machine| machine.end().is_some()).ok_or(NOT_FOUND);
    match (call.method.as_str(), &path[..]) {
        (_, ["toolbox", id, rest @ ..]) => toolbox(fleet, &*live(id)?, call, rest).await,
        ("POST", ["sandboxes"]) => create(fleet, call, call.fields(&format!("{CREATE} image network_policy"))?).await,
        ("POST", ["sandboxes", "from-snapshot"]) => {
            create(fleet, call, call.fields(&format!("{CREATE} snapshot"))?).await
        }
        ("GET", ["sandboxes"] | ["sandboxes", "search"]) => {
            let live = fleet.all().into_iter().filter(|machine| machine.end().is_some());
            let (page, next) = call.page(
                live.map(|machine| (machine.id.clone(), describe(&machine, call)))
                    .collect(),
            );
            Ok(reply(200, json!({"sandboxes": page, "next_cursor": next})))
        }
        // Only Daytona's own client waits this way.
        ("GET", ["sandboxes", "batch-wait"]) => {
            let found = call.asked("ids").split(',').filter_map(|id| live(id).ok());
            Ok(reply(
                200,
                json!({"sandboxes": found.map(|machine| describe(&machine, call)).collect::<Value>()}),
            ))
        }
        (_, ["sandboxes", id, rest @ ..]) => on_sandbox(fleet, &live(id)?, call, rest).await,
        ("GET", ["snapshots"] | ["snapshots", "search"]) => {
            let all = fleet
                .snapshots
                .lock()
                .unwrap()
                .clone()
                .into_iter()
                .map(|(id, (_, facts))| (id, facts));
            let named = all.filter(|(_, facts)| call.query.get("name").is_none_or(|name| facts["name"] == *name));
            let (page, next) = call.page(named.collect());
            Ok(reply(200, json!({"snapshots": page, "next_cursor": next})))
        }
        ("GET", ["snapshots", id]) => {
            let mut snapshots = fleet.snapshots.lock().unwrap();
            let facts = &mut snapshots.get_mut(*id).ok_or(NOT_FOUND)?.1;
            let shown = facts.clone();
            facts["status"] = "ready".into();
            Ok(reply(200, shown))
        }
        ("DELETE", ["snapshots", id]) => fleet
            .discard(id)
            .await
            .map(|_| reply(204, Value::Null))
            .ok_or(NOT_FOUND),
        _ => Err(NOT_FOUND),
    }
}

async fn create(fleet: &Fleet, call: &Call, body: &Value) -> Reply {
    let key = Some(call.header("idempotency-key"))
        .filter(|key| !key.is_empty())
        .ok_or((400, "IDEMPOTENCY_KEY_REQUIRED"))?;
    if body["image"].as_str().is_some_and(|image| image != "debian") {
        return Err((404, "IMAGE_NOT_FOUND"));
    }
    let machine = match fleet.all().into_iter().find(|machine| machine.facts()["key"] == key) {
        Some(replayed) => replayed,
        None => {
            let lasts = Duration::from_secs(body["lifecycle_policy"]["timeout_seconds"].as_u64().unwrap_or(900));
            let policy = rules(&body["network_policy"]);
            let network = json!({"desired": policy, "applied": policy, "desired_revision": 1, "applied_revision": 1});
            let facts = json!({"key": key, "labels": body["labels"], "network": network});
            fleet
                .create(fleet.fresh("sbx"), body["snapshot"].as_str(), lasts, facts)
                .await
                .ok_or((404, "SNAPSHOT_NOT_FOUND"))?
        }
    };
    let mut created = describe(&machine, call);
    (created["wait_cap_seconds"], created["access_token"]) = (0.into(), token(fleet, &machine.id).into());
    Ok(reply(201, created))
}

fn rules(asked: &Value) -> Value {
    let (blocks, domains): (Vec<_>, _) = (texts(&asked["allow_cidrs"]).collect(), &asked["allow_domains"]);
    let is_shut = asked["block_all"] == true || domains.is_array();
    if is_shut {
        json!({"block_all": true, "allow_cidrs": blocks, "allow_domains": domains, "version": 2})
    } else {
        Value::Null
    }
}

fn describe(machine: &Machine, call: &Call) -> Value {
    json!({
        "id": machine.id,
        "name": machine.id,
        "cursor": machine.id,
        "status": if machine.started_at + LAG > SystemTime::now() { "booting" } else { "running" },
        "class": "linux",
        "cpu": 0.5,
        "cores_max": 1,
        "memory_mib": 1024,
        "memory_max_mib": 2048,
        "disk_mib": 4096,
        "port_map": [],
        "region_id": "earth",
        "labels": machine.facts()["labels"],
        "lifecycle_policy": {"timeout_at": machine.end().map(time), "on_timeout": "delete", "wake_on_request": false},
        "toolbox_proxy_url": format!("http://{}/toolbox/{{sandbox_id}}", call.header("host")),
    })
}

async fn on_sandbox(fleet: &Fleet, machine: &Arc<Machine>, call: &Call, rest: &[&str]) -> Reply {
    Ok(match (call.method.as_str(), rest) {
        ("GET", []) => reply(200, describe(machine, call)),
        ("DELETE", []) => {
            fleet.delete(machine).await;
            reply(202, json!({"id": machine.id, "status": "deleting"}))
        }
        ("PUT", ["labels"]) => {
            machine.facts()["labels"] = call.fields("labels")?["labels"].clone();
            reply(200, json!({"id": machine.id, "labels": call.body["labels"]}))
        }
        ("PATCH", ["lifecycle-policy"]) => {
            let seconds = call.fields("timeout_seconds on_timeout")?["timeout_seconds"]
                .as_u64()
                .unwrap();
            machine.move_end(|_| SystemTime::now() + Duration::from_secs(seconds));
            reply(200, describe(machine, call))
        }
        ("POST", ["access-token"]) => {
            let operations = &call.fields("operations ports")?["operations"];
            let (token, until) = (
                token(fleet, &machine.id),
                time(SystemTime::now() + Duration::from_secs(3600)),
            );
            reply(
                201,
                json!({"access_token": token, "expires_at": until, "operations": operations, "token_type": "Bearer"}),
            )
        }
        (_, ["network-policy"]) => network(machine, call)?,
        ("POST", ["snapshots"]) => {
            let (id, now, name) = (
                fleet.fresh("snap"),
                time(SystemTime::now()),
                &call.fields("name")?["name"],
            );
            let facts = json!({
                "id": id, "cursor": id, "name": name, "status": "building", "class": "linux", "kind": "full",
                "region_id": "earth", "region_ids": ["earth"], "created_at": now, "updated_at": now,
            });
            fleet.save(machine, id.clone(), facts).await;
            reply(202, json!({"id": id, "status": "pending"}))
        }
        _ => return Err(NOT_FOUND),
    })
}

fn network(machine: &Arc<Machine>, call: &Call) -> Reply {
    let state = &mut machine.facts()["network"];
    let tag = |state: &Value| format!("\"{}\"", state["desired_revision"]);
    if call.method == "PUT" {
        if call.header("if-match") != tag(state) {
            return Err((412, "PRECONDITION_FAILED"));
        }
        state["desired"] = rules(call.fields("block_all allow_cidrs allow_domains")?);
        state["desired_revision"] = (state["desired_revision"].as_u64().unwrap() + 1).into();
        let machine = Arc::clone(machine);
        tokio::spawn(async move {
            tokio::time::sleep(LAG).await;
            let state = &mut machine.facts()["network"];
            (state["applied"], state["applied_revision"]) =
                (state["desired"].clone(), state["desired_revision"].clone());
        });
    }
    let mut response = reply(200, state.clone());
    response.headers_mut().insert("etag", tag(state).parse().unwrap());
    Ok(response)
}

fn process(program: &Program) -> Value {
    let mut shown = json!({
        "id": program.id, "kind": "exec", "state": program.end().map_or("running", |_| "terminal"), "cwd": "/",
        "tag": program.request["tag"], "stdin": program.request["stdin"].as_str().unwrap_or("closed"),
        "keepLogs": "on_exit_ttl", "createdAt": time(SystemTime::now()), "truncatedHead": program.log.borrow().evicted > 0,
    });
    match program.end() {
        Some(Some(Outcome::Signalled(_))) => (shown["reason"], shown["signal"]) = ("signaled".into(), "SIGKILL".into()),
        Some(Some(outcome)) => {
            (shown["reason"], shown["exitCode"]) = ("exited".into(), outcome.code().unwrap_or(127).into())
        }
        _ => {}
    }
    shown
}

async fn toolbox(fleet: &Fleet, machine: &Machine, call: &Call, rest: &[&str]) -> Reply {
    let program = |id| machine.program(id).ok_or((404, "PROCESS_NOT_FOUND"));
    Ok(match (call.method.as_str(), rest) {
        ("POST", ["processes"]) => {
            let body = call.fields("kind argv cwd env user tag stdin keepLogs")?;
            let argv: Vec<_> = texts(&body["argv"]).collect();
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
                process(
                    &*fleet
                        .start(machine, body, command)
                        .await
                        .ok_or((409, "SANDBOX_NOT_RUNNING"))?,
                ),
            )
        }
        ("GET", ["processes"]) => {
            let programs = machine.programs.lock().unwrap();
            let tagged = programs
                .iter()
                .filter(|program| program.request["tag"] == call.asked("tag"));
            let shown = tagged
                .map(|program| process(program))
                .filter(|shown| shown["state"] == call.asked("state"));
            reply(200, json!({"items": shown.collect::<Value>()}))
        }
        ("GET", ["processes", id, "logs"]) if (call.asked("follow"), call.asked("encoding")) == ("true", "base64") => {
            let program = program(id)?;
            streamed(
                "text/event-stream",
                program.follow().map(move |logged| event(&program, logged)),
            )
        }
        ("POST", ["processes", id, "stdin"]) => {
            let (body, process) = (call.fields("data encoding eof")?, program(id)?.process.clone());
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
        ("POST", ["processes", id, "signals"]) if call.fields("signal")?["signal"] == "SIGKILL" => {
            let program = Some(program(id)?)
                .filter(|program| program.end().is_none())
                .ok_or((409, "PROCESS_TERMINAL"))?;
            program.process.signal(Signal::KILL).await.ok();
            reply(204, Value::Null)
        }
        _ => return Err(NOT_FOUND),
    })
}

fn event(program: &Program, logged: Logged) -> String {
    let event = |name: &str, data: Value| format!("event: {name}\ndata: {data}\n\n");
    match logged {
        Logged::Frame(number, channel, data) => {
            let data = BASE64_STANDARD.encode(data);
            format!(
                "event: log\ndata: {{\"channel\":\"{channel}\",\"cursor\":\"{number}\",\"timestamp\":0,\"data\":\"{data}\"}}\n\n"
            )
        }
        Logged::Gap(last) => event(
            "warning",
            json!({"cursor": "0", "firstAvailableCursor": last.to_string(), "message": "evicted"}),
        ),
        Logged::End(None) => event("error", json!({"cursor": "0", "message": "the daemon has gone"})),
        Logged::End(Some(_)) => {
            let mut state = process(program);
            state["cursor"] = "end".into();
            event("state", state) + &event("eof", json!({"cursor": "end"}))
        }
    }
}
