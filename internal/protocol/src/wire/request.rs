//! The requests with which a client opens a stream. They travel as JSON.
//!
//! Requests refuse unknown fields, so an older agent never ignores a newer option. The names in "answered by"
//! below are variants of [`Message`](super::Message).

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ByteString;
use crate::layer::{Cursor, Ownership};

/// The agent ends a [`Request::Capture`] or a [`Request::Rollback`] whose client is silent, or reads nothing, for this
/// long.
pub const MAX_CLIENT_SILENCE: Duration = Duration::from_secs(60);
/// How long a client may keep a sandbox stopped once its memory is saved.
pub const MAX_CHECKPOINT_HOLD: Duration = Duration::from_secs(900);

/// What a client, or a keeper, asks of the agent.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Request {
    /// Answered by `Done` if the agent could set the sandbox up.
    Check,
    /// For an agent with no keeper: makes at least this much of the lifetime remain.
    Extend(Duration),
    /// For an agent with no keeper: lets the sandbox outlive its owner.
    Detach,
    /// For an agent in a pod: renews the owner's lease for this long.
    Renew(Duration),
    /// For an agent with no keeper: exits, which ends the sandbox.
    End,
    /// From a keeper: a client's whole connection follows as this stream's data.
    Tunnel,
    /// From a keeper: the sandbox is this many bytes over its memory limit, so the agent must kill processes.
    FreeMemory(u64),
    /// Freezes the workload, and refuses calls on it until `Resume`.
    Pause,
    /// Ends a pause.
    Resume,
    /// Freezes the workload until this stream closes. Answered by `Frozen`.
    #[serde(rename = "Hold")]
    Freeze {
        /// What the runtime can save, if a checkpoint is about to be made. The agent refuses the request if the
        /// workload uses anything else.
        checkpoint: Option<CheckpointSupport>,
    },
    /// Freezes the workload and answers `Frozen`. The client then sends `Candidates`, and the agent sends those
    /// paths as a layer. An empty first batch says that the rest are sorted, and may be answered one by one.
    Pack,
    /// Like `Pack`, but reads this part of an overlay that only the agent can see.
    #[serde(rename = "PackOwn")]
    PackDisk(OverlayPart),
    /// Takes the place of `Pack`, of `PackDisk` and of a `Freeze` with no checkpoint. The agent sends a capture, and
    /// a client that is busy sends an empty `Candidates` now and then.
    Capture {
        /// Who reads the files.
        source: CaptureSource,
        /// The capture whose files need not be sent again.
        since: Option<Cursor>,
    },
    /// Freezes the workload and answers `Frozen`. The client then sends a layer, and an empty `Candidates` now and then
    /// while it is busy. At the layer's `End` the agent kills the workload and applies the layer.
    Rollback(Ownership),
    /// Runs a command. Answered by its output and then `Exit`. Without `kill_on_close`, `Started` comes first.
    Exec(Exec),
    /// Acts on a command that was started earlier.
    Process {
        /// The command's [`Exec::id`].
        id: u64,
        /// What to do.
        call: ProcessCall,
    },
    /// Lists the commands. Answered by a `Process` for each.
    Processes,
    /// Connects to this TCP port in the sandbox. Answered by `Ready`; then data flows each way until its `End`.
    Dial(u16),
    /// Like `Dial`, for another member of the group, which must not reach a server that listens only on the loopback.
    DialMember(u16),
    /// Like `Dial`, for the proxy. Fails as `NotFound` unless `host` is one of the sandbox's own names or addresses.
    DialOwn {
        /// The name or address that the workload asked the proxy for.
        host: String,
        /// The TCP port.
        port: u16,
    },
    /// Opens the link, the network interface through which programs connect without a proxy, unless it is open.
    OpenLink {
        /// False if the user has mounted `/etc/resolv.conf`, which is then the host's file.
        may_write_resolver_file: bool,
    },
    /// Subscribes to a listener. Answered by `Ready`, then by `ConnectionWaiting` for each connection that this
    /// client is to forward. The proxy's subscribers also get a `LinkWaiting` for each request from the link.
    Listen(EgressListener),
    /// Takes the oldest connection that waits for this client. Data flows each way until its `End`.
    #[serde(rename = "Take")]
    Accept(EgressListener),
    /// Opens the proxy's listener, and points new commands at it.
    Proxy(ProxySettings),
    /// Answered by a `ProcessUsage` for each process, and then by `TotalCpu`.
    Usage,
    /// Acts on a path.
    File {
        /// The absolute path.
        path: ByteString,
        /// The user to act as, if not the sandbox's default user.
        user: Option<String>,
        /// What to do.
        call: FileCall,
    },
}

