//! Asks the cluster whether it would let this account run a sandbox, and starts none.

use futures_util::future::try_join_all;
use hyper::Method;
use sandkit_core::{Error, ErrorKind, Result, Spec};
use serde_json::{Value, json};

use crate::api::Api;
use crate::{Cluster, inventory, manifest};

const RIGHTS: [(&str, &[&str]); 3] = [
    ("", &["create", "get", "list", "watch", "patch", "delete"]),
    ("attach", &["get", "create"]),
    ("exec", &["get", "create"]),
];

pub(crate) async fn probe(cluster: &Cluster) -> Result<()> {
    let api = &cluster.api;
    let rights = RIGHTS
        .into_iter()
        .flat_map(|(part, verbs)| verbs.iter().map(move |verb| lacking(api, verb, part)));
    let lacked: Vec<_> = try_join_all(rights).await?.into_iter().flatten().collect();
    if !lacked.is_empty() {
        let message = format!(
            "in the namespace `{}`, this account may not {}",
            api.namespace,
            lacked.join(", ")
        );
        return Err(Error::new(ErrorKind::Unauthorized, message).with_fix("bind the role `sandkit` to it there"));
    }
    let (config, (_, name)) = (&cluster.config, inventory::new_id(api)?);
    match api
        .create(
            &manifest::pod(cluster, &name, &config.init_image, &Spec::new(), config.seal)?,
            true,
        )
        .await
    {
        // That depends on the spec, and on the moment.
        Err(error) if error.kind() == ErrorKind::QuotaExceeded => Ok(()),
        tried => tried.map(drop),
    }
}

async fn lacking(api: &Api, verb: &str, part: &str) -> Result<Option<String>> {
    let right = json!({"namespace": api.namespace, "verb": verb, "resource": "pods", "subresource": part});
    let review = json!({"spec": {"resourceAttributes": right}});
    let answer: Value = api
        .call(
            Method::POST,
            "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
            Some(&review),
        )
        .await?;
    Ok((answer["status"]["allowed"] != true).then(|| format!("{verb} pods/{part}").trim_end_matches('/').into()))
}
