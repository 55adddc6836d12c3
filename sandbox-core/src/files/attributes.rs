//! Reads and sets files' extended attributes.

use std::collections::BTreeMap;

use super::Files;
use crate::driver::{AttributesRequest, SetAttributeRequest};
use crate::{Capability, Error, GuestPath, Result};

/// Linux's `XATTR_NAME_MAX`.
const MAX_NAME_BYTES: usize = 255;
/// Linux's `XATTR_SIZE_MAX`.
const MAX_VALUE_BYTES: usize = 64 * 1024;

impl Files {
    /// Reads the extended attributes whose names start with `user.`, of a file or a folder. Links are followed.
    pub async fn attributes(&self, path: impl Into<GuestPath>) -> Result<BTreeMap<String, Vec<u8>>> {
        self.call("attributes", path.into(), async |at| {
            self.sandbox
                .capabilities()
                .require(Capability::Attributes, "`attributes`")?;
            Ok(self.driver().attributes(AttributesRequest::new(at)).await?.values)
        })
        .await
    }

    /// Sets an extended attribute. `name` must start with `user.`. A file system may allow as little as 4 KiB for all
    /// of a file's attributes.
    pub async fn set_attribute(&self, path: impl Into<GuestPath>, name: &str, value: impl AsRef<[u8]>) -> Result<()> {
        self.change_attribute("set_attribute", path.into(), name, Some(value.as_ref().to_vec()))
            .await
    }

    /// Removes an extended attribute. A missing attribute is a success.
    pub async fn remove_attribute(&self, path: impl Into<GuestPath>, name: &str) -> Result<()> {
        self.change_attribute("remove_attribute", path.into(), name, None).await
    }

    async fn change_attribute(
        &self,
        operation: &'static str,
        path: GuestPath,
        name: &str,
        value: Option<Vec<u8>>,
    ) -> Result<()> {
        self.call(operation, path, async |at| {
            self.sandbox
                .capabilities()
                .require(Capability::Attributes, &format!("`{operation}`"))?;
            if name.strip_prefix("user.").is_none_or(str::is_empty)
                || name.len() > MAX_NAME_BYTES
                || name.contains('\0')
            {
                return Err(Error::invalid(format!(
                    "{name:?} is not `user.` and a name, in at most {MAX_NAME_BYTES} bytes"
                )));
            }
            if value.as_ref().is_some_and(|value| value.len() > MAX_VALUE_BYTES) {
                return Err(Error::invalid("an attribute holds at most 64KiB"));
            }
            self.driver()
                .set_attribute(SetAttributeRequest::new(at, name.to_owned(), value))
                .await
                .map(drop)
        })
        .await
    }
}
