//! Runs real programs on a backend, and compares what they print with plain `docker run`.

mod jobs;
mod reference;

use std::num::NonZeroU32;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::{Backend, Command, Error, ErrorKind, Output, Result, Spec};

use self::jobs::Job;
use self::reference::EngineImage;
pub use self::reference::Reference;
use crate::{CheckResult, Report, Verdict};

const CONCURRENT_JOBS: usize = 2;
const JOB_TIMEOUT: Duration = Duration::from_secs(120);
/// How much of a job's stderr a failure quotes.
const QUOTED_LINES: usize = 4;

/// The programs suite: short jobs with real programs, such as apt, PostgreSQL, a JVM and Chromium.
///
/// A job passes if it succeeds in a sandbox and prints what it prints under plain `docker run`. A job whose sandbox the
/// backend refuses by name is skipped. The repository's `scripts/programs-image` builds the image.
///
/// ```no_run
/// # use sandkit_core::{Backend, Result};
/// # async fn example(docker: Backend, backend: Backend) -> Result<()> {
/// let programs = sandkit_conformance::Programs::new("./programs.tar");
/// let reference = programs.record_reference(&docker).await?;
/// let report = programs.run(&backend, &reference, |job| println!("{job:?}")).await?;
/// println!("{} of {}", report.passed, report.checks.len());
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Programs {
    image: String,
    filters: Vec<String>,
    scale: NonZeroU32,
    is_quick: bool,
}

impl Programs {
    /// Every job, in `image`.
    pub fn new(image: impl Into<String>) -> Self {
        Self {
            image: image.into(),
            filters: Vec::new(),
            scale: NonZeroU32::MIN,
            is_quick: false,
        }
    }

    /// Runs only the jobs whose names hold any of `texts`. With no text, every job runs.
    #[must_use]
    pub fn filter_any(mut self, texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.filters = texts.into_iter().map(Into::into).collect();
        self
    }

    /// Multiplies each job's time limit of two minutes, for a slow host.
    #[must_use]
    pub fn scale(mut self, scale: NonZeroU32) -> Self {
        self.scale = scale;
        self
    }

    /// Leaves out the jobs that take longest, such as those with a JVM or Chromium.
    #[must_use]
    pub fn quick(mut self) -> Self {
        self.is_quick = true;
        self
    }

    /// Runs the jobs with the `docker` program. `docker` is sandkit's backend of that name, which loads the image.
    ///
    /// # Errors
    ///
    /// [`InvalidImage`](ErrorKind::InvalidImage) if a job fails there, since such a job could prove nothing.
    pub async fn record_reference(&self, docker: &Backend) -> Result<Reference> {
        let jobs = self.chosen_jobs()?;
        let image = EngineImage::load(docker, &self.image).await?;
        let record = async |job: Job| Ok::<_, Error>((job.name.to_owned(), image.record(&job, self.timeout()).await?));
        let recorded = stream::iter(jobs).map(record).buffer_unordered(CONCURRENT_JOBS);
        Ok(Reference::new(image.identity.clone(), recorded.try_collect().await?))
    }

    /// Runs each job in a sandbox of its own, and tells `progress` of each as it ends.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a filter that matches no job, or a job that `reference` lacks.
    /// [`ImageMismatch`](ErrorKind::ImageMismatch) if `reference` was recorded in another image. Any error of a spawn
    /// with no option but the image.
    pub async fn run(
        &self,
        backend: &Backend,
        reference: &Reference,
        mut progress: impl FnMut(&CheckResult),
    ) -> Result<Report> {
        let mut jobs = Vec::new();
        for job in self.chosen_jobs()? {
            jobs.push((job, reference.stdout_of(&job)?));
        }
        self.check_image(backend, reference).await?;
        let results = stream::iter(jobs)
            .map(async |(job, expected)| judge(&job, self.run_job(backend, &job).await, expected))
            .buffer_unordered(CONCURRENT_JOBS)
            .inspect(|result| progress(result));
        Ok(Report {
            scale: self.scale.get(),
            quick: self.is_quick,
            ..Report::new(backend.name(), results.collect().await)
        })
    }

