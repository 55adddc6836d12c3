//! Performs a task's steps, and checks the result of each.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use sandkit_core::{
    Command, Error, Fork, Outcome, Preview, PreviewState, Process, Ready, Result, Sandbox, SnapshotKind,
};

use super::parse::{Action, Expect, Step};
use crate::check_failed;
use crate::report::Phase;
use crate::tasks::PhaseClock;
use crate::workload::{excerpt, expect_equal};

const GET_TIMEOUT: Duration = Duration::from_secs(120);

/// One run of a task. After a fork, each step is done in all the clones at once.
pub(super) struct TaskRun {
    workers: Vec<Worker>,
    /// The sandboxes that were forked, kept only to be torn down.
    fork_sources: Vec<Worker>,
}

impl TaskRun {
    pub(super) fn new(sandbox: Sandbox) -> Self {
        Self {
            workers: vec![Worker::new(0, sandbox)],
            fork_sources: Vec::new(),
        }
    }

    pub(super) async fn perform(
        &mut self,
        steps: impl IntoIterator<Item = &Step>,
        clock: &mut PhaseClock,
    ) -> Result<()> {
        for step in steps {
            let add_label = |error: Error| Error::new(error.kind(), format!("{}: {error}", step.label));
            self.perform_one(step, clock).await.map_err(add_label)?;
        }
        Ok(())
    }

    async fn perform_one(&mut self, step: &Step, clock: &mut PhaseClock) -> Result<()> {
        if let (Action::Fork(count), [source]) = (&step.action, &self.workers[..]) {
            let options = Fork::new().kind(SnapshotKind::Files);
            let clones = source.sandbox.fork_with(*count, options).await?.sandboxes;
            let workers = clones
                .into_iter()
                .enumerate()
                .map(|(rollout, clone)| Worker::new(rollout, clone));
            self.fork_sources = std::mem::replace(&mut self.workers, workers.collect());
        }
        try_join_all(self.workers.iter_mut().map(|worker| worker.perform(step))).await?;
        clock.end_phase(step.phase);
        if let Action::Serve { port, .. } = step.action {
            let waits = self
                .workers
                .iter_mut()
                .map(|worker| worker.await_server(port, step.timeout));
            try_join_all(waits).await?;
            clock.end_phase(Phase::HealthCheck);
        }
        Ok(())
    }

    pub(super) async fn tear_down(self) -> Result<()> {
        let workers = self.workers.iter().chain(&self.fork_sources);
        let teardowns = join_all(workers.map(|worker| worker.sandbox.teardown())).await;
        teardowns.into_iter().collect()
    }
}

/// One sandbox of a run, with the server that a `serve` step started in it.
struct Worker {
    sandbox: Sandbox,
    /// The index among the clones of a fork, which steps see as `$ROLLOUT` and `{rollout}`.
    rollout: String,
    server: Option<Process>,
    /// The exposed port, and its preview.
    preview: Option<(u16, Preview)>,
}

impl Worker {
    fn new(rollout: usize, sandbox: Sandbox) -> Self {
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
            let command = Command::shell(line).env("ROLLOUT", &self.rollout);
            match &step.cwd {
                Some(cwd) => command.cwd(cwd),
                None => command,
            }
        };
        let output = match &step.action {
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
        for text in &step.contains {
            let text = text.replace("{rollout}", &self.rollout);
            if !output.contains(&text) {
                return Err(check_failed(format!("there is no {text:?} in {}", excerpt(&output))));
            }
        }
        Ok(())
    }

    async fn run(&self, command: Command, expected: Expect) -> Result<String> {
        let output = self.sandbox.exec(command).await?;
        let printed = format!("{}{}", output.stdout_text(), output.stderr_text());
        let (is_as_expected, wanted) = match expected {
            Expect::Success => (output.success(), "a success"),
            Expect::Failure => (output.outcome.code().is_some_and(|code| code != 0), "a failure"),
            Expect::Timeout => (output.outcome == Outcome::TimedOut, "a timeout"),
        };
        if is_as_expected {
            Ok(printed)
        } else {
            Err(check_failed(format!(
                "expected {wanted} ({}): {}",
                output.outcome,
                excerpt(&printed)
            )))
        }
    }

    fn server_and_preview(&self) -> Result<(&Process, &Preview)> {
        self.server
            .as_ref()
            .zip(self.preview.as_ref().map(|(_, preview)| preview))
            .ok_or_else(|| check_failed("no server runs"))
    }

    async fn await_server(&mut self, port: u16, timeout: Duration) -> Result<()> {
        if self.preview.as_ref().is_none_or(|(exposed, _)| *exposed != port) {
            self.preview = Some((port, self.sandbox.expose(port).await?));
        }
        let (server, _) = self.server_and_preview()?;
        server.wait_ready(Ready::port(port).timeout(timeout)).await
    }

    async fn get(&self, path: &str) -> Result<String> {
        let (_, preview) = self.server_and_preview()?;
        let url = format!("{}{path}", preview.url());
        let fetch = async {
            // The client has no CA certificates, since loading the system's would count towards the step's time.
            let client = reqwest::Client::builder()
                .no_proxy()
                .tls_certs_only([])
                .timeout(GET_TIMEOUT)
                .redirect(reqwest::redirect::Policy::none())
                .build()?;
            let response = client.get(url).send().await?;
            response.error_for_status()?.text().await
        };
        fetch
            .await
            .map_err(|cause| check_failed(format!("the preview failed: {cause}")))
    }

    async fn kill(&self) -> Result<()> {
        let (server, preview) = self.server_and_preview()?;
        server.kill().await?;
        server.wait().await?;
        expect_equal("the preview", preview.state().await?, PreviewState::Stopped)
    }
}
