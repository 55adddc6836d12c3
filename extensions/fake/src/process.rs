//! A scripted command while it runs and after it has ended.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use sandkit_core::driver::{Control, ExecMode, ExecRequest, Stdin};
use sandkit_core::{
    Bytes, EndCause, Error, ErrorKind, Event, Exit, GuestPath, Outcome, ProcessId, ProcessInfo, Result, Signal,
};
use sandkit_memfs::tree::Tree;
use tokio::time::Instant;

use crate::Reply;
use crate::reply::Step;

/// The first command's pid. Lower ones belong to the runtime in a real sandbox.
const FIRST_PID: u32 = 100;
/// `SIGCHLD`, `SIGURG` and `SIGWINCH`, and 0, which only tests whether the process exists.
const IGNORED_SIGNALS: [i32; 4] = [17, 23, 28, 0];
/// `SIGSTOP`, `SIGTSTP`, `SIGTTIN` and `SIGTTOU`.
const STOP_SIGNALS: [i32; 4] = [19, 20, 21, 22];

#[derive(Clone)]
pub(crate) struct ScriptedProcess {
    /// The id, line and pid, and the exit once there is one.
    pub(crate) info: ProcessInfo,
    pub(crate) mode: ExecMode,
    /// The command's position in the fake's list of seen commands, unless the command is sandkit's own.
    pub(crate) seen_index: Option<usize>,
    /// The output so far.
    log: Vec<Event>,
    /// The response on each port that the process listens on.
    pub(crate) ports: BTreeMap<u16, Bytes>,
    has_terminal: bool,
    is_stdin_open: bool,
    /// The error that took the place of an exit.
    failure: Option<(ErrorKind, String)>,
    steps: VecDeque<Step>,
    cwd: GuestPath,
    started_at: Instant,
    timeout: Option<Duration>,
    next_step_at: Instant,
    stopped_by_signal_at: Option<Instant>,
}

impl ScriptedProcess {
    /// The sandbox's process number `index`, which starts now.
    pub(crate) fn new(
        index: usize,
        request: &ExecRequest,
        line: String,
        seen_index: Option<usize>,
        reply: Reply,
    ) -> Self {
        let id = match request.entrypoint {
            Some(_) => ProcessId::entrypoint(),
            None => ProcessId::new(index.to_string()),
        };
        let steps = reply.into_steps();
        let mut info = ProcessInfo::new(id, line, None);
        if !matches!(steps.back(), Some(Step::End(Outcome::NotStarted(_)))) {
            info.pid = u32::try_from(index).ok().and_then(|index| index.checked_add(FIRST_PID));
        }
        let now = Instant::now();
        Self {
            info,
            mode: request.mode,
            seen_index,
            log: Vec::new(),
            ports: BTreeMap::new(),
            has_terminal: request.terminal.is_some(),
            is_stdin_open: matches!(request.stdin, Stdin::Open),
            failure: None,
            steps,
            cwd: request.cwd.clone(),
            started_at: now,
            timeout: request.timeout,
            next_step_at: now,
            stopped_by_signal_at: None,
        }
    }

    pub(crate) fn is_running(&self) -> bool {
        self.info.exit.is_none() && self.failure.is_none()
    }

    /// How the process ended, or `None` while it runs.
    pub(crate) fn result(&self) -> Option<Result<Exit>> {
        match &self.failure {
            Some((kind, message)) => Some(Err(Error::new(*kind, message))),
            None => self.info.exit.clone().map(Ok),
        }
    }

    /// The event at `position` in the output, or `None` if that event is yet to come.
    pub(crate) fn event(&self, position: usize) -> Option<Result<Event>> {
        match self.log.get(position) {
            Some(event) => Some(Ok(event.clone())),
            None => Some(self.result()?.map(Event::Exit)),
        }
    }

