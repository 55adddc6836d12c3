//! The reference pages agree with the source.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{ROOT, read};

const PREFIX: &str = "SANDKIT_";
const SOURCE_EXTENSIONS: [&str; 3] = ["rs", "py", "pl"];
/// Folders whose code is no part of the product.
const OTHER_FOLDERS: [&str; 5] = ["benches", "examples", "target", "testing", "tests"];

fn product_sources(folder: &Path) -> Vec<PathBuf> {
    let mut sources = Vec::new();
    for entry in folder.read_dir().unwrap() {
        let entry = entry.unwrap();
        let name = entry.file_name().to_string_lossy().into_owned();
        let extension = name.rsplit('.').next().unwrap();
        if name.starts_with('.') || OTHER_FOLDERS.contains(&&*name) {
            continue;
        }
        if entry.file_type().unwrap().is_dir() {
            sources.extend(product_sources(&entry.path()));
        } else if SOURCE_EXTENSIONS.contains(&extension) {
            sources.push(entry.path());
        }
    }
    sources
}

/// The names of sandkit's variables that directly follow `quote`, which tells them from constants.
///
/// A final number is dropped, since the source computes the names of a numbered series.
fn variables_after(quote: char, text: &str) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for rest in text.split(&format!("{quote}{PREFIX}")).skip(1) {
        let mut words = rest.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let suffix = words.next().unwrap().trim_end_matches(|c: char| c.is_ascii_digit());
        if !suffix.is_empty() && !suffix.starts_with("TEST_") {
            names.insert(format!("{PREFIX}{suffix}"));
        }
    }
    names
}

#[test]
fn the_table_of_variables_has_exactly_those_of_the_source() {
    let mut used = BTreeSet::new();
    for path in product_sources(Path::new(ROOT)) {
        used.extend(variables_after('"', &std::fs::read_to_string(path).unwrap()));
    }
    let page = read("docs/reference/variables.md");
    let first_cells: String = page.lines().filter_map(|row| row.split('|').nth(1)).collect();
    let listed = variables_after('`', &first_cells);

    assert!(used.contains("SANDKIT_HOME"), "the source was not found: {used:?}");
    let differing: Vec<_> = used.symmetric_difference(&listed).collect();
    assert!(
        differing.is_empty(),
        "only one of the source and docs/reference/variables.md has {differing:?}"
    );
}
