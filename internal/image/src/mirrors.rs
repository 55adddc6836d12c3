//! The registry mirrors that `SANDKIT_REGISTRY_MIRRORS` names.
//!
//! An image at a mirror is a reference like any other, so it is pulled with the mirror's login and never the origin's.

use oci_client::Reference;
use reqwest::Url;
use sandkit_core::{Error, ErrorKind, Result};

use crate::reference::{self, DEFAULT_REGISTRY};
use crate::source::RegistryImage;

pub(crate) const VARIABLE: &str = "SANDKIT_REGISTRY_MIRRORS";
const FIX: &str = "write [REGISTRY=]URL for each mirror, with commas between, as in \
    https://mirror.example,registry.example=https://mirror.example/team";

/// One entry of the variable.
struct Mirror {
    /// The registry whose images the mirror has.
    origin: String,
    scheme: Option<&'static str>,
    /// The mirror's host and port.
    address: String,
    /// What the mirror puts in front of each repository's name. It is empty, or ends with a slash.
    prefix: String,
}

impl RegistryImage {
    /// The same image at each mirror of its registry, in the order in which to try them.
    pub fn at_mirrors(&self) -> Result<Vec<Self>> {
        let setting = std::env::var_os(VARIABLE).unwrap_or_default();
        self.at_mirrors_in(&setting.to_string_lossy())
    }

    fn at_mirrors_in(&self, setting: &str) -> Result<Vec<Self>> {
        let entries = setting.split(',').map(str::trim).filter(|entry| !entry.is_empty());
        let mut images = Vec::new();
        for (number, entry) in (1..).zip(entries) {
            // The entry is not quoted, because it may hold a password.
            let mirror = Mirror::parse(entry).map_err(|why| {
                Error::new(ErrorKind::InvalidInput, format!("entry {number} of {VARIABLE} {why}")).with_fix(FIX)
            })?;
            if mirror.origin == self.reference.registry() {
                images.push(mirror.locate(self));
            }
        }
        Ok(images)
    }
}

impl Mirror {
    fn parse(entry: &str) -> Result<Self, &'static str> {
        if entry.contains('@') {
            return Err("holds a login, which belongs in `docker login`");
        }
        let (origin, location) = entry.split_once('=').unwrap_or((DEFAULT_REGISTRY, entry));
        let (scheme, location) = match location.split_once("://") {
            None => (None, location),
            Some(("https", rest)) => (Some("https"), rest),
            Some(("http", rest)) => (Some("http"), rest),
            Some(_) => return Err("is neither HTTPS nor HTTP"),
        };
        let url = Url::parse(&format!("{}://{location}", scheme.unwrap_or("https"))).map_err(|_| "has no valid URL")?;
        let prefix: String = url
            .path()
            .split('/')
            .filter(|part| !part.is_empty())
            .map(|part| format!("{part}/"))
            .collect();
        let has_valid_path = reference::parse(&format!("localhost/{prefix}name")).is_ok();
        if !has_valid_path || url.query().is_some() || url.fragment().is_some() {
            return Err("has a path that cannot start a repository's name");
        }
        let mut address = url.authority().to_owned();
        // Docker would take a bare word for a user of Docker Hub.
        if !address.contains(['.', ':']) {
            address += if scheme == Some("http") { ":80" } else { ":443" };
        }
        Ok(Self {
            origin: registry_name(origin).ok_or("has no registry's host before its `=`")?,
            scheme,
            address,
            prefix,
        })
    }

    fn locate(&self, image: &RegistryImage) -> RegistryImage {
        let registry = self.address.clone();
        let repository = format!("{}{}", self.prefix, image.reference.repository());
        let version = image.digest_or_tag().to_owned();
        let reference = if image.is_pinned() {
            Reference::with_digest(registry, repository, version)
        } else {
            Reference::with_tag(registry, repository, version)
        };
        RegistryImage {
            name: image.name.clone(),
            reference,
            scheme: self.scheme,
        }
    }
}

/// The registry `host` as a parsed reference names it.
fn registry_name(host: &str) -> Option<String> {
    let parsed = reference::parse(&format!("{host}/team/app")).ok()?;
    (parsed.repository() == "team/app").then(|| parsed.registry().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mirrored(name: &str, setting: &str) -> Result<Vec<String>> {
        let image = RegistryImage {
            name: name.to_owned(),
            reference: reference::parse(name).unwrap(),
            scheme: None,
        };
        let images = image.at_mirrors_in(setting)?;
        Ok(images.iter().map(RegistryImage::full_name).collect())
    }

    #[test]
    fn an_entry_with_no_registry_mirrors_the_default_one() {
        let setting = "https://a.example/, b.example=http://cache/b, c.example:5000/hub";
        let expected = ["a.example/library/python:3", "c.example:5000/hub/library/python:3"];
        assert_eq!(mirrored("python:3", setting).unwrap(), expected);
        assert_eq!(mirrored("b.example/app", setting).unwrap(), ["cache:80/b/app:latest"]);
        assert!(mirrored("c.example/app", setting).unwrap().is_empty());
    }

    #[test]
    fn a_malformed_entry_is_refused_and_not_quoted() {
        for (entry, cause) in [
            ("https://me:secret@a.example", "holds a login"),
            ("ftp://a.example", "neither HTTPS"),
            ("b.example=", "no valid URL"),
            ("a.example/Upper", "has a path"),
            ("hub=a.example", "no registry's host"),
            ("b.example/team=a.example", "no registry's host"),
        ] {
            let said = mirrored("python", entry).unwrap_err().to_string();
            assert!(said.contains(cause) && !said.contains("secret"), "{entry}: {said}");
        }
    }
}
