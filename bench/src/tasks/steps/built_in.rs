//! The tasks that come with sandkit, and the files that they upload.

use std::io::{self, Cursor, Write};
use std::path::Path;
use std::sync::Arc;

use sandkit_core::Result;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::StepTask;
use crate::{invalid_input, temp_folder_error};

macro_rules! embedded {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../../../tasks/", $name)))),+] };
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
    ("tally.py", include_str!("../../../tasks/index/tally.py")),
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
/// The script `repo/install`. The package index is a folder in the sandbox, so that a backend that cannot reach this
/// host does the same work.
const INSTALL_SCRIPT: &str = r#"exec python3 -m pip install --quiet --no-cache-dir --disable-pip-version-check \
  --index-url "file://$PWD/index" --target deps --requirement requirements.txt"#;
const SALES_ROWS: usize = 100_000;

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    TASKS.into_iter().map(|(file, _)| file.trim_end_matches(".toml"))
}

impl StepTask {
    pub(crate) fn built_in(name: &str) -> Result<Self> {
        let Some((_, text)) = TASKS
            .into_iter()
            .find(|(file, _)| file.strip_suffix(".toml") == Some(name))
        else {
            let known = names().collect::<Vec<_>>().join(", ");
            return Err(invalid_input(format!("there is no task {name:?}"))
                .with_fix(format!("name a folder, a TOML file, or one of {known}")));
        };
        let temp_folder = tempfile::tempdir().map_err(temp_folder_error)?;
        write_files(temp_folder.path()).map_err(temp_folder_error)?;
        let mut task = Self::parse(text, name, temp_folder.path()).map_err(invalid_input)?;
        task.temp_folder = Some(Arc::new(temp_folder));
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
    let generated = [
        (format!("repo/index/tally/{WHEEL}"), wheel.finish()?.into_inner()),
        (
            "repo/index/tally/index.html".into(),
            format!("<!DOCTYPE html><a href='{WHEEL}'>{WHEEL}</a>").into(),
        ),
        ("repo/requirements.txt".into(), "tally==1.0\n".into()),
        ("repo/install".into(), INSTALL_SCRIPT.into()),
        ("sales.csv".into(), (0..SALES_ROWS).map(sale).collect::<String>().into()),
    ];
    std::fs::create_dir_all(folder.join("repo/index/tally"))?;
    let embedded = FILES.map(|(name, text)| (name.to_owned(), text.into()));
    for (name, content) in generated.into_iter().chain(embedded) {
        std::fs::write(folder.join(name), content)?;
    }
    Ok(())
}
