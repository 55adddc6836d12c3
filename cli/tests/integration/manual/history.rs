//! The blocks of the guide to history.

use std::time::{Duration, SystemTime};

use sandkit::record::{RecordFilter, RecordOutcome};
use sandkit::{ByteSize, Command, Records, Spec};

use super::block;
use super::commands::reader;
use crate::common::host;

#[test]
fn history_from_the_command_line() {
    let script = [
        "PATH=$PWD/bin:$PATH".into(),
        block("SANDKIT_RECORD=output sandkit create"),
        block("sandkit log --since yesterday"),
        block("sandkit log fix-tests"),
        "grep -o 'added</span></div><div><code>/workspace/notes.txt' fix-tests.html".into(),
        block("sandkit log --rm fix-tests"),
        "echo left: $(sandkit log --json)".into(),
    ];
    let printed = host(&reader(), &script.join("\n"));
    for part in ["job=nightly", "  | 2 passed", "<code>/workspace/notes.txt", "left: []"] {
        assert!(printed.contains(part), "{part}: {printed}");
    }
}

#[tokio::test]
async fn history_from_a_program() -> Result<(), Box<dyn std::error::Error>> {
    let backend = sandkit::open("virtual").await?;
    let folder = tempfile::tempdir()?;
    let folder = folder.path();

    let records = Records::at(folder.join("records"))
        .keep_output(ByteSize::kib(16))
        .ask_backends(|name| async move { sandkit::open(&name).await });
    let sandbox = backend
        .with_records(&records)
        .spawn(Spec::new().label("job", "nightly"))
        .await?;
    sandbox.exec(Command::shell("echo 1 failed; exit 1")).await?;
    sandbox.teardown().await?;

    let failed = RecordFilter::all()
        .label("job", "nightly")
        .outcome(RecordOutcome::Failed);
    for record in records.search(&failed).await?.records {
        std::fs::write(
            folder.join(format!("{}.html", record.id)),
            records.html(&record.id).await?,
        )?;
    }
    let last_month = SystemTime::now() - Duration::from_secs(30 * 24 * 3600);
    records.delete_matching(&RecordFilter::all().until(last_month)).await?;

    let page = std::fs::read_to_string(folder.join(format!("{}.html", sandbox.id())))?;
    assert!(page.contains("\n1 failed</pre>"));
    assert_eq!(records.list().await?.len(), 1);
    Ok(())
}