/// Where a [`Request::Capture`] finds the sandbox's files.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum CaptureSource {
    /// The host reads them. The agent answers the client's `End` with `Done`, if the workload was frozen until then.
    Host,
    /// The agent reads them from its root, as for `Pack`.
    Root,
    /// The agent reads them from an overlay, as for `PackDisk`.
    Disk(OverlayPart),
}

/// A command to run.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Exec {
    /// Identifies the command. The client chooses the id, so it can refer to the command before any reply.
    pub id: u64,
    /// The program and its arguments.
    pub argv: Vec<ByteString>,
    /// The working directory.
    pub cwd: ByteString,
    /// Environment variables, which override the sandbox's.
    pub env: BTreeMap<String, String>,
    /// The user to run as, if not the sandbox's default user.
    pub user: Option<String>,
    /// Whether stdin stays open for [`ProcessCall::Write`] or [`ProcessCall::StreamStdin`].
    pub open_stdin: bool,
    /// How long the command may run before its process tree is killed.
    pub timeout: Option<Duration>,
    /// The size of the pseudo-terminal to run on. `None` gives pipes.
    pub terminal: Option<WindowSize>,
    /// Whether closing the stream before the command exits kills the command's process tree.
    #[serde(rename = "tied")]
    pub kill_on_close: bool,
    /// When the command starts again after its main process has ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart: Option<RestartPolicy>,
}

impl Exec {
    /// The id of the sandbox's entry point, whose log and exit the agent never forgets.
    pub const ENTRYPOINT_ID: u64 = 0;
}

/// When a command starts again.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RestartPolicy {
    /// Whether an exit with code 0 leads to a restart too.
    pub after_success: bool,
    /// How many restarts there may be.
    pub max_restarts: Option<u32>,
}

/// Hides the arguments and the variables' values.
impl fmt::Debug for Exec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exec")
            .field("id", &self.id)
            .field("program", &self.argv.first())
            .field("cwd", &self.cwd)
            .field("env", &self.env.keys())
            .field("user", &self.user)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

/// A TCP port on which the agent accepts the workload's connections, for a client to forward out of the sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum EgressListener {
    /// The egress proxy's port, which all clients share.
    Proxy,
    /// This port on the loopback, for one client alone.
    Port(u16),
    /// The link. An accepted stream starts with the agent's `Lookup` or `Connect`, which the client answers with
    /// `Ready` or `Failed`.
    Link,
}

/// How commands reach the egress proxy.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProxySettings {
    /// Variables for every command. The agent replaces the value [`Self::URL_PLACEHOLDER`] by the proxy's URL.
    pub variables: BTreeMap<String, String>,
    /// A CA certificate in PEM, which the agent writes to [`Self::CA_BUNDLE_PATH`] after the image's own.
    #[serde(rename = "authority")]
    pub ca_certificate: Option<String>,
    /// If the client that started a command has left, the command's connections go to the client with the
    /// highest priority.
    #[serde(rename = "rank")]
    pub priority: usize,
}

impl ProxySettings {
    /// The value of a variable that is to hold the proxy's URL.
    pub const URL_PLACEHOLDER: &str = "PROXY";
    /// The CA bundle that commands use. It is on a tmpfs, so that no diff or files snapshot includes it.
    pub const CA_BUNDLE_PATH: &str = "/dev/shm/.sandkit-authorities.pem";
    /// The variables through which common programs find their trusted CA certificates.
    pub const CA_BUNDLE_VARIABLES: [&str; 8] = [
        "SSL_CERT_FILE",
        "CURL_CA_BUNDLE",
        "REQUESTS_CA_BUNDLE",
        "PIP_CERT",
        "GIT_SSL_CAINFO",
        "NODE_EXTRA_CA_CERTS",
        "CARGO_HTTP_CAINFO",
        "AWS_CA_BUNDLE",
    ];
}

