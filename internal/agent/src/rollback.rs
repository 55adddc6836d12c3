//! Restores a snapshot in place: ends the workload, and applies the layer that undoes its later changes.

use std::fs::{self, File};
use std::io::{BufReader, Seek, Write};
use std::path::Path;

use sandkit_linux::layer::Applier;
use sandkit_protocol::layer::Ownership;
use sandkit_protocol::wire::{Failure, Item, MAX_CLIENT_SILENCE, MAX_DATA, Message, Receiver, Sender};

use crate::Reply;
use crate::agent::Agent;
use crate::files::{Purpose, staged_path_in};
use crate::snapshot::await_client;

/// Nothing changes until the whole layer has arrived. From then on the rollback goes on even if the client leaves.
pub(crate) async fn roll_back(agent: &Agent, ownership: &Ownership, sender: &Sender, receiver: &mut Receiver) -> Reply {
    let mount_points = agent.volumes.other_mount_points()?;
    let frozen = agent.freeze.freeze().await;
    let announcement = Message::Frozen {
        home: agent.environment()?.home(),
        mount_points: Vec::new(),
        mapped_files: None,
    };
    sender.message(&announcement).await?;
    let layer = receive_layer(receiver).await?;
    frozen.kill_workload().await;

    let mut applier = Applier::new(ownership, &mount_points);
    let mut archive = tar::Archive::new(BufReader::with_capacity(MAX_DATA, layer));
    for entry in archive.entries()? {
        applier.add_entry(entry).map_err(as_half_done)?;
        // The agent must go on answering pings.
        tokio::task::yield_now().await;
    }
    applier.finish().map_err(as_half_done)?;
    // The layer may have replaced files to which the agent had added its own lines.
    agent.environment()?.write_etc_files();
    agent.link.rewrite_resolver_file()?;
    Ok(Message::Done)
}

/// Stores the layer in a file that has no name. The file is on disk, since memory counts against the sandbox's limit.
async fn receive_layer(receiver: &mut Receiver) -> Result<File, Failure> {
    let path = staged_path_in(Path::new("/"), Purpose::Create)?;
    let mut file = File::options().read(true).write(true).create_new(true).open(&path)?;
    fs::remove_file(path)?;
    loop {
        match await_client(MAX_CLIENT_SILENCE, receiver.next()).await? {
            Item::Data(data) => file.write_all(&data)?,
            Item::End => break,
            _ => {}
        }
    }
    file.rewind()?;
    Ok(file)
}

fn as_half_done(mut failure: Failure) -> Failure {
    failure.message += "; the sandbox has lost its processes, and only some of its files are restored";
    failure
}
