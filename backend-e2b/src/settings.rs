//! E2B's variables, and the backend's own settings.

use std::collections::BTreeMap;
use std::time::Duration;

use reqwest::Url;
use sandkit_core::driver::Settings;
use sandkit_core::{Error, ErrorKind, Result, parse_duration};
use sandkit_e2b_protocol::ENVD_PORT;

const USUAL_DOMAIN: &str = "e2b.app";
/// Where one host serves every sandbox, so that they share connections.
const OWN_DOMAINS: [&str; 3] = ["e2b.app", "e2b.dev", "e2b.pro"];

pub(crate) struct Config {
    pub(crate) key: String,
    pub(crate) api_url: String,
    domain: String,
    sandbox_url: Option<String>,
    /// For a spec with no image.
    pub(crate) template: String,
    templates: BTreeMap<String, String>,
    pub(crate) lease: Duration,
    /// For an ordinary call.
    pub(crate) deadline: Duration,
    pub(crate) has_public_ports: bool,
}

fn invalid(message: String, fix: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, message).with_fix(fix)
}

impl Config {
    pub(crate) fn read(settings: &Settings, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let variable =
            |name: &str| variable(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty());
        let url = |name: &str, text: String| match Url::parse(&text) {
            Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(text.trim_end_matches('/').to_owned()),
            _ => Err(Error::new(ErrorKind::Unavailable, format!("{name} does not make a URL"))
                .with_fix("write E2B_API_URL=http://127.0.0.1:3000, or E2B_DOMAIN=e2b.app")),
        };
        let duration = |key: &str, usual: u64, least: u64| {
            let chosen = settings.get(key).map_or(Ok(Duration::from_secs(usual)), parse_duration)?;
            let is_fit = (Duration::from_secs(least)..=Duration::from_secs(3600)).contains(&chosen);
            if is_fit { Ok(chosen) } else { Err(invalid(format!("`{key}` is from {least}s to 1h"), "leave it out")) }
        };
        let mapping = |pair: &str| {
            let named = pair.rsplit_once('=').filter(|(image, template)| !image.is_empty() && !template.is_empty());
            named.map(|(image, template)| (image.trim().to_owned(), template.trim().to_owned())).ok_or_else(|| {
                invalid(
                    format!("`{pair}` does not map an image to a template"),
                    "write templates=IMAGE=TEMPLATE,IMAGE=TEMPLATE",
                )
            })
        };
        let domain = variable("E2B_DOMAIN").unwrap_or_else(|| USUAL_DOMAIN.into());
        Ok(Self {
            template: settings.get("template").unwrap_or("base").to_owned(),
            templates: settings
                .get("templates")
                .iter()
                .flat_map(|list| list.split(','))
                .map(mapping)
                .collect::<Result<_>>()?,
            lease: duration("lease", 60, 3)?,
            deadline: duration("timeout", 30, 1)?,
            has_public_ports: match settings.get("ports") {
                None | Some("private") => false,
                Some("public") => true,
                Some(other) => return Err(invalid(format!("`ports` cannot be `{other}`"), "use private or public")),
            },
            key: variable("E2B_API_KEY").ok_or_else(|| {
                Error::new(ErrorKind::Unavailable, "E2B_API_KEY is not set")
                    .with_fix("set it to your team's key, or set the variables that `sandkit serve` prints")
            })?,
            api_url: match variable("E2B_API_URL") {
                Some(text) => url("E2B_API_URL", text)?,
                None => url("E2B_DOMAIN", format!("https://api.{domain}"))?,
            },
            sandbox_url: variable("E2B_SANDBOX_URL").map(|text| url("E2B_SANDBOX_URL", text)).transpose()?,
            domain,
        })
    }

    /// For a call that starts, stops or saves a machine.
    pub(crate) fn long_deadline(&self) -> Duration {
        self.deadline * 10
    }

    /// How often envd should break a stream's silence.
    pub(crate) fn keepalive(&self) -> Duration {
        Duration::from_secs((self.deadline * 2).as_secs().min(50))
    }

    pub(crate) fn is_hosted_by_e2b(&self) -> bool {
        OWN_DOMAINS.iter().any(|domain| self.api_url == format!("https://api.{domain}"))
    }

    pub(crate) fn envd_url(&self, id: &str, own_domain: Option<&str>) -> String {
        match (&self.sandbox_url, own_domain.filter(|domain| !domain.is_empty()).unwrap_or(&self.domain)) {
            (Some(url), _) => url.clone(),
            (None, domain) if OWN_DOMAINS.contains(&domain) => format!("https://sandbox.{domain}"),
            (None, domain) => format!("https://{ENVD_PORT}-{id}.{domain}"),
        }
    }

    /// A template that the settings name also stands for itself.
    pub(crate) fn template_for(&self, image: &str) -> Result<&str> {
        let named = || self.templates.values().chain([&self.template]).find(|template| *template == image);
        self.templates.get(image).or_else(named).map(String::as_str).ok_or_else(|| {
            Error::new(ErrorKind::ImageNotFound, format!("E2B runs templates, and none is set for the image `{image}`"))
                .with_fix(format!("open `e2b?templates={image}=TEMPLATE`, or set the image to `{}`", self.template))
        })
    }
}
