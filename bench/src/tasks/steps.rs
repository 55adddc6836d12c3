//! Performs a task's steps, and checks what each gives.

use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use sandkit_core::{
    Command, Error, Fork, Outcome, Preview, PreviewState, Process, Ready, Result, Sandbox, SnapshotKind,
};

use super::file::{Action, Expect, Step};
use crate::report::{Phase, Phases};
use crate::workload::{excerpt, expect};
use crate::wrong;

const GET_WITHIN: Duration = Duration::from_secs(120);

/// Gives every moment of a run to one phase.
pub(super) struct Clock {
    last: Instant,
    pub(super) phases: Phases,
}

impl Clock {
    pub(super) fn start() -> Self {
        Self {
            last: Instant::now(),
            phases: Phases::new(),
        }
    }

    pub(super) fn charge(&mut self, phase: Phase) {
        let since = std::mem::replace(&mut self.last, Instant::now());
        *self.phases.entry(phase).or_default() += self.last - since;
    }
}

/// One run of a task. After a fork, each step is done in all the clones at once.
pub(super) struct Attempt {
    workers: Vec<Worker>,
    sources: Vec<Worker>,
}

impl Attempt {
    pub(super) fn new(sandbox: Sandbox) -> Self {
        Self {
            workers: vec![Worker::new((0, sandbox))],
            sources: Vec::new(),
        }
    }

    pub(super) async fn perform(&mut self, steps: impl IntoIterator<Item = &Step>, clock: &mut Clock) -> Result<()> {
        for step in steps {
            let named = |error: Error| Error::new(error.kind(), format!("{}: {error}", step.place));
            self.perform_one(step, clock).await.map_err(named)?;
        }
        Ok(())
    }

    async fn perform_one(&mut self, step: &Step, clock: &mut Clock) -> Result<()> {
        if let (Action::Fork(count), [source]) = (&step.action, &self.workers[..]) {
            let clones = source
                .sandbox
                .fork_with(*count, Fork::new().kind(SnapshotKind::Files))
                .await?
                .sandboxes;
            self.sources = std::mem::replace(
                &mut self.workers,
                clones.into_iter().enumerate().map(Worker::new).collect(),
            );
        }
        try_join_all(self.workers.iter_mut().map(|worker| worker.perform(step))).await?;
        clock.charge(step.phase);
        if let Action::Serve { port, .. } = step.action {
            try_join_all(
                self.workers
                    .iter_mut()
                    .map(|worker| worker.await_server(port, step.timeout)),
            )
            .await?;
            clock.charge(Phase::HealthCheck);
        }
        Ok(())
    }

    pub(super) async fn tear_down(self) -> Result<()> {
        join_all(
            self.workers
                .iter()
                .chain(&self.sources)
                .map(|worker| worker.sandbox.teardown()),
        )
        .await
        .into_iter()
        .collect()
    }
}

struct Worker {
    sandbox: Sandbox,
    rollout: String,
    server: Option<Process>,
    preview: Option<(u16, Preview)>,
}

impl Worker {
    fn new((rollout, sandbox): (usize, Sandbox)) -> Self {
        Self {
            sandbox,
            rollout: rollout.to_string(),
            server: None,
            preview: None,
        }
    }

    async fn perform(&mut self, step: &Step) -> Result<()> {
        let files = self.sandbox.files();
        let command = |line: &str| {
            step.cwd
                .iter()
                .fold(Command::shell(line), Command::cwd)
                .env("ROLLOUT", &self.rollout)
        };
        let seen = match &step.action {
            Action::Upload {
                from,
                is_folder: true,
                to,
            } => return files.upload_dir(from, to).await.map(drop),
            Action::Upload { from, to, .. } => return files.upload_file(from, to).await,
            Action::Write { path, text } => return files.write(path, text).await,
            Action::Run { line, expect } => self.run(command(line).timeout(step.timeout), *expect).await?,
            Action::Serve { line, .. } => {
                self.server = Some(self.sandbox.start(command(line)).await?);
                return Ok(());
            }
            Action::Get(path) => self.get(path).await?,
            Action::Kill => return self.kill().await,
            Action::Download(path) => String::from_utf8_lossy(&files.read(path).await?).into_owned(),
            Action::Fork(_) => return Ok(()),
        };
        let mut wanted = step
            .contains
            .iter()
            .map(|text| text.replace("{rollout}", &self.rollout));
        wanted.find(|text| !seen.contains(text)).map_or(Ok(()), |text| {
            Err(wrong(format!("there is no {text:?} in {}", excerpt(&seen))))
        })
    }

    async fn run(&self, command: Command, expected: Expect) -> Result<String> {
        let output = self.sandbox.exec(command).await?;
        let printed = format!("{}{}", output.stdout_text(), output.stderr_text());
        let (is_right, wanted) = match expected {
            Expect::Success => (output.success(), "a success"),
            Expect::Failure => (output.outcome.code().is_some_and(|code| code != 0), "a failure"),
            Expect::Timeout => (output.outcome == Outcome::TimedOut, "a timeout"),
        };
        if is_right {
            Ok(printed)
        } else {
            Err(wrong(format!(
                "expected {wanted} ({}): {}",
                output.outcome,
                excerpt(&printed)
            )))
        }
    }

    fn serving(&self) -> Result<(&Process, &Preview)> {
        self.server
            .as_ref()
            .zip(self.preview.as_ref().map(|(_, preview)| preview))
            .ok_or_else(|| wrong("no server runs"))
    }

    async fn await_server(&mut self, port: u16, limit: Duration) -> Result<()> {
        if self.preview.as_ref().is_none_or(|(exposed, _)| *exposed != port) {
            self.preview = Some((port, self.sandbox.expose(port).await?));
        }
        self.serving()?.0.wait_ready(Ready::port(port).timeout(limit)).await
    }

    async fn get(&self, path: &str) -> Result<String> {
        let url = format!("{}{path}", self.serving()?.1.url());
        let fetched = async {
            // With no roots, since loading the system's would be timed.
            let client = reqwest::Client::builder()
                .no_proxy()
                .tls_certs_only([])
                .timeout(GET_WITHIN);
            client
                .redirect(reqwest::redirect::Policy::none())
                .build()?
                .get(url)
                .send()
                .await?
                .error_for_status()?
                .text()
                .await
        };
        fetched
            .await
            .map_err(|cause| wrong(format!("the preview failed: {cause}")))
    }

    async fn kill(&self) -> Result<()> {
        let (server, preview) = self.serving()?;
        server.kill().await?;
        server.wait().await?;
        expect("the preview", preview.state().await?, PreviewState::Stopped)
    }
}