    fn timeout(&self) -> Duration {
        JOB_TIMEOUT.saturating_mul(self.scale.get())
    }

    fn chosen_jobs(&self) -> Result<Vec<Job>> {
        let mut jobs = jobs::ALL.to_vec();
        jobs.retain(|job| !(self.is_quick && job.is_slow));
        let selects_nothing = |filter: &&String| !jobs.iter().any(|job| job.name.contains(*filter));
        if let Some(filter) = self.filters.iter().find(selects_nothing) {
            let names: Vec<_> = jobs
                .iter()
                .map(|job| job.name.trim_start_matches("programs::"))
                .collect();
            let error = Error::new(ErrorKind::InvalidInput, format!("no job has `{filter}` in its name"));
            return Err(error.with_fix(format!("the jobs are {}", names.join(", "))));
        }
        if !self.filters.is_empty() {
            jobs.retain(|job| self.filters.iter().any(|filter| job.name.contains(filter)));
        }
        Ok(jobs)
    }

    /// A backend that cannot start the image at all has no score. Some backends do not know an image's identity.
    async fn check_image(&self, backend: &Backend, reference: &Reference) -> Result<()> {
        let sandbox = backend.spawn(Spec::image(&self.image)).await?;
        let image_id = sandbox.info().await?.image_id;
        sandbox.teardown().await?;
        let knows_identity = backend.capabilities().supports(sandkit_core::Capability::LayerArchives);
        if knows_identity && image_id != reference.image_id {
            let message = format!("the reference was recorded in another image than `{}`", self.image);
            return Err(Error::new(ErrorKind::ImageMismatch, message).with_fix("record it again"));
        }
        Ok(())
    }

    async fn run_job(&self, backend: &Backend, job: &Job) -> Result<Output> {
        let mut spec = Spec::image(&self.image).workdir(jobs::WORKDIR);
        if job.is_unprivileged {
            spec = spec.user(jobs::USER);
        }
        if job.has_limits {
            spec = spec.memory(jobs::MEMORY_LIMIT).cpus(jobs::CPU_LIMIT);
        }
        let sandbox = backend.spawn(spec).await?;
        let command = Command::new("bash").args(["-c", &job.script()]).timeout(self.timeout());
        let output = sandbox.exec(command).await?;
        sandbox.teardown().await?;
        Ok(output)
    }
}

fn judge(job: &Job, output: Result<Output>, expected: &str) -> CheckResult {
    let (result, reason) = match output {
        Err(error) if error.kind() == ErrorKind::Unsupported => (Verdict::Skipped, Some(error.message().to_owned())),
        Err(error) => (Verdict::Failed, Some(error.to_string())),
        Ok(output) if !output.success() => {
            let stderr = last_lines(&output.stderr_text());
            (Verdict::Failed, Some(format!("the job {}: {stderr}", output.outcome)))
        }
        Ok(output) if output.stdout_text() != expected => {
            (Verdict::Failed, Some(first_difference(&output.stdout_text(), expected)))
        }
        Ok(_) => (Verdict::Passed, None),
    };
    CheckResult {
        name: job.name.to_owned(),
        result,
        reason,
    }
}

fn first_difference(stdout: &str, expected: &str) -> String {
    let [printed, expected] = [stdout, expected].map(|text| text.split_inclusive('\n').collect::<Vec<_>>());
    let index = printed
        .iter()
        .zip(&expected)
        .take_while(|(one, other)| one == other)
        .count();
    let [printed, expected] = [&printed, &expected].map(|lines| lines.get(index).copied().unwrap_or_default());
    format!(
        "line {} of the job's output is {printed:?}, and under Docker {expected:?}",
        index + 1
    )
}

/// The end of a job's output, quoted so that no control character reaches a terminal.
fn last_lines(text: &str) -> String {
    let lines: Vec<_> = text.split_inclusive('\n').collect();
    format!("{:?}", lines[lines.len().saturating_sub(QUOTED_LINES)..].concat())
}
