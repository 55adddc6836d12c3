//! Finds the cluster as `kubectl` does, and makes a client for it.

use std::path::PathBuf;
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use kube::{Client, Config};
use sandkit_core::driver::Settings;
use sandkit_core::internal::blocking;
use sandkit_core::internal::settings::invalid;
use sandkit_core::{Error, ErrorKind, Result};
use tower::{BoxError, ServiceBuilder};

use crate::api::{Api, innermost, login_failure};

const CONNECT_WITHIN: Duration = Duration::from_secs(10);
/// Less than it takes to notice a stalled stream, so that its successor gets no connection that has stalled too.
const KEEP_IDLE_FOR: Duration = Duration::from_secs(5);

/// With the server's address, and the context unless this process is in a pod.
pub(crate) async fn connect(settings: &Settings) -> Result<(Api, String, Option<String>)> {
    let (file, context) = (
        settings.get("kubeconfig").map(str::to_owned),
        settings.get("context").map(str::to_owned),
    );
    let is_chosen = file.is_some() || context.is_some() || std::env::var_os("KUBECONFIG").is_some();
    let found = blocking(move || {
        let listed = file
            .clone()
            .map(Into::into)
            .or_else(|| std::env::var_os("KUBECONFIG"))
            .unwrap_or_default();
        // kube would read a file of any size.
        let is_large = |path: &PathBuf| path.metadata().is_ok_and(|found| found.len() > 16 << 20);
        if let Some(path) = std::env::split_paths(&listed).find(is_large) {
            let message = format!("the kubeconfig {} is over the limit of 16MiB", path.display());
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        Ok(file.map_or_else(Kubeconfig::read, Kubeconfig::read_from))
    })
    .await?;
    let (config, context) = match found {
        Ok(found) => {
            let context = context.or_else(|| found.current_context.clone());
            let options = KubeConfigOptions {
                context: context.clone(),
                ..KubeConfigOptions::default()
            };
            (
                Config::from_custom_kubeconfig(found, &options)
                    .await
                    .map_err(|cause| unusable(&cause))?,
                context,
            )
        }
        Err(KubeconfigError::FindPath | KubeconfigError::ReadConfig(..)) if !is_chosen => {
            let neither = Error::new(
                ErrorKind::Unavailable,
                "there is no kubeconfig, and no in-cluster account",
            );
            (
                Config::incluster().map_err(|_| neither.with_fix("set KUBECONFIG, or the setting `kubeconfig`"))?,
                None,
            )
        }
        Err(cause) => return Err(unusable(&cause)),
    };
    let namespace = settings
        .get("namespace")
        .unwrap_or(&config.default_namespace)
        .to_owned();
    if !is_namespace(&namespace) {
        return Err(invalid(
            format!("`{namespace}` cannot name a namespace"),
            "use lower-case letters, digits and `-`",
        ));
    }
    let url = &config.cluster_url;
    let server =
        url.host().unwrap_or_default().to_owned() + &url.port().map(|port| format!(":{port}")).unwrap_or_default();
    // A credential plugin is a program, which kube waits for.
    let client = blocking(move || build(config).map_err(|cause| unusable(&cause))).await?;
    Ok((Api { client, namespace }, server, context))
}

pub(crate) fn is_namespace(name: &str) -> bool {
    (1..=63).contains(&name.len())
        && name
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

fn unusable(cause: &(dyn std::error::Error + 'static)) -> Error {
    if let Some(error) = login_failure(cause) {
        return error;
    }
    // A parser's later lines quote the file, with its tokens.
    let (whole, inner) = (cause.to_string(), innermost(cause));
    let mut said = whole.lines().next().unwrap_or_default().to_owned();
    if !whole.contains(&inner) {
        said = format!("{said}: {}", inner.lines().next().unwrap_or_default());
    }
    Error::new(ErrorKind::Unavailable, format!("the kubeconfig cannot be used: {said}"))
        .with_fix("check it with `kubectl config view`")
}

/// kube's own connector lets a small write wait for the last one's acknowledgement, which adds 40 ms to a call.
fn build(mut config: Config) -> kube::Result<Client> {
    if config.proxy_url.is_some() {
        (config.default_retry, config.read_timeout) = (false, None);
        return Client::try_from(config);
    }
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(CONNECT_WITHIN));
    // Fails only if the program has chosen already.
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    let pool = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(KEEP_IDLE_FOR)
        .build(config.rustls_https_connector_with_connector(connector)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool);
    Ok(Client::new(service, config.default_namespace))
}
