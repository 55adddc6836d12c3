//! Other names for records, such as the id that a gateway's clients know.
//!
//! An alias is the file `aliases-v1/NAME` in the folder of records, with the id of a sandbox on each line.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use sandkit_support::LogFailure;

use super::Records;
use crate::internal::{blocking, escaped};
use crate::{Error, ErrorKind, Result, SandboxId};

const FOLDER: &str = "aliases-v1";
const MAX_ALIAS_LENGTH: usize = 128;

impl Records {
    /// Lets [`find`](Self::find) reach the record of `id` by the name `alias`, for as long as the record is kept. One
    /// alias may stand for several sandboxes in turn. `sandkit log` takes an alias that is all hexadecimal digits.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) unless `alias` is up to 128 letters, digits and `_`. It has no `-`,
    /// which tells it from a sandbox's id.
    pub async fn add_alias(&self, alias: &str, id: &SandboxId) -> Result<()> {
        let path = self.alias_path(alias)?;
        let folder = self.folder.join(FOLDER);
        let line = format!("{id}\n");
        blocking(move || {
            crate::home::create_private_folder(folder)?;
            let file = fs::OpenOptions::new().create(true).append(true).open(&path);
            file.and_then(|mut file| file.write_all(line.as_bytes()))
                .map_err(|cause| Error::io(format_args!("cannot write {}", path.display()), cause))
        })
        .await
    }

    /// The sandboxes that `alias` stands for, oldest first.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if no record has that alias.
    pub async fn find(&self, alias: &str) -> Result<Vec<SandboxId>> {
        let path = self.alias_path(alias)?;
        let records = self.clone();
        let found = blocking(move || match records.recorded_ids(&path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            ids => ids.map_err(|cause| Error::io(format_args!("cannot read {}", path.display()), cause)),
        });
        let ids = found.await?;
        if ids.is_empty() {
            let error = Error::new(ErrorKind::NotFound, format!("there is no record of {alias}"));
            return Err(error.with_fix("check the id; `sandkit log` lists the records"));
        }
        Ok(ids)
    }

    fn alias_path(&self, alias: &str) -> Result<PathBuf> {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '_';
        if !(1..=MAX_ALIAS_LENGTH).contains(&alias.len()) || !alias.chars().all(is_allowed) {
            return Err(Error::invalid(format!(
                "`{}` is not the alias of a record",
                escaped(alias)
            )));
        }
        Ok(self.folder.join(FOLDER).join(alias))
    }

    /// The ids in an alias's file that still have a record. Blocks.
    fn recorded_ids(&self, path: &std::path::Path) -> io::Result<Vec<SandboxId>> {
        let text = fs::read_to_string(path)?;
        let ids = text.lines().filter_map(|line| line.parse().ok());
        Ok(ids.filter(|id| self.path(id).exists()).collect())
    }

    /// How many aliases are stored, including those whose records are gone. Blocks.
    pub(super) fn alias_count(&self) -> usize {
        self.folder.join(FOLDER).read_dir().map_or(0, Iterator::count)
    }

    /// Removes the aliases whose records are all gone. Blocks.
    pub(super) fn prune_aliases(&self) {
        for entry in self.folder.join(FOLDER).read_dir().into_iter().flatten().flatten() {
            // An empty file is an alias that is being added.
            let is_written = entry.metadata().is_ok_and(|metadata| metadata.len() > 0);
            if is_written && self.recorded_ids(&entry.path()).is_ok_and(|ids| ids.is_empty()) {
                fs::remove_file(entry.path()).log_failure("remove the alias of an old record");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_alias_of_version_1_gains_ids_and_goes_with_its_last_record() {
        let folder = tempfile::tempdir().unwrap();
        let records = Records::at(folder.path());
        let ids = ["a", "b"].map(|name| SandboxId::new("test", name).unwrap());
        let alias_file = folder.path().join("aliases-v1/name");
        fs::create_dir(folder.path().join("aliases-v1")).unwrap();
        fs::write(&alias_file, "test-a\n").unwrap();
        ids.iter().for_each(|id| fs::write(records.path(id), "").unwrap());
        records.add_alias("name", &ids[1]).await.unwrap();
        assert_eq!(records.find("name").await.unwrap(), ids);
        assert_eq!(
            records.find("../name").await.unwrap_err().kind(),
            ErrorKind::InvalidInput
        );

        fs::remove_file(records.path(&ids[0])).unwrap();
        records.prune_aliases();
        assert_eq!(records.find("name").await.unwrap(), ids[1..]);
        records.force_delete(&ids[1]).await.unwrap();
        assert_eq!(records.find("name").await.unwrap_err().kind(), ErrorKind::NotFound);
        records.prune().await.unwrap();
        assert!(!alias_file.exists());
    }
}
