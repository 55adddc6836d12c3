//! The README's tables of backends are what the code declares. `UPDATE_README=1` writes them anew.

#![cfg(target_os = "linux")]

use sandkit::Capability;

const README: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../README.md");
const MARK: &str = "<!-- sandkit/tests/integration/readme.rs writes these tables -->\n";

/// What `backend` needs on the user's machine.
fn needs(backend: &str) -> &'static str {
    match backend {
        "bubblewrap" => "`bwrap`; no daemon, no root",
        "docker" => "An engine, local or remote",
        "gvisor" => "`runsc`; no daemon",
        "firecracker" => "KVM, `firecracker` and a kernel package",
        "kubernetes" => "A kubeconfig",
        "e2b" => "An API key",
        "daytona" | "vercel" | "modal" => "A key or a token",
        "virtual" => "Nothing",
        other => panic!("say what `{other}` needs"),
    }
}

fn row(cells: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    cells
        .into_iter()
        .map(|cell| format!("| {} ", cell.as_ref()))
        .collect::<String>()
        .replace("|  ", "| ")
        + "|\n"
}

fn tables() -> String {
    let registry = sandkit::registry();
    let backends: Vec<_> = registry
        .names()
        .map(|name| registry.best_case(name).expect("a best case"))
        .collect();
    let mut text = row(["Backend", "Isolation", "Needs"]) + "|---|---|---|\n";
    for backend in &backends {
        text += &row([
            &format!("`{}`", backend.name),
            &backend.isolation.to_string(),
            needs(&backend.name),
        ]);
    }

    // Capabilities that the same backends have share a row.
    let mut groups: Vec<(Vec<String>, Vec<&str>)> = Vec::new();
    for capability in Capability::all() {
        let cells = backends
            .iter()
            .map(|backend| {
                if backend.capabilities.supports(capability) {
                    "yes"
                } else {
                    ""
                }
            })
            .collect();
        match groups.iter_mut().find(|(_, known)| *known == cells) {
            Some((names, _)) => names.push(format!("`{capability}`")),
            None => groups.push((vec![format!("`{capability}`")], cells)),
        }
    }
    text += &format!(
        "\n{}",
        row(["Capability"]
            .into_iter()
            .chain(backends.iter().map(|backend| &*backend.name)))
    );
    text += &format!("{}|\n", "|---".repeat(backends.len() + 1));
    groups.iter().fold(text, |text, (names, cells)| {
        text + &row([&*names.join(", ")].iter().chain(cells))
    })
}

#[test]
#[cfg_attr(not(feature = "modal"), ignore = "the tables have every backend")]
fn the_tables_are_current() {
    let readme = std::fs::read_to_string(README).unwrap();
    let [before, _, after] = readme.split(MARK).collect::<Vec<_>>()[..] else {
        panic!("the README needs two marks")
    };
    let current = [before, &format!("\n{}\n", tables()), after].join(MARK);
    if std::env::var_os("UPDATE_README").is_some() {
        return std::fs::write(README, current).unwrap();
    }
    assert_eq!(readme, current, "run this test with UPDATE_README=1");
}

#[tokio::test]
async fn no_backend_here_declares_more_than_its_best_case() {
    for name in ["bubblewrap", "docker", "gvisor", "virtual"] {
        let (opened, best) = (
            sandkit::open(name).await.unwrap(),
            sandkit::registry().best_case(name).unwrap(),
        );
        let more: Vec<_> = opened
            .capabilities()
            .iter()
            .filter(|declared| !best.capabilities.supports(*declared))
            .collect();
        assert_eq!((name, opened.isolation(), more), (name, best.isolation, Vec::new()));
    }
}
