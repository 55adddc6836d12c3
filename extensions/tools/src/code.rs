//! The tool `run_code`.

use std::time::Duration;

use sandkit_core::{ByteSize, Result};
use sandkit_interpreter::{Cell, CellOutcome, CellResult, Execution, Interpreter};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::commands::{MAX_TIMEOUT_SECONDS, timeout_seconds};
use crate::definition::{Effect, Reply, Requirement, Tool};
use crate::image::{MAX_IMAGE_SIZE, ToolImage, media_type_of};
use crate::{Tools, text};

const MAX_IMAGES: usize = 8;
/// Room for that many large pictures. The text is shortened to the tools' own cap afterwards.
const CELL_OUTPUT_CAP: ByteSize = ByteSize::mib(32);

/// Run a cell of code as in a Jupyter notebook: variables and imports carry over to later calls. Gives what the cell
/// prints, the value of its last expression, and its charts as images. Use it for calculations and data analysis.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct RunCode {
    /// The code.
    code: String,
    /// Default: python. Another language, such as r or bash, needs its Jupyter kernel in the image.
    language: Option<String>,
    /// Interrupt the cell after this long. Its variables are kept. Default: 120.
    #[schemars(range(min = 1, max = MAX_TIMEOUT_SECONDS))]
    timeout_seconds: Option<u64>,
    /// First end any cell that still runs, and forget all variables. Default: false.
    restart: Option<bool>,
}

impl Tool for RunCode {
    const NAME: &str = "run_code";
    const EFFECT: Effect = Effect::Runs;
    const REQUIREMENT: Requirement = Requirement::Capabilities(Interpreter::CAPABILITIES);
    type Output = Reply;

    async fn run(self, tools: &Tools) -> Result<Reply> {
        let timeout = timeout_seconds(self.timeout_seconds)?;
        let language = self.language.as_deref().filter(|name| !name.is_empty());
        let context = tools
            .shared
            .interpreter
            .default_context(language.unwrap_or("python"))
            .await?;
        if self.restart == Some(true) {
            context.restart().await?;
        }
        let call = format!("run_code: {}", self.code);
        let cell = Cell::new(self.code)
            .timeout(Duration::from_secs(timeout))
            .output_cap(CELL_OUTPUT_CAP);
        let mut images = Vec::new();
        let run = async { Ok(describe(&context.run(cell).await?, tools.max_body_bytes(), &mut images)) };
        let text = tools.with_saves(call, run).await?;
        Ok(Reply { text, images })
    }
}

/// The cell's outcome and output in words, in about `max_bytes`. Its pictures go to `images`.
fn describe(execution: &Execution, max_bytes: usize, images: &mut Vec<ToolImage>) -> String {
    let mut report = format!(
        "The cell {} ({:.1} s).",
        execution.outcome,
        execution.duration.as_secs_f64()
    );
    report += match execution.outcome {
        CellOutcome::TimedOut => " Its variables are kept. Raise `timeout_seconds`, or do less at once.",
        CellOutcome::StillRunning | CellOutcome::Busy => {
            " Try again later, or set `restart`, which loses all variables."
        }
        CellOutcome::KernelDied(_) => " All variables are lost.",
        _ => "",
    };
    if execution.is_state_lost {
        report += " It ran on a new kernel, without the variables of earlier cells.";
    }
    let results: Vec<_> = execution
        .results
        .iter()
        .map(|result| describe_result(result, images))
        .collect();
    let results = results.join("\n");
    let error = execution.error.as_ref().map(|error| match error.traceback.trim() {
        "" => format!("{}: {}", error.name, error.value),
        traceback => traceback.to_owned(),
    });
    let mut sections = vec![
        ("stdout", &execution.stdout),
        ("stderr", &execution.stderr),
        ("results", &results),
    ];
    sections.extend(error.as_ref().map(|error| ("error", error)));
    sections.retain(|(_, content)| !content.is_empty());
    if sections.is_empty() && execution.success() {
        report += " It printed nothing and has no value.";
    }
    // Each section has its share, so that a flood of prints cannot push out the value or the error.
    for (name, content) in &sections {
        let shown = text::truncate_middle(as_on_a_terminal(content), max_bytes / sections.len());
        report += &format!("\n--- {name} ---\n{}", shown.trim_end_matches('\n'));
    }
    if execution.dropped_bytes > 0 || execution.dropped_results > 0 {
        report += "\nStill more output was left out.";
    }
    report
}

/// A progress bar redraws its line after each carriage return, so only a line's last state is kept.
fn as_on_a_terminal(output: &str) -> String {
    let plain = text::strip_escapes(output.as_bytes());
    let last_states = plain
        .split('\n')
        .map(|line| line.rsplit('\r').find(|state| !state.is_empty()).unwrap_or_default());
    last_states.collect::<Vec<_>>().join("\n")
}

fn describe_result(result: &CellResult, images: &mut Vec<ToolImage>) -> String {
    let readable = ["text/plain", "text/markdown", "text/latex", "text/html"];
    let mut texts = readable.into_iter().filter_map(|mime_type| result.text_of(mime_type));
    // The plain text of `HTML(…)` and its relatives is only the class's name.
    let shown = texts.find(|text| !text.starts_with("<IPython.core.display."));
    let mut description = shown.unwrap_or_default().to_owned();
    let pictures = result
        .formats
        .iter()
        .filter(|(mime_type, _)| CellResult::is_binary(mime_type));
    // The bytes decide the type, since a model's API refuses a whole request for one false picture.
    let mut pictures = pictures.filter_map(|(_, data)| Some((media_type_of(data)?, data)));
    match pictures.next_back() {
        Some((_, data)) if data.len() as u64 > MAX_IMAGE_SIZE.as_u64() => {
            description += &format!(" [not shown: the picture is over {MAX_IMAGE_SIZE}; lower its dpi or size]");
        }
        Some(_) if images.len() == MAX_IMAGES => {
            description += &format!(" [not shown: a call shows at most {MAX_IMAGES} pictures]");
        }
        Some((media_type, data)) => {
            images.push(ToolImage {
                media_type: media_type.to_owned(),
                data: data.clone(),
            });
            description += &format!(" [picture {}]", images.len());
        }
        None if shown.is_none() => description += &format!("[not shown: {:?}]", result.formats.keys()),
        None => {}
    }
    if !result.left_out.is_empty() {
        description += &format!(" [too large to show: {}]", result.left_out.join(", "));
    }
    description
}
