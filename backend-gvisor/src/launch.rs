//! Turns a spec into the commands that run, save and restore a sandbox.

use std::path::Path;

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_host::{Launch, MemoryTerms, Start};
use sandkit_protocol::plan::{CHECKPOINT, Checkpoints, Content, Root, Transport};
use sandkit_protocol::wire::Raw;

use crate::bundle;
use crate::runsc::{Runsc, STATE};

/// The agent's program, in the sandbox's folder. Saved memory needs the very one that it ran.
const AGENT_COPY: &str = "agent";
/// Added to a memory limit for gVisor's own kernel, so that the workload gets what it was promised.
const KERNEL_MEMORY: u64 = 96 << 20;
/// What a hog may take on top of that before it is dead, and so where the host ends the whole sandbox.
const MEMORY_MARGIN: u64 = 256 << 20;

pub(crate) fn plan(runsc: &Runsc, mut start: Start) -> Result<Launch> {
    if !runsc.is_root {
        start.sole_owner = Some((0, 0));
        if start.account().map(|account| (account.uid, account.gid))? != (0, 0) {
            let message = format!(
                "the image's user `{}` needs the capability `user`, which is absent here",
                start.info.user
            );
            return Err(Error::new(ErrorKind::Unsupported, message).with_fix("run sandkit as root"));
        }
    }
    let terms = MemoryTerms::new(runsc.version().to_owned(), Some(AGENT_COPY.into()), Some(runsc.saves()));
    let memory = start.take_memory(&terms, false)?;

    let (id, setuid) = (start.info.id.to_string(), start.info.privilege_escalation);
    let image_path = format!("--image-path={CHECKPOINT}");
    let root = Root {
        own_namespaces: true,
        ..start.root()
    };
    let command = |root: Root, words: &[&str]| {
        Ok::<_, Error>([&start.preparing(&root)?[..], &runsc.command(setuid, words)].concat())
    };
    let run = |root| command(Root { hold_tmp: true, ..root }, &["run", &id]);
    let restore = |root| command(root, &["restore", &image_path, &id]);
    let as_it_is = Root {
        restore: None,
        ..root.clone()
    };
    let checkpoints = Checkpoints {
        save: runsc.command(setuid, &["checkpoint", &image_path, &id]),
        restore: restore(as_it_is.clone())?,
        restart: run(as_it_is)?,
        stale: vec![Raw::os(STATE), Start::stale_overlay()],
    };
    let argv = if memory.is_some() { restore(root)? } else { run(root)? };

    let mut contents = vec![Content::File(
        Raw::os("config.json"),
        bundle::config(&start, &start.folder.join(AGENT_COPY))?,
    )];
    match &memory {
        None => contents.push(Content::Copy(Raw::os(AGENT_COPY), Raw::os(start.program))),
        Some(memory) => {
            contents.push(Content::Folder(Raw::os(CHECKPOINT)));
            contents.extend(memory.files.iter().map(|(name, source)| {
                let name = if Some(name) == memory.terms.agent.as_ref() {
                    AGENT_COPY.into()
                } else {
                    Path::new(CHECKPOINT).join(name)
                };
                Content::Copy(Raw::os(name), Raw::os(source))
            }));
        }
    }
    let (cgroups, oom_counter, watch) =
        start
            .cgroups
            .plan_with_watch(&start.info.id, &start.info.limits, KERNEL_MEMORY, MEMORY_MARGIN);
    let confinement = start.confinement(true)?;
    let mut launch = start.launch(argv, confinement)?;
    let plan = &mut launch.plan;
    plan.contents.extend(contents);
    (plan.cgroups, plan.oom_counter, plan.memory_watch) = (cgroups, oom_counter, watch);
    plan.transport = match memory.map(|memory| memory.transport) {
        Some(Transport::TunnelOnStdin) => Transport::TunnelOnStdout,
        _ => Transport::TunnelOnStdin,
    };
    (plan.checkpoints, launch.record.memory) = runsc.is_root.then_some((checkpoints, terms)).unzip();
    Ok(launch)
}
