//! `log ID --html FILE`: writes a record as a web page.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use sandkit::{Error, Records, Result, SandboxId};

use crate::print;

pub(super) async fn write_page(
    records: &Records,
    id: &SandboxId,
    earlier_ids: &[SandboxId],
    path: &Path,
) -> Result<u8> {
    let page = records.html(id).await?;
    for earlier_id in earlier_ids {
        print::note(format_args!(
            "the page lacks the sandbox's earlier part, whose record is {earlier_id}"
        ));
    }
    if path == Path::new("-") {
        return print::line(page.trim_end());
    }
    // The page holds what the record holds, so a new file is as private as the record.
    let file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(path);
    file.and_then(|mut file| file.write_all(page.as_bytes()))
        .map_err(|cause| Error::io(format_args!("cannot write {}", path.display()), cause))?;
    Ok(0)
}
