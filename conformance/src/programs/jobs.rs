//! The jobs of the programs suite. Each job's script is in this crate's folder `programs`.

use sandkit_core::ByteSize;

/// The image's ordinary user.
pub(super) const USER: &str = "user";
/// The limits of a job that has any.
pub(super) const MEMORY_LIMIT: ByteSize = ByteSize::mib(256);
pub(super) const CPU_LIMIT: f64 = 1.0;
/// Where a job starts. Every user can write there, on every backend and under `docker run`.
pub(super) const WORKDIR: &str = "/tmp";

const PRELUDE: &str = include_str!("../../programs/prelude.sh");

/// One bash script, and how its sandbox differs from the default.
#[derive(Debug, Clone, Copy)]
pub(super) struct Job {
    pub(super) name: &'static str,
    body: &'static str,
    /// Whether the job runs as [`USER`], and not as root.
    pub(super) is_unprivileged: bool,
    pub(super) has_limits: bool,
    /// A quick run leaves a slow job out.
    pub(super) is_slow: bool,
}

impl Job {
    const fn unprivileged(mut self) -> Self {
        self.is_unprivileged = true;
        self
    }

    const fn with_limits(mut self) -> Self {
        self.has_limits = true;
        self
    }

    const fn slow(mut self) -> Self {
        self.is_slow = true;
        self
    }

    pub(super) fn script(&self) -> String {
        [PRELUDE, self.body].concat()
    }
}

macro_rules! job {
    ($name:ident) => {
        Job {
            name: concat!("programs::", stringify!($name)),
            body: include_str!(concat!("../../programs/", stringify!($name), ".sh")),
            is_unprivileged: false,
            has_limits: false,
            is_slow: false,
        }
    };
}

pub(super) const ALL: &[Job] = &[
    job!(address_sanitizer).slow(),
    job!(apt_service_user).slow(),
    job!(asyncio),
    job!(chromium).slow(),
    job!(chroot),
    job!(cron),
    job!(daemon),
    job!(devices),
    job!(dpkg_owners),
    job!(fakeroot).unprivileged(),
    job!(file_capabilities),
    job!(gcc_and_make),
    job!(gdb).slow(),
    job!(git),
    job!(go).slow(),
    job!(hard_links),
    job!(image_owners),
    job!(jvm).slow(),
    job!(jvm_under_limits).with_limits().slow(),
    job!(locks_and_events),
    job!(long_command),
    job!(low_port).unprivileged(),
    job!(musl),
    job!(nginx),
    job!(node).slow(),
    job!(openssl),
    job!(ordinary_user).unprivileged(),
    job!(own_name),
    job!(own_proc_entries),
    job!(ping),
    job!(ping_as_user).unprivileged(),
    job!(pip).slow(),
    job!(postgresql).slow(),
    job!(processors),
    job!(program_32_bit),
    job!(redis),
    job!(shared_memory).unprivileged(),
    job!(sqlite_wal),
    job!(ssh).slow(),
    job!(strace),
    job!(su),
    job!(sudo_from_root),
    job!(tar_owners),
    job!(terminal),
    job!(tmux),
    job!(uv).slow(),
];