    /// When the next step or the timeout is due. A frozen process takes no step, but its timeout keeps running.
    pub(crate) fn due_at(&self, is_frozen: bool) -> Option<Instant> {
        let is_waiting = match self.steps.front() {
            Some(Step::ReadStdin) => self.is_stdin_open,
            Some(Step::Hang) | None => true,
            Some(_) => false,
        };
        let can_step = !is_waiting && !is_frozen && self.stopped_by_signal_at.is_none();
        let step_at = can_step.then_some(self.next_step_at);
        step_at.into_iter().chain(self.timeout_at()).min()
    }

    fn timeout_at(&self) -> Option<Instant> {
        self.started_at.checked_add(self.timeout?)
    }

    /// Does what is due at `time`. Returns the cause if that ends the sandbox.
    pub(crate) fn step(&mut self, time: Instant, tree: &mut Tree) -> Option<EndCause> {
        if self.timeout_at() == Some(time) {
            self.finish(Outcome::TimedOut, time);
            return None;
        }
        match self.steps.pop_front()? {
            Step::Stderr(data) if !self.has_terminal => self.log.push(Event::Stderr(data)),
            Step::Stdout(data) | Step::Stderr(data) => self.log.push(Event::Stdout(data)),
            Step::Delay(duration) => match time.checked_add(duration) {
                Some(later) => self.next_step_at = later,
                None => self.steps.push_front(Step::Hang),
            },
            Step::ChangeFile(change) => {
                if let Err(error) = change.apply(tree, &self.cwd) {
                    self.fail(error.kind(), format!("the reply cannot change a file: {error}"));
                }
            }
            Step::Listen { port, response } => drop(self.ports.insert(port, response)),
            Step::End(outcome) => self.finish(outcome, time),
            Step::EndSandbox(cause) => return Some(cause),
            Step::ReadStdin | Step::Hang => {}
        }
        None
    }

    pub(crate) fn control(&mut self, action: &Control) -> Result<()> {
        match action {
            Control::Write(_) if !self.is_stdin_open || !self.is_running() => {
                let error = Error::new(ErrorKind::StdinClosed, "the command's standard input is closed");
                return Err(error.with_fix("use `open_stdin`, and give the reply the step `read_stdin`"));
            }
            Control::Write(_) | Control::Resize(_) => {}
            Control::CloseStdin => {
                self.is_stdin_open = false;
                self.next_step_at = self.next_step_at.max(Instant::now());
            }
            Control::Signal(signal) => self.signal(*signal),
            Control::Kill => self.signal(Signal::KILL),
            _ => return Err(Error::new(ErrorKind::Unsupported, "the fake does not know this action")),
        }
        Ok(())
    }

    /// Takes the default action for `signal`, as a program with no handlers does.
    pub(crate) fn signal(&mut self, signal: Signal) {
        let now = Instant::now();
        if signal == Signal::CONT {
            if let Some(since) = self.stopped_by_signal_at.take() {
                self.postpone_steps(now - since);
            }
        } else if STOP_SIGNALS.contains(&signal.number()) {
            self.stopped_by_signal_at.get_or_insert(now);
        } else if !IGNORED_SIGNALS.contains(&signal.number()) {
            self.finish(Outcome::Signalled(signal), now);
        }
    }

    /// Makes up for the time during which the process was frozen.
    pub(crate) fn postpone_steps(&mut self, frozen_for: Duration) {
        self.next_step_at = self.next_step_at.checked_add(frozen_for).unwrap_or(self.next_step_at);
    }

    /// Makes up for the time that the process spent in a snapshot, during which its timeout did not run either.
    pub(crate) fn continue_after(&mut self, saved_for: Duration) {
        self.started_at += saved_for;
        self.postpone_steps(saved_for);
    }

    fn finish(&mut self, outcome: Outcome, time: Instant) {
        if self.is_running() {
            self.info.exit = Some(Exit::new(outcome, time - self.started_at));
        }
    }

    pub(crate) fn fail(&mut self, kind: ErrorKind, message: String) {
        if self.is_running() {
            self.failure = Some((kind, message));
        }
    }
}
