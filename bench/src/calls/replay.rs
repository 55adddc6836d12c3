//! 100 tool calls such as a coding agent makes, each with its result checked.

use sandkit_core::Result;

use super::side::Side;
use crate::workload::{SHELL, expect};

const ROUNDS: usize = 10;
const CODE: &str = "replay-code.sh";
const NOTES: &str = "replay-notes.txt";
const TEST: &str = "replay-test.sh";
const TEST_TEXT: &str = ". ./replay-code.sh\n[ \"$(add 2 3)\" = 5 ] && [ \"$(version)\" = fixed ] && echo passed\n";

pub(super) async fn set_up(side: &dyn Side) -> Result<()> {
    side.write(TEST, TEST_TEXT.as_bytes()).await
}

/// Each round has two writes, three reads, two edits, a list, a grep and a test.
pub(super) async fn run(side: &dyn Side) -> Result<()> {
    for round in 0..ROUNDS {
        let notes = format!("Round {round}: the sum is wrong.\n").repeat(64);
        let comments = format!("# Round {round}: small helpers for the shell.\n").repeat(48);
        let code = format!("{comments}add() {{ echo $(($1 - $2)); }}\nversion() {{ echo broken; }}\n");
        side.write(CODE, code.as_bytes()).await?;
        side.write(NOTES, notes.as_bytes()).await?;
        expect(
            "a list",
            side.list()
                .await?
                .iter()
                .filter(|name| name.starts_with("replay-"))
                .count(),
            3,
        )?;
        let found = side.exec(&["/bin/grep", "-l", "broken", CODE, NOTES, TEST]).await?;
        expect("a grep", found.trim_ascii(), CODE.as_bytes())?;
        for (name, text) in [(CODE, &*code), (NOTES, &notes), (TEST, TEST_TEXT)] {
            expect("a read", &*String::from_utf8_lossy(&side.read(name).await?), text)?;
        }
        for (old, new) in [("$1 - $2", "$1 + $2"), ("broken", "fixed")] {
            let edited = String::from_utf8_lossy(&side.read(CODE).await?).replace(old, new);
            side.write(CODE, edited.as_bytes()).await?;
        }
        expect(
            "a test",
            &*String::from_utf8_lossy(&side.exec(&[SHELL, TEST]).await?),
            "passed\n",
        )?;
    }
    Ok(())
}
