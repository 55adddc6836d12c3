//! A handle on one kernel and its state.

use std::fmt;
use std::sync::{Arc, Mutex};

use sandkit_core::internal::{none_if_not_found, run_to_completion};
use sandkit_core::{Error, ErrorKind, GuestPath, Result};
use sandkit_support::lock;

use crate::connection::{Attempt, Connection};
use crate::descriptor::Descriptor;
use crate::launch::Launch;
use crate::{Cell, CellEvents, Execution};

/// A launch may find a server that is just ending, so one launch is not always enough.
const MAX_LAUNCHES: usize = 3;

/// A kernel in a sandbox, whose variables last from cell to cell. Clones refer to the same context.
///
/// The context lives in the sandbox, and dropping the handle leaves it running. Any client can reach it through
/// [`Interpreter::open_context`](crate::Interpreter::open_context), and so can a memory fork's client. Cells run one at
/// a time, in the order of their arrival.
#[derive(Clone)]
pub struct Context(Arc<ContextState>);

struct ContextState {
    /// How to start the server again.
    launch: Launch,
    language: String,
    cwd: GuestPath,
    is_jupyter: bool,
    /// The latest server that this handle knows of.
    server: Mutex<Descriptor>,
}

impl Context {
    pub(crate) fn new(launch: Launch, descriptor: Descriptor) -> Self {
        Self(Arc::new(ContextState {
            launch,
            language: descriptor.language.clone(),
            cwd: descriptor.cwd.as_str().into(),
            is_jupyter: descriptor.is_jupyter,
            server: descriptor.into(),
        }))
    }

    /// The context's id within its sandbox.
    pub fn id(&self) -> &str {
        &self.0.launch.id
    }

    /// The kernel's language, in lower case.
    pub fn language(&self) -> &str {
        &self.0.language
    }

    /// The folder in which the kernel starts.
    pub fn cwd(&self) -> &GuestPath {
        &self.0.cwd
    }

    /// Whether cells run on a Jupyter kernel. Otherwise they run on plain `python3`, which has no `!` and `%` lines.
    pub fn is_jupyter(&self) -> bool {
        self.0.is_jupyter
    }

    /// Runs `cell`, and collects its output.
    ///
    /// A cell that raises an error, times out or kills its kernel is an `Ok`: see [`Execution::outcome`]. Dropping the
    /// future interrupts the cell, and keeps the context's state.
    ///
    /// ```no_run
    /// # async fn example(context: sandkit_interpreter::Context) -> sandkit_core::Result<()> {
    /// let execution = context.run("import pandas; pandas.read_csv('sales.csv')").await?;
    /// if let Some(error) = &execution.error {
    ///     eprintln!("{}", error.traceback);
    /// } else if let Some(table) = execution.value().and_then(|value| value.table()) {
    ///     println!("{} rows of {:?}", table.total_rows, table.columns);
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// - [`NotFound`](ErrorKind::NotFound) if the context has been closed.
    /// - [`InvalidInput`](ErrorKind::InvalidInput), [`LimitExceeded`](ErrorKind::LimitExceeded) or
    ///   [`Unsupported`](ErrorKind::Unsupported) for the cell's options.
    /// - [`OutcomeUnknown`](ErrorKind::OutcomeUnknown) if the connection is cut while the cell may be running.
    /// - [`Gone`](ErrorKind::Gone) or [`Paused`](ErrorKind::Paused) if the sandbox is not running.
    pub async fn run(&self, cell: impl Into<Cell>) -> Result<Execution> {
        self.stream(cell).await?.into_execution(|_| {}).await
    }

    /// Like [`run`](Self::run), but returns the output as it comes.
    pub async fn stream(&self, cell: impl Into<Cell>) -> Result<CellEvents> {
        let cell = cell.into();
        let request = cell.to_request(self.language())?;
        Ok(CellEvents::new(self.send(&request).await?, &cell))
    }

    /// Sends `request` to the server, after starting a new server if the last has ended.
    async fn send(&self, request: &str) -> Result<Connection> {
        let launch = &self.0.launch;
        let mut server = lock(&self.0.server).clone();
        for _ in 0..MAX_LAUNCHES {
            let was_sent = match Connection::open(&launch.folder.sandbox, &server, request).await? {
                Attempt::Connected(connection) => return Ok(connection),
                Attempt::PortClosed => false,
                Attempt::NoGreeting => true,
            };
            let running = launch.clone().run().await?;
            // The same server still runs, so it may have the cell. A cell is never sent twice.
            if was_sent && running.token == server.token {
                let message = "the interpreter did not confirm that it has the cell";
                return Err(Error::new(ErrorKind::OutcomeUnknown, message));
            }
            server = running;
            *lock(&self.0.server) = server.clone();
        }
        let message = "the kernel ends each time that it has started";
        Err(Error::new(ErrorKind::NotReady, message).with_fix("give the sandbox more memory, or mend the kernel"))
    }

    /// Ends the kernel with every process that its cells started, and starts a new one under the same id. A running
    /// cell ends as [`KernelDied`](crate::CellOutcome::KernelDied).
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if the context has been closed.
    pub async fn restart(&self) -> Result<()> {
        let context = self.clone();
        run_to_completion(async move {
            context.end_server().await?;
            let launch = Launch {
                is_restart: true,
                ..context.0.launch.clone()
            };
            *lock(&context.0.server) = launch.run().await?;
            Ok(())
        })
        .await
    }

    /// Ends the kernel with every process that its cells started, and forgets the context. Safe to call again.
    pub async fn close(&self) -> Result<()> {
        let context = self.clone();
        run_to_completion(async move {
            context.end_server().await?;
            context.0.launch.folder.remove(context.id()).await
        })
        .await
    }

    async fn end_server(&self) -> Result<()> {
        let folder = &self.0.launch.folder;
        // Another client may have started a newer server than this handle knows of.
        let Some(server) = folder.read(self.id()).await? else {
            return Ok(());
        };
        // The command is known only to its own sandbox. In a copy of the files, there is nothing to end.
        let process = folder.sandbox.process(server.process);
        let ended = async {
            process.kill().await?;
            process.wait().await
        };
        none_if_not_found(ended.await).map(drop)
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context")
            .field("sandbox", self.0.launch.folder.sandbox.id())
            .field("id", &self.id())
            .field("language", &self.language())
            .finish()
    }
}
