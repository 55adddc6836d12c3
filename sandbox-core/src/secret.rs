//! Credentials that a sandbox uses and never sees.

use std::sync::Arc;
use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::driver::SecretRequest;
use crate::serialized::text_or_table;
use crate::shell::is_variable_name;
use crate::{Capability, Destination, Error, ErrorKind, Result, Sandbox};

const MAX_VALUE_BYTES: usize = 16 * 1024;

/// A credential for one host. The sandbox's variable of that name holds a placeholder. The egress proxy replaces the
/// placeholder with the value in the headers of HTTPS requests to that host.
///
/// The value stays in this process's memory. A secret prints and parses as `NAME@HOST`, without the value.
/// A host that echoes headers back reveals the value to the sandbox.
///
/// serde never writes the value either. It writes `NAME@HOST`, or a table of `name`, `host`,
/// [`only_in`](Self::only_in) and [`trusting`](Self::trusting) if the secret has one of the last two.
///
/// ```
/// # use sandkit_core::{Secret, Spec};
/// let token = Secret::new("TOKEN", "api.example.com", "the value").only_in("Authorization");
/// let spec = Spec::new().allow("api.example.com").secret(token);
/// ```
#[derive(Clone)]
pub struct Secret {
    name: String,
    host: String,
    value: Option<Arc<str>>,
    ca_certificates: Option<Arc<str>>,
    headers: Vec<String>,
}

impl Secret {
    /// Makes a secret. `host` is one name or address, with an optional `:PORT`, and the sandbox's network must allow it
    /// too.
    pub fn new(name: impl Into<String>, host: impl AsRef<str>, value: impl AsRef<str>) -> Self {
        Self::declared(name.into(), host.as_ref()).with_value(value)
    }

    fn declared(name: String, host: &str) -> Self {
        Self {
            name,
            host: host.trim().to_lowercase(),
            value: None,
            ca_certificates: None,
            headers: Vec::new(),
        }
    }

    /// Reads the value from this process's environment variable of the same name.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the variable is not set, or is not Unicode.
    pub fn read_from_env(self) -> Result<Self> {
        let value = std::env::var(&self.name).map_err(|_| {
            Error::invalid(format!(
                "the secret {self} needs the variable {}, which is not set to text",
                self.name
            ))
            .with_fix(format!("export {}", self.name))
        })?;
        Ok(self.with_value(value))
    }

    /// Sets the value, as a secret that was parsed or loaded needs. Its restrictions stay.
    #[must_use]
    pub fn with_value(self, value: impl AsRef<str>) -> Self {
        Self {
            value: Some(value.as_ref().into()),
            ..self
        }
    }

    /// Verifies the host against these PEM-encoded CA certificates, in place of this machine's.
    #[must_use]
    pub fn trusting(self, certificates: impl AsRef<str>) -> Self {
        Self {
            ca_certificates: Some(certificates.as_ref().into()),
            ..self
        }
    }

    /// Restricts the value to `header`, and to the headers from other calls of this method. By default the proxy fills
    /// in any header, except a few that servers are known to echo, such as `Origin`.
    #[must_use]
    pub fn only_in(mut self, header: impl AsRef<str>) -> Self {
        self.headers.push(header.as_ref().trim().to_lowercase());
        self
    }

    /// The headers that [`only_in`](Self::only_in) added, in lower case.
    pub fn headers(&self) -> &[String] {
        &self.headers
    }

    /// The name of the variable that holds the placeholder.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The host that receives the value.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The text that the sandbox sees in place of the value.
    pub fn placeholder(&self) -> String {
        format!("sandkit-secret-{}-placeholder", self.name)
    }

    /// The value, for a backend's proxy. A secret that was parsed, or that came from [`Sandbox::info`], has none.
    pub fn reveal(&self) -> Option<&str> {
        self.value.as_deref()
    }

    /// The CA certificates that [`trusting`](Self::trusting) set.
    pub fn authorities(&self) -> Option<&str> {
        self.ca_certificates.as_deref()
    }

