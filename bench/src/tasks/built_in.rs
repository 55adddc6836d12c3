//! The tasks that come with sandkit, and the files that they upload.

use std::io::{self, Cursor, Write};
use std::path::Path;
use std::sync::Arc;

use sandkit_core::Result;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::Task;
use crate::{in_scratch, invalid};

macro_rules! embedded {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../../tasks/", $name)))),+] };
}

const TASKS: [(&str, &str); 7] = embedded![
    "repair.toml",
    "web_app.toml",
    "data_job.toml",
    "rollouts.toml",
    "hung_command.toml",
    "missing_dependency.toml",
    "dead_preview.toml"
];
const FILES: [(&str, &str); 4] = embedded!["repo/sales.py", "repo/test_sales.py", "repo/app.py", "repo/report.py"];
const WHEEL: &str = "tally-1.0-py3-none-any.whl";
const WHEEL_FILES: [(&str, &str); 4] = [
    ("tally.py", include_str!("../../tasks/index/tally.py")),
    (
        "tally-1.0.dist-info/METADATA",
        "Metadata-Version: 2.1\nName: tally\nVersion: 1.0\n",
    ),
    (
        "tally-1.0.dist-info/WHEEL",
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    ),
    ("tally-1.0.dist-info/RECORD", "tally.py,,\n"),
];
/// The index is a folder in the sandbox, so that a backend with no way to this host does the same work.
const INSTALL: &str = r#"exec python3 -m pip install --quiet --no-cache-dir --disable-pip-version-check \
  --index-url "file://$PWD/index" --target deps --requirement requirements.txt"#;
const SALES: usize = 100_000;

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    TASKS.into_iter().map(|(file, _)| file.trim_end_matches(".toml"))
}

impl Task {
    /// One of `repair`, `web_app`, `data_job`, `rollouts`, `hung_command`, `missing_dependency` and `dead_preview`.
    pub fn built_in(name: &str) -> Result<Self> {
        let Some((_, (_, text))) = names().zip(TASKS).find(|(known, _)| *known == name) else {
            let known = names().collect::<Vec<_>>().join(", ");
            return Err(
                invalid(format!("there is no task {name:?}")).with_fix(format!("name a TOML file, or one of {known}"))
            );
        };
        let scratch = tempfile::tempdir()
            .and_then(|folder| write_files(folder.path()).map(|()| folder))
            .map_err(in_scratch)?;
        let mut task = Self::parse(text, name, scratch.path()).map_err(invalid)?;
        task.scratch = Some(Arc::new(scratch));
        Ok(task)
    }
}

fn write_files(folder: &Path) -> io::Result<()> {
    let mut wheel = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, text) in WHEEL_FILES {
        wheel.start_file(name, SimpleFileOptions::default())?;
        wheel.write_all(text.as_bytes())?;
    }
    let sale = |row: usize| format!("{},{}\n", ["north", "east", "south", "west"][row % 4], row % 100);
    let made = [
        (format!("repo/index/tally/{WHEEL}"), wheel.finish()?.into_inner()),
        (
            "repo/index/tally/index.html".into(),
            format!("<!DOCTYPE html><a href='{WHEEL}'>{WHEEL}</a>").into(),
        ),
        ("repo/requirements.txt".into(), "tally==1.0\n".into()),
        ("repo/install".into(), INSTALL.into()),
        ("sales.csv".into(), (0..SALES).map(sale).collect::<String>().into()),
    ];
    std::fs::create_dir_all(folder.join("repo/index/tally"))?;
    let embedded = FILES.map(|(name, text)| (name.to_owned(), text.into()));
    made.into_iter()
        .chain(embedded)
        .try_for_each(|(name, content)| std::fs::write(folder.join(name), content))
}
