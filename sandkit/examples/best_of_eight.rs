//! Prepares a project once, tries eight fixes in eight clones, and keeps the one whose tests pass:
//! `cargo run --example best_of_eight [BACKEND [IMAGE]]`

use std::process::ExitCode;

use futures_util::future::try_join_all;
use sandkit::{Command, Result, Sandbox, Spec};

const TESTS: &str = "import unittest
from leap import is_leap

class Leap(unittest.TestCase):
    def test_years(self):
        self.assertEqual([year for year in (1900, 2000, 2023, 2024, 2100) if is_leap(year)], [2000, 2024])
";

/// Fixed expressions take the place of the fixes that a model would propose.
const FIXES: [&str; 8] = [
    "year % 2 == 0",
    "year % 4 == 0",
    "year % 400 == 0",
    "year % 4 == 0 and year % 100 != 0",
    "year % 4 == 0 or year % 400 == 0",
    "year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)",
    "year % 8 == 0 and year > 2000",
    "year % 100 != 0",
];

async fn passes(clone: &Sandbox, fix: &str) -> Result<bool> {
    clone
        .files()
        .write("leap.py", format!("def is_leap(year):\n    return {fix}\n"))
        .await?;
    let tests = clone.exec(Command::shell("python3 -B -m unittest")).await?;
    println!("{}  {fix}", if tests.success() { "pass" } else { "fail" });
    Ok(tests.success())
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let mut args = std::env::args().skip(1);
    let backend_name = args.next().unwrap_or_else(|| "auto".into());
    let image = args.next().unwrap_or_else(|| "host".into());
    let backend = sandkit::open(&backend_name).await?;
    let base = backend.spawn(Spec::image(image)).await?;
    base.files().write("test_leap.py", TESTS).await?;

    let mut clones = base.fork(FIXES.len()).await?;
    let verdicts = try_join_all(clones.iter().zip(FIXES).map(|(clone, fix)| passes(clone, fix))).await?;
    let winner = verdicts
        .iter()
        .position(|passed| *passed)
        .map(|index| clones.remove(index));
    try_join_all(clones.iter().chain([&base]).map(Sandbox::teardown)).await?;

    let Some(winner) = winner else {
        return Ok(ExitCode::FAILURE);
    };
    println!(
        "\nkept {}, which has:\n{}",
        winner.id(),
        winner.files().read_text("leap.py").await?
    );
    winner.teardown().await?;
    Ok(ExitCode::SUCCESS)
}
