//! Tells whether the OOM killer ended a command, and steers the OOM killer away from the agent.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use sandkit_linux::oom_kills;

const SAMPLE_INTERVAL: Duration = Duration::from_millis(500);
/// The kernel counts kills without naming the victim, so only a kill this recent can explain a death.
const MAX_KILL_AGE: Duration = Duration::from_secs(5);
const SCORE_PATH: &str = "/proc/self/oom_score_adj";
const HIGHEST_SCORE: &[u8] = b"1000";

pub(crate) struct OomWatch {
    /// The cgroup file that counts the sandbox's OOM kills.
    counter: Option<File>,
    score: Option<AgentScore>,
    /// The counter's value at the last sample.
    last_count: Cell<u64>,
    /// The kills that explain no command's death yet, oldest first.
    unclaimed: RefCell<VecDeque<Kill>>,
}

/// The agent's `oom_score_adj`, open for writing.
struct AgentScore {
    file: File,
    original_value: Vec<u8>,
}

impl AgentScore {
    fn open() -> std::io::Result<Self> {
        Ok(Self {
            file: File::options().write(true).open(SCORE_PATH)?,
            original_value: std::fs::read(SCORE_PATH)?,
        })
    }
}

struct Kill {
    noted_at: Instant,
    expires_at: Instant,
}

impl OomWatch {
    /// Must run before the agent becomes non-dumpable, after which it may be unable to open its `oom_score_adj`.
    pub(crate) fn new(counter: Option<File>) -> Self {
        if counter.is_some() {
            // Otherwise a sandbox at its limit evicts the agent's own code, and stops answering.
            rustix::mm::mlockall(rustix::mm::MlockAllFlags::CURRENT).ok();
        }
        Self {
            score: AgentScore::open().ok(),
            last_count: Cell::new(counter.as_ref().and_then(oom_kills).unwrap_or(0)),
            counter,
            unclaimed: RefCell::default(),
        }
    }

    /// Starts a task that samples the counter, so that each kill is noted close to when it happened.
    pub(super) fn start(self) -> Rc<Self> {
        let watch = Rc::new(self);
        let sampler = Rc::clone(&watch);
        tokio::task::spawn_local(async move {
            while sampler.counter.is_some() {
                tokio::time::sleep(SAMPLE_INTERVAL).await;
                sampler.note_new_kills();
            }
        });
        watch
    }

    /// Runs `fork` with the highest OOM score. The child inherits it, so the OOM killer picks any command before the
    /// agent.
    pub(super) fn with_highest_score<T>(&self, fork: impl FnOnce() -> T) -> T {
        let Some(score) = &self.score else {
            return fork();
        };
        score.file.write_at(HIGHEST_SCORE, 0).ok();
        let forked = fork();
        score.file.write_at(&score.original_value, 0).ok();
        forked
    }

    /// Notes any new kills, and returns a time that no noted kill is later than.
    pub(super) fn note_new_kills(&self) -> Instant {
        let now = Instant::now();
        self.unclaimed.borrow_mut().retain(|kill| kill.expires_at > now);
        if let Some(count) = self.counter.as_ref().and_then(oom_kills) {
            let previous_count = self.last_count.replace(count);
            for _ in previous_count..count {
                self.note_kill_at(now);
            }
        }
        now
    }

    /// Notes a kill that the agent makes itself, in place of the OOM killer.
    pub(super) fn note_kill(&self) {
        self.note_kill_at(Instant::now());
    }

    fn note_kill_at(&self, noted_at: Instant) {
        let expires_at = noted_at + MAX_KILL_AGE;
        self.unclaimed.borrow_mut().push_back(Kill { noted_at, expires_at });
    }

    /// Called when a command ends other than by SIGKILL or exit code 137. An OOM kill during that command probably hit
    /// one of its children, and must not explain a later death. So the kill's record is kept for only one more
    /// [`SAMPLE_INTERVAL`], which is long enough for another dying command to claim it.
    pub(super) fn expire_unclaimed_kills_soon(&self, command_started_at: Instant) {
        let soon = self.note_new_kills() + SAMPLE_INTERVAL;
        for kill in self.unclaimed.borrow_mut().iter_mut() {
            if kill.noted_at > command_started_at {
                kill.expires_at = kill.expires_at.min(soon);
            }
        }
    }

    /// Uses up one recent kill that came after `command_started_at`, and returns whether there was one.
    pub(super) fn claim_kill(&self, command_started_at: Instant) -> bool {
        self.note_new_kills();
        self.unclaimed
            .borrow_mut()
            .pop_back_if(|kill| kill.noted_at > command_started_at)
            .is_some()
    }
}
