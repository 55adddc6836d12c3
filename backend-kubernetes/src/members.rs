//! Finds the pod of a group's member. A group lies within one namespace.

use std::pin::pin;

use futures_util::TryStreamExt;
use sandkit_core::{Filter, Result};
use sandkit_protocol::wire::Key;

use crate::api::Api;
use crate::inventory::label_selector;
use crate::pod_status::PodEnd;

/// The name of the running pod that is `hostname` in `group`, and the key of its agent.
pub(crate) async fn find(api: &Api, group: &str, hostname: &str) -> Result<Option<(String, Key)>> {
    let mut pods = pin!(api.list(label_selector(&Filter::all().group(group))));
    while let Some(pod) = pods.try_next().await? {
        if let Some(Ok(descriptor)) = pod.descriptor()
            && descriptor.member_name() == Some((group, hostname))
            && PodEnd::of(&pod).is_none()
        {
            return Ok(Some((pod.metadata.name, descriptor.key())));
        }
    }
    Ok(None)
}
