//! Seeded random edits, moves, ignore rules, files over the limit, kills, rollbacks and applies, checked against a map of the files.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use sandkit::tools::{Checkout, Seed, Workspace, Workspaces};
use sandkit::{Backend, Command, Spec};

const STEPS: usize = 40;
/// Few names, so that files and folders often take each other's places.
const NAMES: [&str; 4] = ["a", "b", "c.log", "out"];
const IGNORE_RULES: [&str; 3] = ["", "*.log", "out"];
const GITIGNORE: &str = ".gitignore";
/// The model's content for a file that is larger than a workspace may be.
const TOO_LARGE: &str = "too large";

/// Each path's content. That of a symlink is `->` and its target. Every content but the rules' is written only once.
type Files = BTreeMap<String, String>;

struct Trial {
    random: Rng,
    backend: Backend,
    workspace: Workspace,
    checkout: Option<Checkout>,
    in_sandbox: Files,
    saved: Files,
    /// What each version that a finished save made must have.
    versions: BTreeMap<u64, Files>,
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
            4 if self.backend.name() != "virtual" && self.random.bool() => {
                self.clear_the_way(&path).await;
                self.shell(format!("truncate -s 5G {path}")).await;
                self.in_sandbox.insert(path, TOO_LARGE.into());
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

    /// What a save would store now. A file that is too large keeps its earlier content.
    fn savable(&self) -> Files {
        let content = |(path, content): (&String, &String)| {
            let content = if content == TOO_LARGE {
                self.saved.get(path)?
            } else {
                content
            };
            Some((path.clone(), content.clone()))
        };
        self.in_sandbox.iter().filter_map(content).collect()
    }

    fn has_too_large_file(&self) -> bool {
        self.in_sandbox.values().any(|content| content == TOO_LARGE)
    }

    async fn save(&mut self) {
        self.story.push("save".into());
        let saved = self.checkout().save_quickly().await.unwrap();
        assert_eq!(saved.is_complete, !self.has_too_large_file(), "{:#?}", self.story);
        self.saved = self.savable();
        self.versions.insert(saved.version.number, self.saved.clone());
    }

    /// Drops a save at a random moment, and ends the sandbox. The workspace must have the old files or the new.
    async fn kill_during_a_save(&mut self) {
        self.story.push("a save that is cut short".into());
        let mut save = Box::pin(self.checkout.as_ref().unwrap().save_quickly());
        for _ in 0..self.random.u8(1..12) {
            if (&mut save).now_or_never().is_some() {
                break;
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        drop(save);
        // This waits for the state's lock, and so for a commit that had begun.
        self.workspace.diff().await.unwrap();
        let new = self.savable();
        let found = self.reopen().await;
        assert!(found == self.saved || found == new, "{found:?} after {:#?}", self.story);
        self.saved = found;
        self.in_sandbox = self.saved.clone();
    }

    async fn roll_back(&mut self) {
        let Some((number, files)) = self.random.choice(self.versions.clone()) else {
            return;
        };
        // The snapshot that would keep such a file takes too long.
        if !self.has_too_large_file() {
            self.story.push(format!("roll back to {number}"));
            self.checkout().rollback(&number.to_string()).await.unwrap();
            assert_eq!(self.read_sandbox().await, files, "{:#?}", self.story);
            self.in_sandbox = files.clone();
            self.saved = files;
        }
    }

    /// Ends the sandbox with no save. The next sandbox must have exactly what was last saved.
    async fn crash_and_reopen(&mut self) {
        self.story.push("crash".into());
        assert_eq!(self.reopen().await, self.saved, "{:#?}", self.story);
        self.in_sandbox = self.saved.clone();
    }

    async fn reopen(&mut self) -> Files {
        self.checkout = None;
        self.checkout = Some(self.workspace.spawn(&self.backend, Spec::new()).await.unwrap());
        self.read_sandbox().await
    }

    async fn read_sandbox(&self) -> Files {
        let copy = tempfile::tempdir().unwrap();
        self.checkout()
            .sandbox()
            .files()
            .download_dir(".", &copy)
            .await
            .unwrap();
        read_folder(copy.path())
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
async fn no_sequence_of_steps_loses_or_invents_a_file_on_virtual() {
    run_trials("virtual", 0..30).await;
}

#[tokio::test]
async fn no_sequence_of_steps_loses_or_invents_a_file_on_bubblewrap() {
    run_trials("bubblewrap", 30..50).await;
}

async fn run_trials(backend: &str, seeds: std::ops::Range<u64>) {
    let backend = sandkit::open(backend).await.unwrap();
    for seed in seeds {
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
            versions: BTreeMap::new(),
            first,
            story: vec![format!("seed {seed}")],
        };
        trial.crash_and_reopen().await;
        if backend.name() != "virtual" && seed % 2 == 0 {
            // With this many paths the tree is watched, and stored as deltas. The model knows no folders.
            trial.shell("mkdir $(seq -f padding-%g 250)".into()).await;
            trial.save().await;
        }
        for _ in 0..STEPS {
            match trial.random.u8(0..14) {
                0 => trial.crash_and_reopen().await,
                1..3 => trial.save().await,
                3..5 => trial.apply(&project).await,
                5 => trial.kill_during_a_save().await,
                6 => trial.roll_back().await,
                _ => trial.change_something().await,
            }
        }
    }
}
