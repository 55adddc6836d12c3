//! The builds that clients have asked for, with the status and the log that they poll. A restart forgets these.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use sandkit_core::internal::PrintableLines;
use sandkit_e2b_protocol::templates::{BuildInfo, BuildStatus, FailureReason, LogEntry};
use sandkit_support::lock;

use super::Size;
use crate::failure::{ApiResult, Failure};
use crate::keys::Tenant;
use crate::manager::now;

const MAX_RUNNING_PER_TENANT: usize = 8;
const MAX_REMEMBERED_PER_TENANT: usize = 50;
const MAX_LOG_BYTES: usize = 2 << 20;
/// What a log entry costs in memory besides its text.
const ENTRY_OVERHEAD_BYTES: usize = 64;
const ENTRIES_PER_PAGE: usize = 100;

pub(crate) struct BuildJob {
    pub(crate) id: String,
    pub(crate) tenant: Tenant,
    pub(crate) template_id: String,
    pub(crate) tags: Vec<String>,
    pub(crate) size: Size,
    progress: Mutex<Progress>,
}

struct Progress {
    status: BuildStatus,
    reason: Option<FailureReason>,
    log: Vec<LogEntry>,
    log_bytes: usize,
    /// A step's output may come from a stranger, and the SDK prints the log on a terminal.
    output: PrintableLines,
}

impl Progress {
    fn log(&mut self, level: &'static str, message: String) {
        self.log.push(LogEntry {
            timestamp: now(),
            level,
            message,
        });
    }

    fn finish_line(&mut self) {
        if let Some(line) = self.output.finish_line() {
            self.log_output_line(line);
        }
    }

    fn log_output_line(&mut self, text: String) {
        if self.log_bytes > MAX_LOG_BYTES {
            return;
        }
        self.log_bytes += text.len() + ENTRY_OVERHEAD_BYTES;
        self.log("info", text);
        if self.log_bytes > MAX_LOG_BYTES {
            self.log(
                "warn",
                "The steps' output is over 2MiB, and the rest is left out.".into(),
            );
        }
    }
}

impl BuildJob {
    pub(crate) fn new(id: String, tenant: Tenant, template_id: String, tags: Vec<String>, size: Size) -> Self {
        let progress = Progress {
            status: BuildStatus::Waiting,
            reason: None,
            log: Vec::new(),
            log_bytes: 0,
            output: PrintableLines::default(),
        };
        Self {
            id,
            tenant,
            template_id,
            tags,
            size,
            progress: progress.into(),
        }
    }

    fn status(&self) -> BuildStatus {
        lock(&self.progress).status
    }

    pub(super) fn log(&self, level: &'static str, message: String) {
        let mut progress = lock(&self.progress);
        progress.finish_line();
        progress.log(level, message);
    }

    pub(super) fn log_output(&self, data: &[u8]) {
        let mut progress = lock(&self.progress);
        if progress.log_bytes > MAX_LOG_BYTES {
            return;
        }
        for line in progress.output.push(data) {
            progress.log_output_line(line);
        }
    }

    pub(super) fn finish(&self, outcome: Result<(), FailureReason>) {
        let mut progress = lock(&self.progress);
        progress.finish_line();
        progress.status = match outcome {
            Ok(()) => BuildStatus::Ready,
            Err(_) => BuildStatus::Error,
        };
        progress.reason = outcome.err();
    }

    /// The status, with one page of the log from the entry `offset` on. The SDK polls until a page is empty.
    pub(crate) fn info(&self, offset: usize) -> BuildInfo {
        let progress = lock(&self.progress);
        let log_entries: Vec<_> = progress
            .log
            .iter()
            .skip(offset)
            .take(ENTRIES_PER_PAGE)
            .cloned()
            .collect();
        BuildInfo {
            template_id: self.template_id.clone(),
            build_id: self.id.clone(),
            status: progress.status,
            logs: log_entries.iter().map(|entry| entry.message.clone()).collect(),
            log_entries,
            reason: progress.reason.clone(),
        }
    }
}

#[derive(Default)]
pub(crate) struct Builds {
    /// Each tenant's latest builds, oldest first.
    by_tenant: Mutex<HashMap<Tenant, VecDeque<Arc<BuildJob>>>>,
    request_locks: Mutex<HashMap<Tenant, Arc<tokio::sync::Mutex<()>>>>,
}

impl Builds {
    /// Held from making a template to adding its build, and by whatever removes things that no build uses.
    pub(crate) async fn lock_requests(&self, tenant: &Tenant) -> tokio::sync::OwnedMutexGuard<()> {
        let request_lock = Arc::clone(lock(&self.request_locks).entry(tenant.clone()).or_default());
        request_lock.lock_owned().await
    }

    pub(crate) fn add(&self, job: BuildJob) {
        let mut by_tenant = lock(&self.by_tenant);
        let jobs = by_tenant.entry(job.tenant.clone()).or_default();
        if jobs.len() >= MAX_REMEMBERED_PER_TENANT
            && let Some(oldest) = jobs.iter().position(|job| job.status() != BuildStatus::Building)
        {
            jobs.remove(oldest);
        }
        jobs.push_back(Arc::new(job));
    }

    pub(crate) fn find(&self, tenant: &Tenant, template_id: &str, build_id: &str) -> ApiResult<Arc<BuildJob>> {
        let by_tenant = lock(&self.by_tenant);
        let mut jobs = by_tenant.get(tenant).into_iter().flatten();
        let found = jobs.find(|job| job.id == build_id && job.template_id == template_id);
        found.cloned().ok_or_else(|| {
            Failure::not_found(format!(
                "build {build_id:?} not found: a restart of the server ends its builds"
            ))
        })
    }

    /// The templates for which the tenant has a build that has not ended.
    pub(crate) fn unfinished_templates(&self, tenant: &Tenant) -> Vec<String> {
        let by_tenant = lock(&self.by_tenant);
        let jobs = by_tenant.get(tenant).into_iter().flatten();
        let unfinished = jobs.filter(|job| matches!(job.status(), BuildStatus::Waiting | BuildStatus::Building));
        unfinished.map(|job| job.template_id.clone()).collect()
    }

    /// Marks a waiting build as running.
    pub(crate) fn start(&self, job: &BuildJob) -> ApiResult<()> {
        let by_tenant = lock(&self.by_tenant);
        if job.status() != BuildStatus::Waiting {
            return Err(Failure::conflict("the build has been started already"));
        }
        let jobs = by_tenant.get(&job.tenant).into_iter().flatten();
        if jobs.filter(|other| other.status() == BuildStatus::Building).count() >= MAX_RUNNING_PER_TENANT {
            let message = format!("this key has reached its limit of {MAX_RUNNING_PER_TENANT} builds at once");
            return Err(Failure::too_many(message));
        }
        lock(&job.progress).status = BuildStatus::Building;
        Ok(())
    }
}
