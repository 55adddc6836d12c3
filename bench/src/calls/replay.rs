//! The call `replay`: 100 tool calls such as an AI coding agent makes, each with its result checked.

use sandkit_core::Result;

use super::target::Target;
use crate::workload::{SHELL, expect_equal};

const ROUNDS: usize = 10;
const CODE: &str = "replay-code.sh";
const NOTES: &str = "replay-notes.txt";
const TEST: &str = "replay-test.sh";
const TEST_TEXT: &str = ". ./replay-code.sh\n[ \"$(add 2 3)\" = 5 ] && [ \"$(version)\" = fixed ] && echo passed\n";

pub(super) async fn set_up(target: &dyn Target) -> Result<()> {
    target.write(TEST, TEST_TEXT.as_bytes()).await
}

/// Each round has two writes, three reads, two edits, a list, a grep and a test.
pub(super) async fn run(target: &dyn Target) -> Result<()> {
    for round in 0..ROUNDS {
        let notes = format!("Round {round}: the sum is wrong.\n").repeat(64);
        let comments = format!("# Round {round}: small helpers for the shell.\n").repeat(48);
        let code = format!("{comments}add() {{ echo $(($1 - $2)); }}\nversion() {{ echo broken; }}\n");
        target.write(CODE, code.as_bytes()).await?;
        target.write(NOTES, notes.as_bytes()).await?;
        let names = target.list().await?;
        let replay_files = names.iter().filter(|name| name.starts_with("replay-"));
        expect_equal("a list", replay_files.count(), 3)?;
        let found = target.exec(&["/bin/grep", "-l", "broken", CODE, NOTES, TEST]).await?;
        expect_equal("a grep", found.trim_ascii(), CODE.as_bytes())?;
        for (name, text) in [(CODE, &*code), (NOTES, &notes), (TEST, TEST_TEXT)] {
            expect_equal("a read", &*String::from_utf8_lossy(&target.read(name).await?), text)?;
        }
        for (old, new) in [("$1 - $2", "$1 + $2"), ("broken", "fixed")] {
            let edited = String::from_utf8_lossy(&target.read(CODE).await?).replace(old, new);
            target.write(CODE, edited.as_bytes()).await?;
        }
        let test_output = target.exec(&[SHELL, TEST]).await?;
        expect_equal("a test", &*String::from_utf8_lossy(&test_output), "passed\n")?;
    }
    Ok(())
}
