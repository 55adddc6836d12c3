//! Groups: sandboxes that reach each other by host name.

use futures_util::future;

use crate::{Backend, Capability, Error, ErrorKind, Filter, Result, SandboxId, SandboxInfo};

/// The limit of a DNS label, and of a label's value on Kubernetes.
const MAX_NAME_LENGTH: usize = 63;
/// The name under which a sandbox reaches the host's 127.0.0.1.
pub const HOST_ALIAS: &str = "host.sandkit.internal";
/// Every sandbox has these names for itself.
pub const RESERVED_HOSTNAMES: [&str; 2] = ["localhost", "sandbox"];

/// The sandboxes that were spawned with one [`Spec::group`](crate::Spec::group).
///
/// A group exists while it has a member. Dropping this handle ends nothing.
///
/// ```no_run
/// # use sandkit_core::*;
/// # async fn example(backend: Backend) -> Result<()> {
/// let db = backend.spawn(Spec::new().group("shop").hostname("db")).await?;
/// let app = backend.spawn(Spec::new().group("shop").hostname("app")).await?;
/// app.exec(Command::shell("psql -h db -c 'select 1'")).await?;
/// backend.group("shop").teardown().await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone)]
pub struct Group {
    backend: Backend,
    name: String,
}

impl Backend {
    /// A handle on the members of the group `name` that this backend runs. With `auto`, that is every local backend.
    pub fn group(&self, name: impl Into<String>) -> Group {
        Group {
            backend: self.clone(),
            name: name.into(),
        }
    }
}

impl Group {
    /// The group's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Lists the running members.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a name that no group can have, and
    /// [`Unsupported`](ErrorKind::Unsupported) without [`Capability::Groups`].
    pub async fn members(&self) -> Result<Vec<SandboxInfo>> {
        validate_group_name(&self.name)
            .and_then(|()| self.backend.capabilities().require(Capability::Groups, "`group`"))
            .map_err(|error| error.during(self.backend.name(), "group"))?;
        self.backend.list(Filter::all().group(&self.name)).await
    }

    /// Tears every member down, and returns the members' ids.
    ///
    /// # Errors
    ///
    /// Those of [`members`](Self::members). If a teardown fails, the others still run, and the first error is returned.
    pub async fn teardown(&self) -> Result<Vec<SandboxId>> {
        let members = self.members().await?;
        let teardowns = members.into_iter().map(|member| self.tear_down_member(member.id));
        future::join_all(teardowns).await.into_iter().collect()
    }

    async fn tear_down_member(&self, id: SandboxId) -> Result<SandboxId> {
        match self.backend.connect(&id).await {
            Ok(member) => member.teardown().await?,
            Err(error) if error.kind() == ErrorKind::Gone => {}
            Err(error) => return Err(error),
        }
        Ok(id)
    }
}

pub(crate) fn validate_group_name(name: &str) -> Result<()> {
    if is_name_made_of(name, MAX_NAME_LENGTH, |c| {
        c.is_ascii_alphanumeric() || "-_.".contains(c)
    }) {
        return Ok(());
    }
    let fix = format!("use up to {MAX_NAME_LENGTH} letters and digits, with `-`, `_` or `.` between them");
    Err(Error::invalid(format!("{name:?} cannot be the name of a group")).with_fix(fix))
}

/// Fails unless a member can have the host name `name`.
pub fn validate_hostname(name: &str) -> Result<()> {
    if RESERVED_HOSTNAMES.contains(&name) {
        let message = format!("`{name}` cannot be a member's host name, since every sandbox has it for itself");
        return Err(Error::invalid(message).with_fix("choose another, such as `app`"));
    }
    if is_valid_hostname(name) {
        return Ok(());
    }
    let fix = format!(
        "use up to {MAX_NAME_LENGTH} lower-case letters and digits, with `-` or `_` between them, and not just a number"
    );
    Err(Error::invalid(format!("{name:?} cannot be a member's host name")).with_fix(fix))
}

/// Checks one entry of [`Spec::peers`](crate::Spec::peers).
pub(crate) fn validate_peer(name: &str, hostname: &str) -> Result<()> {
    validate_peer_name(name)?;
    if hostname == HOST_ALIAS {
        Ok(())
    } else {
        validate_hostname(hostname)
    }
}

/// Fails unless a sandbox can look `name` up.
pub fn validate_peer_name(name: &str) -> Result<()> {
    if name
        .split('.')
        .all(|label| is_name_made_of(label, MAX_NAME_LENGTH, is_hostname_character))
    {
        return Ok(());
    }
    let fix = "use lower-case letters and digits, with `-`, `_` or `.` between them";
    Err(Error::invalid(format!("{name:?} cannot be the name of a peer")).with_fix(fix))
}

/// The error for a spawn whose host name is that of a running member.
pub fn hostname_taken(group: &str, hostname: &str) -> Error {
    let message = format!("the group `{group}` has a member named `{hostname}`");
    Error::new(ErrorKind::AlreadyExists, message).with_fix("choose another host name, or tear that member down")
}

/// Whether a member can have the host name `name`.
pub fn is_valid_hostname(name: &str) -> bool {
    // The C library reads `7` and `0x7f` as IP addresses, and never looks them up.
    let is_number = match name.strip_prefix("0x") {
        Some(digits) => digits.chars().all(|c| c.is_ascii_hexdigit()),
        None => name.chars().all(|c| c.is_ascii_digit()),
    };
    !is_number && is_name_made_of(name, MAX_NAME_LENGTH, is_hostname_character)
}

fn is_hostname_character(character: char) -> bool {
    character.is_ascii_lowercase() || character.is_ascii_digit() || "-_".contains(character)
}

pub(crate) fn is_name_made_of(name: &str, max_length: usize, is_allowed: impl Fn(char) -> bool) -> bool {
    name.len() <= max_length
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.ends_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(is_allowed)
}

#[cfg(test)]
mod tests {
    use crate::{Network, Spec};

    #[test]
    fn names_that_no_backend_could_use_are_refused() {
        let member = |group: &str, hostname: &str| Spec::new().group(group).hostname(hostname).validate();
        assert!(member("Shop_1.a-b", "my_db-2").is_ok());
        for group in ["", "..", "a/b", "a@b", "-a", "a ", "é", &"a".repeat(64)] {
            assert!(member(group, "db").is_err(), "{group:?}");
        }
        for hostname in ["", "DB", "a.b", "a/b", "db-", "7", "0x7f", "localhost", "sandbox"] {
            assert!(member("shop", hostname).is_err(), "{hostname:?}");
        }
    }

    #[test]
    fn a_host_name_needs_a_group_and_a_group_needs_the_proxy() {
        assert!(Spec::new().hostname("db").validate().is_err());
        assert!(Spec::new().group("shop").network(Network::Direct).validate().is_err());
    }
}