/// Hides the variables' values.
impl fmt::Debug for ProxySettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProxySettings")
            .field("variables", &self.variables.keys())
            .field("priority", &self.priority)
            .finish_non_exhaustive()
    }
}

/// One side of an overlay.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum OverlayPart {
    /// The upper folder, with all that the sandbox has written.
    Changes,
    /// The lower folder, with the image's files.
    Image,
}

/// Which kinds of state a runtime can save in a checkpoint. Older versions of gVisor fail on them.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CheckpointSupport {
    /// Files that are deleted and still in use.
    pub deleted_files: bool,
    /// TCP sockets in an epoll set.
    pub polled_tcp: bool,
}

/// The size of a terminal.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct WindowSize {
    /// The width in characters.
    pub columns: u16,
    /// The height in lines.
    pub rows: u16,
}

/// What to do with a command that was started earlier.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum ProcessCall {
    /// Follows the output. Answered by `Ready`, the output, and `Exit`.
    Attach {
        /// Where to start, counting the bytes of both stdout and stderr.
        offset: u64,
    },
    /// Answered by `Exit` once the main process has ended.
    Wait,
    /// Writes the data that follows on the stream to stdin.
    Write {
        /// Whether to close stdin afterwards.
        close: bool,
    },
    /// The whole of stdin follows on the stream. If the stream breaks before its `End`, the command is killed.
    #[serde(rename = "Supply")]
    StreamStdin,
    /// Resizes the command's terminal.
    Resize(WindowSize),
    /// Sends the signal with this number to the command's process group.
    Signal(i32),
    /// Kills the command's whole process tree, and waits until it is gone.
    Kill,
}

/// What to do with a path.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum FileCall {
    /// Reads a file. Answered by `Ready`, then by data.
    Read,
    /// Replaces a file with the data that follows on the stream. Nothing changes unless `End` arrives.
    Write {
        /// The permission bits. `None` keeps an existing file's, and gives a new file 0644.
        mode: Option<u32>,
    },
    /// Describes the path, without following a symbolic link. Answered by one `Entry`.
    Stat,
    /// Lists a folder. Answered by `Ready`, then by an `Entry` for each child.
    List,
    /// Lists the extended attributes. Answered by `Ready`, then for each by `Attribute` and the value as data.
    Attributes,
    /// Sets or removes an extended attribute.
    SetAttribute {
        /// The attribute's full name.
        name: String,
        /// The new value, or `None` to remove the attribute.
        value: Option<ByteString>,
    },
    /// Creates a folder and its parents.
    Mkdir,
    /// Moves the path, by copying it if need be.
    Rename {
        /// The new absolute path.
        to: ByteString,
    },
    /// Removes a file or folder.
    Remove {
        /// Whether to remove a folder's content too.
        recursive: bool,
    },
    /// Watches a folder and all below it. Answered by `Ready`, then by a `Change` for each event.
    Watch,
    /// Fills a folder. An `Entry` follows on the stream for each path, and a file's data follows its entry.
    Upload {
        /// Whether each path gets the uid and gid in its entry.
        keep_owners: bool,
    },
    /// Reads a whole folder. Answered by `Ready`, then by entries and data as in `Upload`.
    Download,
    /// Reports what has changed under a folder. Answered by `Ready`, then by `Subtree`, `Entry`, `ChangedFile` and
    /// `Unreadable` messages, and last by `Cursor`.
    Scan(Scan),
    /// Runs this query of the crate sandkit-find, which is JSON, from the path. Answered by `Ready`, then by the
    /// answer as data.
    Find(String),
}

/// The options of [`FileCall::Scan`]. Paths are relative to the folder.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scan {
    /// The `Cursor` of an earlier scan. Without one, every path is listed and none counts as changed.
    pub since: Option<u64>,
    /// Whether to visit every path, even if the folder is watched.
    pub visit_all: bool,
    /// Whether every file counts as changed.
    pub all_changed: bool,
    /// Whether the files that processes have mapped for writing count as changed.
    pub mapped_changed: bool,
    /// Whether to send the content of changed files.
    pub with_content: bool,
    /// Whether to watch the folder, so that the next scan visits only what has changed.
    pub watch: bool,
    /// Paths to leave out.
    pub skipped: Vec<ByteString>,
    /// Paths that count as changed.
    pub recheck: Vec<ByteString>,
}
