//! Evidence of out-of-memory kills, and steering them away from the agent.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use sandkit_linux as os;

const SAMPLE_EVERY: Duration = Duration::from_millis(500);
/// The kernel counts kills without naming the victim, so only a recent one explains a death.
const EVIDENCE_LASTS: Duration = Duration::from_secs(5);

pub(crate) struct OomWatch {
    counter: Option<File>,
    /// The agent's `oom_score_adj` and its usual value.
    score: Option<(File, Vec<u8>)>,
    counted: Cell<u64>,
    unclaimed: RefCell<VecDeque<Kill>>,
}

/// A kill that explains no death yet.
struct Kill {
    noted: Instant,
    expires: Instant,
}

impl OomWatch {
    /// Must run before `/proc` is made read-only.
    pub(crate) fn new(counter: Option<File>) -> Self {
        if counter.is_some() {
            // Otherwise a sandbox at its limit evicts the agent's own code, and stops answering.
            rustix::mm::mlockall(rustix::mm::MlockAllFlags::CURRENT).ok();
        }
        let path = "/proc/self/oom_score_adj";
        let score = File::options()
            .write(true)
            .open(path)
            .ok()
            .zip(std::fs::read(path).ok());
        Self {
            counted: Cell::new(counter.as_ref().and_then(os::oom_kills).unwrap_or(0)),
            counter,
            score,
            unclaimed: RefCell::default(),
        }
    }

    pub(super) fn start(self) -> Rc<Self> {
        let watch = Rc::new(self);
        let sampler = Rc::clone(&watch);
        tokio::task::spawn_local(async move {
            while sampler.counter.is_some() {
                tokio::time::sleep(SAMPLE_EVERY).await;
                sampler.sample();
            }
        });
        watch
    }

    /// Forks with the highest score, so that the kernel picks any command before the agent.
    pub(super) fn as_first_victim<T>(&self, fork: impl FnOnce() -> T) -> T {
        let Some((score, usual)) = &self.score else {
            return fork();
        };
        let set = |value: &[u8]| score.write_at(value, 0).ok();
        set(b"1000");
        let forked = fork();
        set(usual);
        forked
    }

    /// Notes new kills, and returns a moment after all that are noted.
    pub(super) fn sample(&self) -> Instant {
        let now = Instant::now();
        self.unclaimed.borrow_mut().retain(|kill| kill.expires > now);
        if let Some(kills) = self.counter.as_ref().and_then(os::oom_kills) {
            (self.counted.replace(kills)..kills).for_each(|_| self.note_kill_at(now));
        }
        now
    }

    /// For a kill that the agent makes itself.
    pub(super) fn note_kill(&self) {
        self.note_kill_at(Instant::now());
    }

    fn note_kill_at(&self, noted: Instant) {
        self.unclaimed.borrow_mut().push_back(Kill {
            noted,
            expires: noted + EVIDENCE_LASTS,
        });
    }

    /// A command that ran since `since` has ended some other way, so a kill in that time may have
    /// been of its child. If it was not, the real victim's death is about to be reported.
    pub(super) fn doubt_kills(&self, since: Instant) {
        let soon = self.sample() + SAMPLE_EVERY;
        self.unclaimed
            .borrow_mut()
            .iter_mut()
            .filter(|kill| kill.noted > since)
            .for_each(|kill| kill.expires = kill.expires.min(soon));
    }

    /// Takes one recent kill that came after `since`, if there is one.
    pub(super) fn claim_kill(&self, since: Instant) -> bool {
        self.sample();
        self.unclaimed
            .borrow_mut()
            .pop_back_if(|kill| kill.noted > since)
            .is_some()
    }
}
