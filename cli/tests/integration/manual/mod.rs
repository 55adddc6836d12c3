//! Every command and example in the README and under `docs` works as it is printed.
//!
//! No registry is reached, so the test image takes the place of `python:3.12`.

mod cli;
mod commands;
mod examples;
mod fake;
mod guide;
mod history;
mod library;
mod manifests;
mod reference;
mod sessions;
mod settings;

use std::path::Path;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

const PYTHON_PAGES: [&str; 3] = [
    "docs/guide/python.md",
    "docs/guide/evals.md",
    "docs/guide/interpreter.md",
];

/// The openings of what cannot run in this suite.
const ELSEWHERE: [&str; 13] = [
    // This suite, and the soak, fuzzers and installs that take the whole machine.
    "scripts/test",
    "scripts/soak",
    "cargo test -p sandkit-virtual",
    // The module `programs` runs this on each backend.
    "sandkit conformance --programs",
    // `bench_tasks::in_the_lab` runs these, beside an engine of its own.
    "sandkit bench --task bench/tasks/examples",
    "sandkit images tag \"$(scripts/test-image)\" python:3.12-slim",
    // scripts/test-install installs the Python package, and the package's own tests run the two harnesses.
    "pip install ./bindings/python",
    "SANDKIT_BACKEND=bubblewrap inspect eval",
    "harbor run --path bench/tasks/examples",
    // scripts/data-image runs this, with wheels from the loopback.
    "sandkit build images/data-analysis",
    // These need Firecracker, an account at E2B, and a clone of E2B's repository. `services` runs the second on a mock.
    "apt-get download",
    "E2B_API_KEY=…",
    "pytest tests/sync",
];

/// A fenced block.
#[derive(Debug)]
struct Block {
    page: String,
    language: String,
    text: String,
}

fn read(path: &str) -> String {
    std::fs::read_to_string(Path::new(ROOT).join(path)).unwrap()
}

fn pages() -> Vec<String> {
    let mut pages = Vec::from(["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "SECURITY.md"].map(String::from));
    for section in Path::new(ROOT).join("docs").read_dir().unwrap() {
        let section = section.unwrap();
        for file in section.path().read_dir().unwrap() {
            pages.push(format!(
                "docs/{}/{}",
                section.file_name().display(),
                file.unwrap().file_name().display()
            ));
        }
    }
    pages.retain(|page| page.ends_with(".md"));
    pages
}

fn blocks() -> Vec<Block> {
    let of = |page: String| {
        let block = |fenced: &str| {
            let (language, text) = fenced.split_once('\n').unwrap();
            Block {
                page: page.clone(),
                language: language.into(),
                text: text.trim().into(),
            }
        };
        read(&page)
            .split("```")
            .skip(1)
            .step_by(2)
            .map(block)
            .collect::<Vec<_>>()
    };
    pages().into_iter().flat_map(of).collect()
}

/// The texts of the blocks in `language` on `page`, in order.
fn blocks_of(page: &str, language: &str) -> Vec<String> {
    let wanted = |block: &Block| block.page == page && block.language == language;
    blocks().into_iter().filter(wanted).map(|block| block.text).collect()
}

/// The paths of the Rust files in `folder`, from the root of the checkout.
fn rust_files(folder: &str) -> Vec<String> {
    let entries = Path::new(ROOT).join(folder).read_dir().unwrap();
    let paths = entries.map(|entry| format!("{folder}/{}", entry.unwrap().file_name().display()));
    paths.filter(|path| path.ends_with(".rs")).collect()
}

/// The one block that starts with `opening`.
fn block(opening: &str) -> String {
    let found: Vec<_> = blocks()
        .into_iter()
        .filter(|block| block.text.starts_with(opening))
        .collect();
    assert_eq!(found.len(), 1, "{opening}: {found:?}");
    found[0].text.clone()
}

/// Without comments, or anything that rustfmt moves.
fn essence(rust: &str) -> String {
    let code: String = rust.lines().map(|line| line.split(" // ").next().unwrap()).collect();
    code.replace(r#""python:3.12""#, "test_image()").replace([' ', ','], "")
}

/// A test has an example as its own code, and names any other block by its opening.
#[test]
fn no_block_is_without_a_test() {
    let folders = [
        "cli/tests/integration/manual",
        "cli/tests/integration/manual/guide",
        "sandkit/examples",
    ];
    let files = folders.into_iter().flat_map(rust_files);
    let sources: String = files.map(|file| read(&file)).collect();
    let rust = essence(&(read("testing/own-backend/tests/own_backend.rs") + &sources));
    let quoted = sources
        .split("block(")
        .skip(1)
        .map(|rest| serde_json::Deserializer::from_str(rest).into_iter::<String>());
    let openings: Vec<_> = quoted.filter_map(|mut literals| literals.next()?.ok()).collect();
    let is_tested = |block: &Block| match &*block.language {
        // The module `guide` puts the tutorial's steps together, and runs the result.
        "rust" if block.page == guide::TUTORIAL => true,
        "rust" => rust.contains(&essence(&block.text)),
        "text" => true,
        "toml" if manifests::is_dependency_table(block) => true,
        // bindings/python/tests/test_manual.py runs every one of these.
        "python" if PYTHON_PAGES.contains(&&*block.page) => true,
        _ => openings
            .iter()
            .map(|opening| &**opening)
            .chain(ELSEWHERE)
            .any(|opening| block.text.starts_with(opening)),
    };
    let untested: Vec<_> = blocks()
        .into_iter()
        .filter(|block| !is_tested(block))
        .map(|block| (block.page, block.text))
        .collect();
    assert_eq!(untested, []);
}

#[test]
fn the_readme_links_to_every_page() {
    let readme = read("README.md");
    let mut missing = pages();
    missing.retain(|page| page != "README.md" && !readme.contains(&format!("]({page})")));
    assert_eq!(missing, [""; 0]);
}

#[test]
fn the_index_of_examples_has_every_example() {
    let index = read("docs/guide/examples.md");
    let mut missing = rust_files("sandkit/examples");
    assert!(!missing.is_empty());
    missing.retain(|example| !index.contains(&format!("](../../{example})")));
    assert_eq!(missing, [""; 0]);
}

#[test]
fn every_link_within_the_project_leads_somewhere() {
    let anchor = |heading: &str| {
        let kept = heading
            .trim_start_matches(['#', ' '])
            .replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
        kept.to_lowercase().replace(' ', "-")
    };
    let mut broken = Vec::new();
    for page in pages() {
        let text = read(&page);
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let here = Path::new(ROOT).join(&page);
            let target = if file.is_empty() {
                here
            } else {
                here.with_file_name(file)
            };
            let has_section = |text: String| {
                text.lines()
                    .any(|line| line.starts_with('#') && anchor(line) == section)
            };
            if !(target.exists() && (section.is_empty() || std::fs::read_to_string(target).is_ok_and(has_section))) {
                broken.push(format!("{page}: {link}"));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}
