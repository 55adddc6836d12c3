//! Seeded random edits, moves, ignore rules, crashes and applies, checked against a map of the files.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use fastrand::Rng;
use sandkit::tools::{Checkout, Seed, Workspace, Workspaces};
use sandkit::{Backend, Command, Spec};

const SEEDS: u64 = 30;
const STEPS: usize = 40;
/// Few names, so that files and folders often take each other's places.
const NAMES: [&str; 4] = ["a", "b", "c.log", "out"];
const IGNORE_RULES: [&str; 3] = ["", "*.log", "out"];
const GITIGNORE: &str = ".gitignore";

/// Each path's content. That of a symlink is `->` and its target. Every content but the rules' is written only once.
type Files = BTreeMap<String, String>;

struct Trial {
    random: Rng,
    backend: Backend,
    workspace: Workspace,
    checkout: Option<Checkout>,
    in_sandbox: Files,
    saved: Files,
    first: Files,
    /// The steps so far, for a failure's message.
    story: Vec<String>,
}

fn is_under(path: &str, folder: &str) -> bool {
    Path::new(path).starts_with(folder)
}

fn is_ignored(files: &Files, path: &str) -> bool {
    let suffix = files[GITIGNORE].trim().trim_start_matches('*');
    !suffix.is_empty() && path.split('/').any(|name| name.ends_with(suffix))
}

fn write_folder(root: &Path, files: &Files) {
    fs::remove_dir_all(root).ok();
    fs::create_dir(root).unwrap();
    for (path, content) in files {
        fs::write(root.join(path), content).unwrap();
    }
}

fn read_folder(root: &Path) -> Files {
    let mut files = Files::new();
    for entry in walkdir::WalkDir::new(root).into_iter().map(Result::unwrap) {
        let content = match entry.file_type() {
            kind if kind.is_dir() => continue,
            kind if kind.is_symlink() => format!("->{}", entry.path().read_link().unwrap().display()),
            _ => fs::read_to_string(entry.path()).unwrap(),
        };
        files.insert(entry.path().strip_prefix(root).unwrap().display().to_string(), content);
    }
    files
}

impl Trial {
    fn checkout(&self) -> &Checkout {
        self.checkout.as_ref().unwrap()
    }

    fn random_path(&mut self) -> String {
        let depth = self.random.usize(1..=3);
        let names: Vec<_> = (0..depth).map(|_| self.random.choice(NAMES).unwrap()).collect();
        names.join("/")
    }

    async fn shell(&mut self, line: String) {
        let output = self.checkout().sandbox().exec(Command::shell(&line)).await.unwrap();
        self.story.push(line);
        assert!(output.success(), "{output:?} after {:#?}", self.story);
    }

    /// Deletes whatever is in the way of a new file at `path`, and makes its folder.
    async fn clear_the_way(&mut self, path: &str) {
        let blocker = self.in_sandbox.keys().find(|file| is_under(path, file));
        let doomed = blocker.map_or(path, String::as_str).to_owned();
        self.in_sandbox.retain(|file, _| !is_under(file, &doomed));
        self.shell(format!("rm -rf {doomed}; mkdir -p $(dirname {path})")).await;
    }

    async fn change_something(&mut self) {
        let path = self.random_path();
        let unique = self.story.len();
        match self.random.u8(0..8) {
            0..3 => {
                self.clear_the_way(&path).await;
                self.shell(format!("echo {unique} >{path}")).await;
                self.in_sandbox.insert(path, format!("{unique}\n"));
            }
            3 => {
                self.clear_the_way(&path).await;
                self.shell(format!("ln -s nowhere-{unique} {path}")).await;
                self.in_sandbox.insert(path, format!("->nowhere-{unique}"));
            }
            4 => self.clear_the_way(&path).await,
            5 => {
                let rules = self.random.choice(IGNORE_RULES).unwrap();
                self.shell(format!("echo '{rules}' >{GITIGNORE}")).await;
                self.in_sandbox.insert(GITIGNORE.into(), format!("{rules}\n"));
            }
            _ => {
                let source = self.random.choice(NAMES).unwrap();
                if is_under(&path, source) || !self.in_sandbox.keys().any(|file| is_under(file, source)) {
                    return;
                }
                self.clear_the_way(&path).await;
                self.shell(format!("mv {source} {path}")).await;
                let moved: Vec<_> = self
                    .in_sandbox
                    .extract_if(.., |file, _| is_under(file, source))
                    .collect();
                let renamed = |(file, content): (String, String)| (file.replacen(source, &path, 1), content);
                self.in_sandbox.extend(moved.into_iter().map(renamed));
            }
        }
    }

    async fn save(&mut self) {
        self.story.push("save".into());
        self.checkout().save_quickly().await.unwrap();
        self.saved = self.in_sandbox.clone();
    }

    /// Ends the sandbox with no save. The next sandbox must have exactly what was last saved.
    async fn crash_and_reopen(&mut self) {
        self.story.push("crash".into());
        self.checkout = None;
        self.checkout = Some(self.workspace.spawn(&self.backend, Spec::new()).await.unwrap());
        self.in_sandbox = self.saved.clone();
        let copy = tempfile::tempdir().unwrap();
        self.checkout()
            .sandbox()
            .files()
            .download_dir(".", &copy)
            .await
            .unwrap();
        assert_eq!(read_folder(copy.path()), self.saved, "{:#?}", self.story);
    }

    async fn apply(&mut self, project: &Path) {
        if self.random.u8(0..4) == 0 {
            self.story.push("a fresh copy".into());
            write_folder(project, &self.first);
        }
        self.story.push("apply".into());
        let before = read_folder(project);
        let applied = self.workspace.prepare_apply().await.unwrap().commit().await;
        let after = read_folder(project);
        let story = format!("{before:?} became {after:?} after {:#?}", self.story);
        applied.expect(&story);
        for (path, content) in &after {
            assert_eq!(self.saved.get(path), Some(content), "{path} is stale: {story}");
        }
        for (path, content) in self.saved.iter().filter(|(path, _)| !after.contains_key(*path)) {
            assert!(is_ignored(&self.saved, path), "{path} is missing: {story}");
            let is_deleted_copy = |(was, had): (&String, &String)| had == content && !after.contains_key(was);
            assert!(!before.iter().any(is_deleted_copy), "{path} is lost: {story}");
        }
    }
}

#[tokio::test]
async fn no_sequence_of_steps_loses_or_invents_a_file() {
    let backend = sandkit::open("virtual").await.unwrap();
    for seed in 0..SEEDS {
        let folder = tempfile::tempdir().unwrap();
        let project = folder.path().join("project");
        let first = [(GITIGNORE, "\n"), ("a", "first a"), ("c.log", "first log")];
        let first = Files::from(first.map(|(path, content)| (path.into(), content.into())));
        write_folder(&project, &first);
        let workspaces = Workspaces::at(folder.path().join("store"));
        let mut trial = Trial {
            random: Rng::with_seed(seed),
            backend: backend.clone(),
            workspace: workspaces.create("w", Seed::folder(&project)).await.unwrap(),
            checkout: None,
            in_sandbox: first.clone(),
            saved: first.clone(),
            first,
            story: vec![format!("seed {seed}")],
        };
        trial.crash_and_reopen().await;
        for _ in 0..STEPS {
            match trial.random.u8(0..10) {
                0 => trial.crash_and_reopen().await,
                1..3 => trial.save().await,
                3..5 => trial.apply(&project).await,
                _ => trial.change_something().await,
            }
        }
    }
}
