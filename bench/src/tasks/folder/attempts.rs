//! One runner's attempts at one task, and the verdict that they add up to.

use std::io;
use std::path::{Path, PathBuf};

use sandkit_core::{Error, ErrorKind, Network, Result};

use super::grade::Grade;
use super::project::{Project, without_generated_place};
use super::runner::Runner;
use super::staging::StagedFiles;
use super::trial::{self, Trial};
use crate::check_failed;
use crate::report::{BackendResults, Series, Verdict};
use crate::tasks::{Case, PhaseClock};
use crate::workload::on_one_line;

pub(super) struct Attempts<'a> {
    results: &'a mut BackendResults,
    task_name: &'a str,
    /// A series for each case that is measured.
    series: Vec<(Case, Series)>,
    ready: Option<(Project<'a>, Box<dyn Runner + 'a>)>,
    /// Set by an error, after which no run is made, since the error would only repeat.
    stopped_as: Option<Verdict>,
}

impl<'a> Attempts<'a> {
    pub(super) fn new(results: &'a mut BackendResults, task_name: &'a str, cases: &[Case]) -> Self {
        Self {
            results,
            task_name,
            series: cases.iter().map(|case| (*case, Series::new(task_name, case))).collect(),
            ready: None,
            stopped_as: None,
        }
    }

    pub(super) fn backend_name(&self) -> &str {
        &self.results.name
    }

    pub(super) fn can_run(&self) -> bool {
        self.ready.is_some() && self.stopped_as.is_none()
    }

    /// Does what no run is timed for.
    pub(super) async fn prepare(&mut self, project: Project<'a>, mut runner: Box<dyn Runner + 'a>) -> Result<()> {
        let mut prepared = runner.fetch_images(&project).await;
        // Without a cold run, nothing else would fill the build cache before the first warm one.
        if prepared.is_ok() && self.series.iter().all(|(case, _)| *case != Case::Cold) {
            let started = trial::start(&mut *runner, &project, false, &mut PhaseClock::start()).await;
            prepared = started.and(runner.tear_down().await);
        }
        self.ready = Some((project, runner));
        prepared
    }

    /// Makes one run, and saves its output as `log_file` if there is one.
    pub(super) async fn take_turn(&mut self, case: Case, files: &StagedFiles, log_file: Option<PathBuf>) {
        let Some((project, runner)) = &mut self.ready else {
            return;
        };
        let mut trial = Trial::new(project, files, case);
        let outcome = trial.run(&mut **runner).await;
        if let Some(file) = log_file
            && let Err(cause) = save_log(&file, &trial.log)
        {
            self.results
                .add_caveat(format!("{} was not saved: {cause}", file.display()));
        }
        let run = match (outcome, case) {
            (Err(error), _) => return self.stop(Some(case), &error),
            (Ok((Grade::Passed, _)), Case::Unsolved) => Err(check_failed(
                "the tests pass without the solution, so the task cannot fail",
            )),
            (Ok((Grade::Failed(reason), _)), Case::Cold | Case::Warm) => Err(check_failed(reason)),
            (Ok((_, phases)), _) => Ok(phases),
        };
        self.series_for(Some(case)).record_phases(run);
    }

    /// Records an error of the case `case`, or else of the preparation.
    pub(super) fn stop(&mut self, case: Option<Case>, error: &Error) {
        let is_refusal = error.kind() == ErrorKind::Unsupported;
        self.stopped_as = Some(if is_refusal { Verdict::Refused } else { Verdict::Error });
        self.series_for(case).fail(without_generated_place(error));
    }

    /// Leaves the task out, with no failure.
    pub(super) fn skip(&mut self, reason: &Error) {
        self.stopped_as = Some(Verdict::Refused);
        self.series_for(None).skipped = Some(on_one_line(&reason.to_string()));
    }

    fn series_for(&mut self, wanted: Option<Case>) -> &mut Series {
        let index = self.series.iter().position(|(case, _)| Some(*case) == wanted);
        &mut self.series[index.unwrap_or(0)].1
    }

    /// Removes the builds, and moves the series and the verdict into the results.
    pub(super) async fn finish(mut self) -> Verdict {
        let series = Vec::from_iter(self.series.into_iter().map(|(_, series)| series));
        let verdict = self.stopped_as.unwrap_or_else(|| Verdict::of_runs(&series));
        if let Some((project, mut runner)) = self.ready.take() {
            let has_failed = matches!(verdict, Verdict::Failed | Verdict::Flaky | Verdict::Error);
            let mut caveats = runner.take_caveats(has_failed);
            if has_failed && project.harness().build_network == Network::None {
                caveats.push("The tasks had no network. If one downloads packages, pass --network public.".into());
            }
            if let Err(error) = runner.remove_builds().await {
                caveats.push(format!("{}: its builds were not removed: {error}", self.task_name));
            }
            caveats.into_iter().for_each(|caveat| self.results.add_caveat(caveat));
        }
        self.results.verdicts.insert(self.task_name.into(), verdict);
        let has_content = |series: &Series| series.runs() > 0 || series.has_failed() || series.skipped.is_some();
        self.results.series.extend(series.into_iter().filter(has_content));
        verdict
    }
}

fn save_log(file: &Path, log: &str) -> io::Result<()> {
    std::fs::create_dir_all(file.parent().unwrap_or(file))?;
    std::fs::write(file, log)
}
