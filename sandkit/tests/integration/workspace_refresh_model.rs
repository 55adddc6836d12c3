//! The user and the agent edit the same few files, among seeded random refreshes, rollbacks and applies. Neither may
//! lose an edit to someone who has not seen it.

use std::collections::{HashMap, HashSet};
use std::fs;

use fastrand::Rng;
use sandkit::tools::{Seed, Workspaces};
use sandkit::{ErrorKind, Spec};

const SEEDS: u64 = 40;
const STEPS: usize = 30;
const NAMES: [&str; 2] = ["a", "b"];

#[tokio::test]
async fn no_apply_undoes_the_users_edit_and_no_refresh_the_agents() {
    let backend = sandkit::open("virtual").await.unwrap();
    let mut replaced_by = HashMap::<&str, usize>::new();
    for seed in 0..SEEDS {
        let mut random = Rng::with_seed(seed);
        let [project, store] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let on_host = |name: &str| fs::read_to_string(project.path().join(name)).unwrap();
        // Every content is written once. This has the earlier contents that each was derived from.
        let mut history = HashMap::<String, HashSet<String>>::new();
        for name in NAMES {
            fs::write(project.path().join(name), format!("user {name}")).unwrap();
            history.insert(on_host(name), HashSet::new());
        }
        let workspace = Workspaces::at(store.path())
            .create("w", Seed::folder(project.path()))
            .await
            .unwrap();
        let checkout = workspace.spawn(&backend, Spec::new()).await.unwrap();
        let files = checkout.sandbox().files();
        let in_sandbox = async |name: &str| files.read_text(name).await.unwrap();
        let mut applied = HashSet::new();
        let mut story = vec![format!("seed {seed}")];
        for step in 0..STEPS {
            let name = random.choice(NAMES).unwrap();
            let mut derive = |author: &str, old: String| {
                let content = format!("{author} {step}");
                let earlier = history[&old].iter().cloned().chain([old]).collect();
                history.insert(content.clone(), earlier);
                story.push(format!("{name}: {content}"));
                content
            };
            match random.u8(0..9) {
                0 => fs::write(project.path().join(name), derive("user", on_host(name))).unwrap(),
                1..3 => {
                    files
                        .write(name, derive("agent", in_sandbox(name).await))
                        .await
                        .unwrap();
                    checkout.save().await.unwrap();
                }
                3..5 => {
                    story.push("refresh".into());
                    let before = [in_sandbox("a").await, in_sandbox("b").await];
                    checkout.refresh().await.unwrap();
                    for (name, old) in NAMES.into_iter().zip(before) {
                        let new = in_sandbox(name).await;
                        if new != old {
                            assert!(
                                old.starts_with("user") || applied.contains(&old),
                                "{old} is lost: {story:#?}"
                            );
                            assert_eq!(new, on_host(name), "{story:#?}");
                            *replaced_by.entry("refresh").or_default() += 1;
                        }
                    }
                }
                5 => {
                    let version = random.choice(workspace.info().await.unwrap().versions).unwrap().number;
                    story.push(format!("roll back to {version}"));
                    checkout.rollback(&version.to_string()).await.unwrap();
                }
                _ => {
                    story.push("apply".into());
                    let before = NAMES.map(on_host);
                    if let Err(error) = workspace.prepare_apply().await.unwrap().commit().await {
                        assert_eq!((error.kind(), &before), (ErrorKind::Conflict, &NAMES.map(on_host)));
                    }
                    for (old, new) in before
                        .into_iter()
                        .zip(NAMES.map(on_host))
                        .filter(|(old, new)| old != new)
                    {
                        assert!(
                            old.starts_with("agent") || history[&new].contains(&old),
                            "{old} is lost: {story:#?}"
                        );
                        applied.insert(new);
                        *replaced_by.entry("apply").or_default() += 1;
                    }
                }
            }
        }
    }
    assert!(
        replaced_by["refresh"] > 20 && replaced_by["apply"] > 20,
        "{replaced_by:?}"
    );
}
