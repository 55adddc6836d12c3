//! A throwaway machine: an empty root in memory, the host's `/usr`, and its own processes and network.

use std::collections::BTreeMap;
use std::io::{BufRead, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use sandkit_support::lock;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;

const OPTIONS: &str = "--die-with-parent --new-session --unshare-pid --unshare-net --unshare-ipc --seccomp 3 \
    --ro-bind /usr /usr --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64 \
    --proc /proc --remount-ro /proc --dev /dev --dir /etc --dir /tmp --chdir / --cap-drop ALL";
/// What root needs to own files and processes as it does on a service.
const CAPABILITIES: [&str; 7] = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"];

const SYS_SYNC: u32 = if cfg!(target_arch = "aarch64") { 81 } else { 162 };
const SYS_SETGROUPS: u32 = if cfg!(target_arch = "aarch64") { 159 } else { 116 };

/// Whether the machine can have users besides root. An ordinary user's namespace maps one id.
pub(crate) fn has_other_users() -> bool {
    std::fs::metadata("/proc/self").unwrap().uid() == 0
}

/// A running machine, which a drop ends.
pub(crate) struct Machine {
    bwrap: Child,
    /// Holds the daemon's socket.
    folder: PathBuf,
    /// The daemon tells a program's connections apart by their order.
    connect_lock: Mutex<()>,
}

pub(crate) struct Program {
    pub(crate) pid: u32,
    pub(crate) stdin: UnixStream,
    pub(crate) stdout: UnixStream,
    pub(crate) stderr: UnixStream,
    /// Its next line is the wait status.
    pub(crate) control: Lines<BufReader<UnixStream>>,
}

impl Machine {
    pub(crate) fn start() -> Self {
        let folder = std::env::temp_dir().join(format!("sandkit-{}", sandkit_remote::random_name().unwrap()));
        std::fs::DirBuilder::new().mode(0o700).create(&folder).unwrap();

        // The shell moves the seccomp filter from stdin to the descriptor that `--seccomp` names.
        let mut command = Command::new("/bin/sh");
        command.args(["-c", r#"exec bwrap "$@" 3<&0 </dev/null"#, "sh"]);
        // `sync` would wait for all of the host's disks.
        let mut skipped_syscalls = vec![SYS_SYNC];
        if !has_other_users() {
            command.args(["--unshare-user", "--uid", "0", "--gid", "0"]);
            // Such a namespace refuses every `setgroups`, and the supervisor makes one for each command.
            skipped_syscalls.push(SYS_SETGROUPS);
        }
        command.args(OPTIONS.split_whitespace());
        for capability in CAPABILITIES {
            command.arg("--cap-add").arg(format!("CAP_{capability}"));
        }
        command.arg("--bind").arg(&folder).arg("/run/daemon");
        command.args(["--clearenv", "--setenv", "PATH", "/usr/bin"]);
        command.args(["perl", "-e", include_str!("daemon.pl")]);

        let mut bwrap = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut stdin = bwrap.stdin.take().unwrap();
        let stdout = bwrap.stdout.take().unwrap();
        let machine = Self {
            bwrap,
            folder,
            connect_lock: Mutex::new(()),
        };
        let sent = stdin.write_all(&filter_that_skips(&skipped_syscalls));
        drop(stdin);
        let greeting = std::io::BufReader::new(stdout).lines().next();
        assert!(
            sent.is_ok() && matches!(greeting, Some(Ok(line)) if line == "ready"),
            "these tests need `bwrap` and `perl`, and one of them did not start"
        );
        machine
    }

    /// Starts a program as root.
    pub(crate) async fn spawn(&self, argv: &[String], env: &BTreeMap<String, String>) -> Program {
        let [mut control, stdin, stdout, stderr] = self.connect();
        let variables: Vec<_> = env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        for words in [&variables, argv] {
            let words: Vec<_> = words.iter().map(hex::encode).collect();
            control.write_all((words.join(" ") + "\n").as_bytes()).await.unwrap();
        }
        let mut control = BufReader::new(control).lines();
        let pid = control.next_line().await.unwrap().unwrap().parse().unwrap();
        Program {
            pid,
            stdin,
            stdout,
            stderr,
            control,
        }
    }

    fn connect(&self) -> [UnixStream; 4] {
        let _guard = lock(&self.connect_lock);
        std::array::from_fn(|_| {
            let stream = std::os::unix::net::UnixStream::connect(self.folder.join("socket")).unwrap();
            stream.set_nonblocking(true).unwrap();
            UnixStream::from_std(stream).unwrap()
        })
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.bwrap.kill().ok();
        self.bwrap.wait().ok();
        std::fs::remove_dir_all(&self.folder).ok();
    }
}

/// A seccomp filter under which the given system calls succeed without doing anything.
fn filter_that_skips(syscalls: &[u32]) -> Vec<u8> {
    const LOAD_WORD: u16 = 0x20;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    const SYSCALL_NUMBER_OFFSET: u32 = 0;
    const SECCOMP_RET_ERRNO_0: u32 = 0x0005_0000;
    const SECCOMP_RET_ALLOW: u32 = 0x7fff_0000;

    let mut filter = Vec::new();
    let mut push = |opcode: u16, skip_if_false: u8, operand: u32| {
        filter.extend(opcode.to_ne_bytes());
        filter.extend([0, skip_if_false]);
        filter.extend(operand.to_ne_bytes());
    };
    push(LOAD_WORD, 0, SYSCALL_NUMBER_OFFSET);
    for &syscall in syscalls {
        push(JUMP_IF_EQUAL, 1, syscall);
        push(RETURN, 0, SECCOMP_RET_ERRNO_0);
    }
    push(RETURN, 0, SECCOMP_RET_ALLOW);
    filter
}