    /// Whether both secrets have the same name and host.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.name == other.name && self.host == other.host
    }

    pub(crate) fn without_value(&self) -> Self {
        Self::declared(self.name.clone(), &self.host)
    }

    /// The errors quote only text that is known to be a name or a host, because other text may be a misplaced value.
    pub(crate) fn validate(&self) -> Result<()> {
        let is_host = self
            .host
            .parse::<Destination>()
            .is_ok_and(|destination| !destination.host.contains(['*', '/']));
        if !is_variable_name(&self.name) || !is_host {
            return Err(
                Error::invalid("a secret is the name of a variable and one host, with no wildcard or block")
                    .with_fix("write it as in TOKEN@api.example.com, and put the value in the variable"),
            );
        }
        match self.reveal() {
            Some(value) if !(1..=MAX_VALUE_BYTES).contains(&value.len()) || value.contains(char::is_control) => {
                Err(Error::invalid(format!(
                    "the value of {self} must be 1 to {MAX_VALUE_BYTES} bytes on one line"
                )))
            }
            _ => Ok(()),
        }
    }

    /// Adds this secret to `secrets`, in place of any with the same name and host.
    pub(crate) fn replace_or_add_to(self, secrets: &mut Vec<Self>) {
        secrets.retain(|other| !other.is_same_as(&self));
        secrets.push(self);
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.host)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Secret({self})")
    }
}

/// Reads `NAME@HOST`.
impl FromStr for Secret {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, host) = text.split_once('@').unwrap_or_default();
        let secret = Self::declared(name.trim().to_owned(), host);
        secret.validate().map(|()| secret)
    }
}

impl TryFrom<String> for Secret {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Secret> for String {
    fn from(secret: Secret) -> Self {
        secret.to_string()
    }
}

/// A secret with restrictions, as a spec file gives it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SecretTable {
    name: String,
    host: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    only_in: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trusting: Option<String>,
}

impl TryFrom<SecretTable> for Secret {
    type Error = Error;

    fn try_from(table: SecretTable) -> Result<Self> {
        let mut secret = Self::declared(table.name, &table.host);
        secret.validate()?;
        // An empty list reads as "in no header", and would allow every header.
        if table.only_in.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::invalid(format!("`only_in` of {secret} names no header"))
                .with_fix("name a header, or leave `only_in` out"));
        }
        secret.ca_certificates = table.trusting.map(Into::into);
        Ok(table.only_in.into_iter().flatten().fold(secret, Self::only_in))
    }
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self {
            name,
            host,
            value: _,
            ca_certificates,
            headers,
        } = self;
        if headers.is_empty() && ca_certificates.is_none() {
            return serializer.collect_str(self);
        }
        let table = SecretTable {
            name: name.clone(),
            host: host.clone(),
            only_in: (!headers.is_empty()).then(|| headers.clone()),
            trusting: ca_certificates.as_deref().map(Into::into),
        };
        table.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        text_or_table::<_, SecretTable, _>(deserializer, "NAME@HOST, or a table with `name` and `host`")
    }
}

impl Sandbox {
    /// Gives this client the value of a secret that the sandbox was spawned with. Use it to rotate the value, or after
    /// a `connect` or a restore, which bring no values.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if the sandbox has no such secret, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if `secret` has no value.
    pub async fn supply_secret(&self, secret: Secret) -> Result<()> {
        self.call("supply_secret", async {
            self.capabilities().require(Capability::Secrets, "`secret`")?;
            secret.validate()?;
            if secret.reveal().is_none() {
                return Err(Error::invalid(format!("{secret} has no value")).with_fix("use `read_from_env` or `new`"));
            }
            let declared_secrets = &self.initial_info().secrets;
            if !declared_secrets.iter().any(|declared| declared.is_same_as(&secret)) {
                return Err(
                    Error::new(ErrorKind::NotFound, format!("the sandbox has no secret {secret}"))
                        .with_fix("give it when the sandbox is created"),
                );
            }
            self.driver().supply_secret(SecretRequest::new(secret.clone())).await?;
            secret.replace_or_add_to(&mut self.supplied_secrets());
            Ok(())
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Spec;

    #[test]
    fn the_value_is_never_shown() {
        let secret = Secret::new("TOKEN", " API.example.com", "hunter2");
        let shown = [
            format!("{secret} {:?}", Spec::new().secret(secret.clone())),
            serde_json::to_string(&secret).unwrap(),
        ];
        assert!(
            shown
                .iter()
                .all(|text| text.contains("TOKEN@api.example.com") && !text.contains("hunter2"))
        );
        let refusals = [
            "TOKEN=hunter2@example.com".parse::<Secret>().unwrap_err(),
            Secret::new("TOKEN", "example.com", "hunter2\n").validate().unwrap_err(),
        ];
        assert!(refusals.iter().all(|error| !error.to_string().contains("hunter2")));
    }

    #[test]
    fn it_is_for_one_host() {
        for text in [
            "",
            "A",
            "A@",
            "@a.com",
            "1A@a.com",
            "A@*.a.com",
            "A@10.0.0.0/8",
            "A@https://a.com",
        ] {
            assert!(text.parse::<Secret>().is_err(), "{text}");
        }
    }
}
