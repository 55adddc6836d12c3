//! Reads a sandbox's files from the host, in a child process that runs the static program's role `ReadLayer`.

use std::io;
use std::process::Stdio;

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use sandkit_core::driver::LayerItem;
use sandkit_core::{Error, Result, Streamed};
use sandkit_protocol::Role;
use sandkit_protocol::layer::LayerJob;
use sandkit_protocol::plan::to_line;
use sandkit_protocol::wire::{ByteString, MAX_DATA};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio_util::io::ReaderStream;

use super::{BackendResources, is_vanished_mount};
use crate::parse_layer_report;

/// How often the process is started again after bwrap met a vanished mount.
const MAX_RETRIES: u32 = 4;

/// Runs `job`, and streams the layer that it prints.
pub(super) async fn read_layer(resources: &BackendResources, job: &LayerJob) -> Result<Streamed<LayerItem>> {
    let mut retries = 0;
    loop {
        let mut items = start(resources, job).await?.fuse();
        match items.next().await {
            Some(Err(error)) if is_vanished_mount(&error) && retries < MAX_RETRIES => {
                retries += 1;
                tracing::debug!(
                    retries,
                    "reading the sandbox's files again at once: a mount of the host vanished"
                );
            }
            first => return Ok(stream::iter(first).chain(items).boxed()),
        }
    }
}

async fn start(resources: &BackendResources, job: &LayerJob) -> Result<Streamed<LayerItem>> {
    let cannot_read = |cause| Error::io("cannot read the sandbox's files", cause);
    // Not `kill_on_drop`: a bwrap that is killed as it starts leaves a child that waits for ever.
    // The process ends when its pipes close.
    let mut command = command_as_root(resources, job);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().map_err(cannot_read)?;
    let (Some(mut stdin), Some(stdout)) = (child.stdin.take(), child.stdout.take()) else {
        return Err(cannot_read(io::ErrorKind::BrokenPipe.into()));
    };
    // Writing fails only if the process has exited, and then its report says why.
    stdin.write_all(&to_line(job).map_err(cannot_read)?).await.ok();

    // A task reads stderr meanwhile. Otherwise a long report would fill that pipe, and stdout would never close.
    let exit = tokio::spawn(child.wait_with_output());
    let left_out = async move {
        let output = exit.await.map_err(io::Error::other).flatten().map_err(cannot_read)?;
        Ok(stream::iter(parse_layer_report(&output.stderr)?).map(Ok))
    };
    let data = ReaderStream::with_capacity(stdout, MAX_DATA)
        .map_ok(LayerItem::Data)
        .map_err(cannot_read);
    Ok(data.chain(left_out.try_flatten_stream()).boxed())
}

/// The process must be root, at least of a user namespace, to read each of this user's files whatever its mode.
fn command_as_root(resources: &BackendResources, job: &LayerJob) -> Command {
    let needs_namespace = !rustix::process::geteuid().is_root() && job.layer_folders().id_map.is_none();
    let program = resources.keepers.program();
    let mut command = match resources.layer_reader_prefix.split_first() {
        Some((wrapper, args)) if needs_namespace => {
            let mut command = Command::new(wrapper.as_path());
            command.args(args.iter().map(ByteString::as_path)).arg(program);
            command
        }
        _ => Command::new(program),
    };
    command.arg(Role::ReadLayer.argument()).env_clear();
    command
}
