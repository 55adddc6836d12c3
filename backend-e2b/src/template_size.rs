//! Fits a size to a template, which allows either one size or a range.

use sandkit_core::{ByteSize, Error, ErrorKind, Result};
use sandkit_e2b_protocol::control::escape;
use sandkit_remote::vendor::Size;
use serde::Deserialize;

use crate::api::Api;

/// A sandbox's memory is its template's, plus a multiple of this.
pub(crate) const MEMORY_STEP_MIB: u64 = 128;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TemplateSizes {
    cpu_count: u32,
    /// Absent if `cpu_count` is the only choice.
    max_cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: u64,
    /// Absent if `memory_mib` is the only choice.
    #[serde(rename = "maxMemoryMB")]
    max_memory_mib: Option<u64>,
}

/// The smallest size that `template` allows, and that is at least `wanted`.
pub(crate) async fn fit(api: &Api, template: &str, wanted: Size) -> Result<Size> {
    if wanted == Size::default() {
        return Ok(wanted);
    }
    match read_sizes(api, template).await {
        Ok(sizes) => sizes.fit(wanted).map_err(|largest| {
            let message = format!("the template `{template}` allows at most {largest}");
            Error::new(ErrorKind::LimitExceeded, message).with_fix("ask for less, or build the template with more")
        }),
        // sandkit's gateway describes no template, nor does E2B describe another team's. The server then decides.
        Err(error) => match error.kind() {
            ErrorKind::Unsupported | ErrorKind::NotFound | ErrorKind::Unauthorized | ErrorKind::Protocol => Ok(wanted),
            _ => Err(error),
        },
    }
}

async fn read_sizes(api: &Api, template: &str) -> Result<TemplateSizes> {
    #[derive(Deserialize)]
    struct Alias {
        #[serde(rename = "templateID")]
        template_id: String,
    }
    let id = match api.get(&format!("/templates/aliases/{}", escape(template))).await {
        Ok(Alias { template_id }) => template_id,
        // The name may be an id already.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => template.into(),
        Err(error) => return Err(error),
    };
    api.get(&format!("/templates/{}", escape(&id))).await
}

impl TemplateSizes {
    /// The error describes the largest amount allowed, of whichever is asked for in excess.
    fn fit(&self, wanted: Size) -> Result<Size, String> {
        let mut fitted = Size::default();
        if let Some(cpus) = wanted.whole_cpus() {
            let most = self.max_cpu_count.unwrap_or(self.cpu_count);
            if cpus > most {
                return Err(format!("{most} for `cpus`"));
            }
            let is_fixed = self.max_cpu_count.is_none();
            fitted.cpus = Some(f64::from(if is_fixed { most } else { cpus }));
        }
        if let Some(wanted_mib) = wanted.memory_mib() {
            let most_mib = self.max_memory_mib.unwrap_or(self.memory_mib);
            let extra_mib = wanted_mib.saturating_sub(self.memory_mib);
            let fitted_mib = self.memory_mib + extra_mib.next_multiple_of(MEMORY_STEP_MIB);
            if fitted_mib > most_mib {
                return Err(format!("{} for `memory`", ByteSize::mib(most_mib)));
            }
            fitted.memory = Some(ByteSize::mib(fitted_mib));
        }
        Ok(fitted)
    }
}
