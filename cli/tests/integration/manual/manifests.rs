//! The `Cargo.toml` lines that the manual prints are those that its programs need.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;

use super::{Block, blocks, blocks_of, read};

/// The pages whose programs are complete, so that their lines must have nothing more and nothing less.
const PAGES_WITH_PROGRAMS: [&str; 7] = [
    "README.md",
    "docs/guide/changing-vendor.md",
    "docs/guide/coding-agent.md",
    "docs/guide/data-analysis.md",
    "docs/guide/rollouts.md",
    "docs/guide/rust-eval.md",
    "docs/guide/tutorial.md",
];

pub(super) fn is_dependency_table(block: &Block) -> bool {
    block.language == "toml" && block.text.starts_with("[dependencies]")
}

fn manifest(path: &str) -> Value {
    toml::from_str(&read(path)).unwrap()
}

fn keys(table: &Value) -> BTreeSet<String> {
    table.as_object().unwrap().keys().cloned().collect()
}

fn features(dependency: &Value) -> BTreeSet<String> {
    serde_json::from_value(dependency["features"].clone()).unwrap_or_default()
}

/// The version that a dependency asks for, in either of Cargo's forms.
fn version(dependency: &Value) -> &str {
    dependency.get("version").unwrap_or(dependency).as_str().unwrap()
}

/// Whether `code` has a path that starts at the crate `name`.
fn uses_crate(code: &str, name: &str) -> bool {
    let path = format!("{}::", name.replace('-', "_"));
    let mut words = code.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
    words.any(|word| word.starts_with(&path))
}

/// A feature is needed for the module or the backend of its name. The guide's programs expect `auto` to be bubblewrap.
fn needs_feature(code: &str, feature: &str) -> bool {
    let code = code.replace("\"auto\"", "\"bubblewrap\"");
    code.contains(&format!("sandkit::{feature}::")) || code.contains(&format!("\"{feature}\""))
}

#[test]
fn every_line_leads_to_the_crate_in_a_clone_and_names_its_features() {
    let offered = keys(&manifest("sandkit/Cargo.toml")["features"]);
    for block in blocks().into_iter().filter(is_dependency_table) {
        let tables: Value = toml::from_str(&block.text).unwrap();
        let lines = tables
            .as_object()
            .unwrap()
            .values()
            .filter_map(|table| table.get("sandkit"));
        for line in lines {
            let path = line["path"].as_str().expect("the crates are not published");
            let in_clone = Path::new(path).strip_prefix("../sandkit").unwrap().join("Cargo.toml");
            assert_eq!(manifest(in_clone.to_str().unwrap())["package"]["name"], "sandkit");
            assert!(features(line).is_subset(&offered), "{block:?}");
        }
    }
}

#[test]
fn a_pages_lines_have_exactly_what_its_programs_use() {
    let offered = keys(&manifest("sandkit/Cargo.toml")["features"]);
    let known_crates = &manifest("Cargo.toml")["workspace"]["dependencies"];
    for page in PAGES_WITH_PROGRAMS {
        let code = blocks_of(page, "rust").join("\n");
        let tables: Value = toml::from_str(&blocks_of(page, "toml").concat()).unwrap();
        let printed = &tables["dependencies"];

        let mut used_crates = keys(known_crates);
        used_crates.retain(|name| uses_crate(&code, name));
        assert_eq!(keys(printed), used_crates, "{page}");
        for name in used_crates.iter().filter(|name| *name != "sandkit") {
            let compiled_with = version(&known_crates[name]);
            assert!(compiled_with.starts_with(version(&printed[name])), "{page}: {name}");
        }

        let mut needed = offered.clone();
        needed.retain(|feature| needs_feature(&code, feature));
        assert_eq!(features(&printed["sandkit"]), needed, "{page}");
        assert_eq!(printed["sandkit"]["default-features"], false, "{page}");

        let for_tokio_main = ["macros", "rt-multi-thread"].map(String::from);
        assert_eq!(features(&printed["tokio"]), for_tokio_main.into(), "{page}");
    }
}
