//! Runs a job on a sandbox's files, in a child process that has the static program's role `ReadLayer`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use sandkit_core::driver::LayerItem;
use sandkit_core::{Error, Result, Streamed};
use sandkit_protocol::Role;
use sandkit_protocol::layer::{LayerFolders, LayerJob};
use sandkit_protocol::plan::to_line;
use sandkit_protocol::wire::{ByteString, MAX_DATA};
use tokio::io::AsyncWriteExt;
use tokio_util::io::ReaderStream;

use super::bwrap_overlay::{self, MountedJob};
use super::is_vanished_mount;
use crate::{layer_error, parse_layer_report};

/// How often the process is started again after bwrap met a vanished mount.
const MAX_RETRIES: u32 = 4;

#[derive(Debug)]
pub(crate) struct LayerJobRunner {
    program: PathBuf,
    /// See [`LocalRuntime::layer_reader_prefix`](super::LocalRuntime::layer_reader_prefix).
    prefix: Vec<ByteString>,
    /// See [`LocalRuntime::overlay_mounter`](super::LocalRuntime::overlay_mounter).
    overlay_mounter: Option<PathBuf>,
}

impl LayerJobRunner {
    pub(crate) fn new(program: PathBuf, prefix: Vec<ByteString>) -> Self {
        Self {
            program,
            prefix,
            overlay_mounter: None,
        }
    }

    pub(super) fn with_overlay_mounter(mut self, bwrap: Option<PathBuf>) -> Self {
        self.overlay_mounter = bwrap;
        self
    }

    /// Runs `job`, and streams what it prints.
    pub(crate) async fn read(&self, job: &LayerJob) -> Result<Streamed<LayerItem>> {
        let mut retries = 0;
        loop {
            let mut items = self.start(job).await?.fuse();
            match items.next().await {
                Some(Err(error)) if should_retry(&error, &mut retries) => {}
                first => return Ok(stream::iter(first).chain(items).boxed()),
            }
        }
    }

    async fn start(&self, job: &LayerJob) -> Result<Streamed<LayerItem>> {
        let cannot_read = |cause| Error::io("cannot read the sandbox's files", cause);
        let (command, job_line) = self.command_and_input(job).map_err(cannot_read)?;
        // Not `kill_on_drop`: a bwrap that is killed as it starts leaves a child that waits for ever.
        // The process ends when its pipes close.
        let mut child = tokio::process::Command::from(command).spawn().map_err(cannot_read)?;
        let (Some(mut stdin), Some(stdout)) = (child.stdin.take(), child.stdout.take()) else {
            return Err(cannot_read(io::ErrorKind::BrokenPipe.into()));
        };
        // Writing fails only if the process has exited, and then its report says why.
        stdin.write_all(&job_line).await.ok();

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

    /// Unpacks the layer that `write_layer` writes, as [`LayerJob::Unpack`] describes. Blocks.
    pub(super) fn unpack(
        &self,
        layer_folders: &LayerFolders,
        write_layer: impl Fn(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let job = LayerJob::Unpack(layer_folders.clone());
        if self.overlay_mounter.is_none() {
            return self.feed(&job, write_layer);
        }
        if !layer_folders.image.as_path().exists() {
            // bwrap needs the skeleton of the image `host` before the job starts. Any job creates that skeleton.
            let read_nothing = LayerJob::Originals {
                layer_folders: layer_folders.clone(),
                candidates: Vec::new(),
            };
            self.feed(&read_nothing, |_| Ok(()))?;
        }
        bwrap_overlay::create_folders(layer_folders).map_err(layer_error)?;
        self.feed(&job, write_layer)?;
        bwrap_overlay::remove_work_folder(layer_folders).map_err(layer_error)
    }

    /// Runs `job` on what `write_input` writes. Blocks.
    fn feed(&self, job: &LayerJob, write_input: impl Fn(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let attempt = || {
            let (mut command, job_line) = self.command_and_input(job).map_err(layer_error)?;
            let mut child = command.spawn().map_err(layer_error)?;
            let written = child.stdin.take().map_or(Ok(()), |mut stdin| {
                stdin.write_all(&job_line)?;
                write_input(&mut stdin)
            });
            let report = parse_layer_report(&child.wait_with_output().map_err(layer_error)?.stderr);
            match written {
                Err(cause) if cause.kind() != io::ErrorKind::BrokenPipe => Err(layer_error(cause)),
                // A broken pipe means that the process has exited, and its report says why.
                _ => report.map(drop),
            }
        };
        let mut retries = 0;
        loop {
            match attempt() {
                Err(error) if should_retry(&error, &mut retries) => {}
                outcome => return outcome,
            }
        }
    }

    /// The command that runs `job`, and the first line of its input.
    fn command_and_input(&self, job: &LayerJob) -> io::Result<(Command, Vec<u8>)> {
        let (mut command, job_line) = if let Some(bwrap) = &self.overlay_mounter
            && let Some(mounted) = MountedJob::plan(&self.program, job)
        {
            let mut command = Command::new(bwrap);
            command.args(mounted.args);
            (command, to_line(&mounted.job)?)
        } else {
            (self.command_as_root(job), to_line(job)?)
        };
        command.arg(Role::ReadLayer.argument()).env_clear();
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        Ok((command, job_line))
    }

    /// The process must be root, at least of a user namespace, to read each of this user's files whatever its mode.
    fn command_as_root(&self, job: &LayerJob) -> Command {
        let needs_namespace = !rustix::process::geteuid().is_root() && job.layer_folders().id_map.is_none();
        match self.prefix.split_first() {
            Some((wrapper, args)) if needs_namespace => {
                let mut command = Command::new(wrapper.as_path());
                command.args(args.iter().map(ByteString::as_path)).arg(&self.program);
                command
            }
            _ => Command::new(&self.program),
        }
    }
}

fn should_retry(error: &Error, retries: &mut u32) -> bool {
    *retries += 1;
    let should_retry = is_vanished_mount(error) && *retries <= MAX_RETRIES;
    if should_retry {
        tracing::debug!(
            retries,
            "running the job on the sandbox's files again at once: a mount of the host vanished"
        );
    }
    should_retry
}
