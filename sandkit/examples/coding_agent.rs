//! An AI coding agent's loop, from a failing test to a patch:
//! `cargo run --example coding_agent [BACKEND [IMAGE]]`
//!
//! The image needs Python. A fixed list of tool calls takes the place of the model.

use sandkit::Spec;
use sandkit::tools::{ToolDefinition, Tools};
use serde_json::{Value, json};

const CODE: &str = "def mean(values):\n    return sum(values) // len(values)\n";
const TESTS: &str = "import unittest
from stats import mean

class Mean(unittest.TestCase):
    def test_halves(self):
        self.assertEqual(mean([1, 2]), 1.5)
";

/// Replace this with a request to your model. It returns the next tool call, or `None` when the model has finished.
fn ask_model(_system_prompt: &str, _tools: &[ToolDefinition], results: &[String]) -> Option<(&'static str, Value)> {
    let edit = json!({ "path": "stats.py", "old_text": "//", "new_text": "/" });
    let script = [
        ("run", json!({ "command": "python3 -m unittest" })),
        ("edit_file", edit),
        ("run", json!({ "command": "python3 -m unittest" })),
        ("run", json!({ "command": "git push" })),
    ];
    script.into_iter().nth(results.len())
}

#[tokio::main]
async fn main() -> sandkit::Result<()> {
    let mut args = std::env::args().skip(1);
    let backend_name = args.next().unwrap_or_else(|| "auto".into());
    let image = args.next().unwrap_or_else(|| "host".into());

    // Middleware sees each command before the command runs.
    let backend = sandkit::open(&backend_name).await?.with_middleware(async |call| {
        if call.line().is_some_and(|line| line.contains("git push")) {
            return Err(call.deny("a person must review the patch first"));
        }
        call.run().await
    });
    let spec = Spec::image(image).env("PYTHONDONTWRITEBYTECODE", "1");
    let sandbox = backend.spawn(spec).await?;
    sandbox.files().write("stats.py", CODE).await?;
    sandbox.files().write("test_stats.py", TESTS).await?;

    // Create the tools after the files are in place, because `diff` compares with this moment.
    let tools = Tools::new(&sandbox).await?;
    let system_prompt = tools.instructions();
    let definitions = tools.definitions();
    let mut results = Vec::new();
    while let Some((name, arguments)) = ask_model(&system_prompt, &definitions, &results) {
        let output = tools.call(name, arguments).await;
        println!("{name}: {}", output.text.lines().next().unwrap_or_default());
        results.push(output.text);
    }

    println!("{}", tools.call("diff", json!({})).await.text);
    sandbox.teardown().await
}
