//! Asks the cluster whether it would let this account run a sandbox, without starting one.

use futures_util::future::try_join_all;
use hyper::Method;
use sandkit_core::{Error, ErrorKind, Result, Spec};
use serde_json::{Value, json};

use crate::api::Api;
use crate::cluster::Cluster;
use crate::image_defaults::DefaultsSource;
use crate::{inventory, manifest};

/// The verbs that sandkit needs on each subresource of pods. The empty subresource is the pod itself.
const REQUIRED_PERMISSIONS: [(&str, &[&str]); 3] = [
    ("", &["create", "get", "list", "watch", "patch", "delete"]),
    ("attach", &["get", "create"]),
    ("exec", &["get", "create"]),
];
const ACCESS_REVIEW_PATH: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";

pub(crate) async fn probe(cluster: &Cluster) -> Result<()> {
    check_permissions(&cluster.api).await?;
    check_admission(cluster).await
}

async fn check_permissions(api: &Api) -> Result<()> {
    let mut reviews = Vec::new();
    for (subresource, verbs) in REQUIRED_PERMISSIONS {
        for verb in verbs {
            reviews.push(missing_permission(api, verb, subresource));
        }
    }
    let missing: Vec<_> = try_join_all(reviews).await?.into_iter().flatten().collect();
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!(
        "in the namespace `{}`, this account may not {}",
        api.namespace,
        missing.join(", ")
    );
    Err(Error::new(ErrorKind::Unauthorized, message).with_fix("bind the role `sandkit` to it there"))
}

/// Names the permission, as in `create pods/exec`, if the account lacks it.
async fn missing_permission(api: &Api, verb: &str, subresource: &str) -> Result<Option<String>> {
    let attributes = json!({"namespace": api.namespace, "verb": verb, "resource": "pods", "subresource": subresource});
    let review = json!({"spec": {"resourceAttributes": attributes}});
    let answer: Value = api.call(Method::POST, ACCESS_REVIEW_PATH, Some(&review)).await?;
    if answer["status"]["allowed"] == true {
        return Ok(None);
    }
    Ok(Some(format!("{verb} pods/{subresource}").trim_end_matches('/').into()))
}

/// Checks by a dry run that the cluster's admission rules accept both kinds of sandkit's pod.
async fn check_admission(cluster: &Cluster) -> Result<()> {
    check_admission_of(cluster, DefaultsSource::DescribeContainer).await?;
    check_admission_of(cluster, DefaultsSource::SandboxContainer).await
}

async fn check_admission_of(cluster: &Cluster, source: DefaultsSource) -> Result<()> {
    let config = &cluster.config;
    let pod_name = inventory::new_pod_name()?;
    // The dry run pulls nothing, so any image will do.
    let needs_link = false;
    let manifest = manifest::build(
        cluster,
        &pod_name,
        &config.init_image,
        &Spec::new(),
        config.network_mode,
        needs_link,
        source,
    )?;
    match cluster.api.create_dry_run(&manifest).await {
        Ok(_) => Ok(()),
        // Whether a pod fits the quota depends on its spec and on the moment.
        Err(error) if error.kind() == ErrorKind::QuotaExceeded => Ok(()),
        Err(error) => Err(error),
    }
}
