//! Tells from a pod's events whether an autoscaler is adding a node for that pod.

use hyper::Method;
use serde::Deserialize;

use crate::api::Api;

/// The reasons with which Cluster Autoscaler and Karpenter announce a node.
const NODE_IS_COMING: [&str; 2] = ["TriggeredScaleUp", "Nominated"];

#[derive(Deserialize)]
struct EventList {
    items: Vec<Event>,
}

#[derive(Deserialize)]
struct Event {
    #[serde(default)]
    reason: String,
}

/// False too if the account may not list events, which sandkit does not require.
pub(crate) async fn is_adding_a_node(api: &Api, pod_name: &str) -> bool {
    let namespace = &api.namespace;
    let path = format!("/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.name%3D{pod_name}");
    match api.call::<EventList>(Method::GET, &path, None).await {
        Ok(events) => events
            .items
            .iter()
            .any(|event| NODE_IS_COMING.contains(&event.reason.as_str())),
        Err(error) => {
            tracing::debug!(pod = %pod_name, cause = ?error.kind(), "cannot read the pod's events");
            false
        }
    }
}
