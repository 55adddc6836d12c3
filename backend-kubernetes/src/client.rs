//! Finds the cluster as `kubectl` does, and builds a client for it.

use std::ffi::OsStr;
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

use crate::api::Api;
use crate::api_error::{as_credential_error, root_cause};
use crate::names::is_valid_namespace;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Shorter than it takes to notice a stalled stream, so that a reconnect gets no pooled connection that stalled too.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_KUBECONFIG_BYTES: u64 = 16 << 20;

pub(crate) struct ClusterConnection {
    pub(crate) api: Api,
    /// The API server's `HOST[:PORT]`.
    pub(crate) server: String,
    /// The kubeconfig's context. An in-cluster service account has none.
    pub(crate) context: Option<String>,
}

pub(crate) async fn connect(settings: &Settings) -> Result<ClusterConnection> {
    let (config, context) = load_config(settings).await?;
    let namespace = settings
        .get("namespace")
        .unwrap_or(&config.default_namespace)
        .to_owned();
    if !is_valid_namespace(&namespace) {
        return Err(invalid(
            format!("`{namespace}` cannot name a namespace"),
            "use lower-case letters, digits and `-`",
        ));
    }
    let host = config.cluster_url.host().unwrap_or_default();
    let server = match config.cluster_url.port() {
        Some(port) => format!("{host}:{port}"),
        None => host.to_owned(),
    };
    // kube may run a credential plugin here, and blocks until that program ends.
    let client = blocking(move || build_client(config).map_err(|cause| kubeconfig_error(&cause))).await?;
    Ok(ClusterConnection {
        api: Api { client, namespace },
        server,
        context,
    })
}

/// Returns the configuration and the name of its context.
///
/// Falls back to the in-cluster service account only if the user has not pointed at a kubeconfig.
async fn load_config(settings: &Settings) -> Result<(Config, Option<String>)> {
    let path = settings.get("kubeconfig").map(str::to_owned);
    let context = settings.get("context").map(str::to_owned);
    let paths_from_env = std::env::var_os("KUBECONFIG");
    let requires_kubeconfig = path.is_some() || context.is_some() || paths_from_env.is_some();
    let kubeconfig = blocking(move || match path {
        Some(path) => {
            check_sizes(path.as_ref())?;
            Ok(Kubeconfig::read_from(path))
        }
        None => {
            check_sizes(&paths_from_env.unwrap_or_default())?;
            Ok(Kubeconfig::read())
        }
    })
    .await?;
    match kubeconfig {
        Ok(kubeconfig) => {
            let options = KubeConfigOptions {
                context: context.or_else(|| kubeconfig.current_context.clone()),
                ..KubeConfigOptions::default()
            };
            let config = Config::from_custom_kubeconfig(kubeconfig, &options).await;
            Ok((config.map_err(|cause| kubeconfig_error(&cause))?, options.context))
        }
        Err(KubeconfigError::FindPath | KubeconfigError::ReadConfig(..)) if !requires_kubeconfig => {
            let config = Config::incluster().map_err(|_| {
                Error::new(
                    ErrorKind::Unavailable,
                    "there is no kubeconfig, and no in-cluster account",
                )
                .with_fix("set KUBECONFIG, or the setting `kubeconfig`")
            })?;
            Ok((config, None))
        }
        Err(cause) => Err(kubeconfig_error(&cause)),
    }
}

/// Refuses a huge file in a list of paths such as `KUBECONFIG`, because kube would read a file of any size.
fn check_sizes(paths: &OsStr) -> Result<()> {
    for path in std::env::split_paths(paths) {
        if path
            .metadata()
            .is_ok_and(|metadata| metadata.len() > MAX_KUBECONFIG_BYTES)
        {
            let message = format!("the kubeconfig {} is over the limit of 16MiB", path.display());
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
    }
    Ok(())
}

fn kubeconfig_error(cause: &(dyn std::error::Error + 'static)) -> Error {
    if let Some(error) = as_credential_error(cause) {
        return error;
    }
    // Only first lines are shown, because a parser's later lines quote the file with its tokens.
    let first_line = |text: &str| text.lines().next().unwrap_or_default().to_owned();
    let outer = cause.to_string();
    let inner = root_cause(cause);
    let detail = if outer.contains(&inner) {
        first_line(&outer)
    } else {
        format!("{}: {}", first_line(&outer), first_line(&inner))
    };
    Error::new(
        ErrorKind::Unavailable,
        format!("the kubeconfig cannot be used: {detail}"),
    )
    .with_fix("check it with `kubectl config view`")
}

/// Builds a client with `TCP_NODELAY`. kube's own connector leaves Nagle's algorithm on, which adds 40 ms to a call.
fn build_client(mut config: Config) -> kube::Result<Client> {
    // Only kube's own connector can go through a proxy.
    if config.proxy_url.is_some() {
        config.default_retry = false;
        config.read_timeout = None;
        return Client::try_from(config);
    }
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    // Fails only if the program has already chosen a rustls provider.
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    let pool = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(POOL_IDLE_TIMEOUT)
        .build(config.rustls_https_connector_with_connector(connector)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(pool);
    Ok(Client::new(service, config.default_namespace))
}
