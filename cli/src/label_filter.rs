//! The `--label` filter of `ls` and `rm`.

use std::str::FromStr;

use sandkit::{Backend, Error, Filter, Result, SandboxInfo};

use crate::values;

/// `KEY=VALUE`, or as in Docker `KEY` alone for any value.
#[derive(Clone)]
pub(crate) struct LabelFilter {
    key: String,
    value: Option<String>,
}

impl FromStr for LabelFilter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (key, value) = values::label(text)?;
        let value = text.contains('=').then_some(value);
        Ok(Self { key, value })
    }
}

pub(crate) fn matches_all(filters: &[LabelFilter], sandbox: &SandboxInfo) -> bool {
    filters.iter().all(|filter| match &filter.value {
        Some(value) => sandbox.labels.get(&filter.key) == Some(value),
        None => sandbox.labels.contains_key(&filter.key),
    })
}

/// Lists the sandboxes that match all of `filters`.
pub(crate) async fn list(backend: &Backend, filters: &[LabelFilter]) -> Result<Vec<SandboxInfo>> {
    // A service can apply the exact labels itself, and then sends fewer pages.
    let mut exact = Filter::all();
    for filter in filters {
        if let Some(value) = &filter.value {
            exact = exact.label(&filter.key, value);
        }
    }
    let mut sandboxes = backend.list(exact).await?;
    sandboxes.retain(|sandbox| matches_all(filters, sandbox));
    Ok(sandboxes)
}
