//! The handle through which a test scripts the fake and reads back what it saw.

use std::fmt;
use std::sync::Arc;

use sandkit_core::driver::{BackendDriver, BackendFactory, Description, Settings, async_trait};
use sandkit_core::internal::Home;
use sandkit_core::{Backend, Capabilities, Capability, GuestPath, ImageConfig, Isolation, Result, Spec};
use sandkit_support::lock;

use crate::backend::FakeBackend;
use crate::file_change::FileChange;
use crate::world::World;
use crate::{Fault, FileCall, Pattern, Reply, SeenCommand, SeenSandbox};

/// The capabilities that the fake does not imitate.
const ABSENT_CAPABILITIES: [Capability; 5] = [
    Capability::Watch,
    Capability::Attributes,
    Capability::Usage,
    Capability::LayerArchives,
    Capability::Commit,
];

/// A backend that runs nothing, and answers as the test has scripted it. See the [crate's page](crate) for an example.
///
/// Clones share their rules, faults, sandboxes and snapshots. Two fakes from [`new`](Self::new) share nothing, so tests
/// can run in parallel.
#[derive(Clone)]
pub struct Fake {
    world: Arc<World>,
    description: Description,
}

/// Making a fake.
impl Fake {
    /// A fake with no rules, which takes any spec.
    pub fn new() -> Self {
        let all = Capabilities::from_iter(Capability::all());
        let capabilities = ABSENT_CAPABILITIES.into_iter().fold(all, |capabilities, absent| {
            capabilities.without(absent, "the fake does not imitate this: test it on a real backend")
        });
        let world = World::default();
        let mut description = Description::new("fake", Isolation::VirtualMachine, capabilities);
        description.home = Home::at(world.home.path()).ok();
        Self {
            world: Arc::new(world),
            description,
        }
    }

    /// Lacks `capability`, so that whatever needs it fails as [`Unsupported`](sandkit_core::ErrorKind::Unsupported).
    ///
    /// A spec's `memory` and `cpus` are refused only without both [`Capability::Sizing`] and the limit's own capability.
    #[must_use]
    pub fn without(mut self, capability: Capability) -> Self {
        let fix = format!("the test made the fake `without(Capability::{capability:?})`");
        self.description.capabilities = self.description.capabilities.without(capability, fix);
        self
    }

    /// Reports this isolation. The default is the strongest, which satisfies any `min_isolation`.
    #[must_use]
    pub fn isolation(mut self, level: Isolation) -> Self {
        self.description.isolation = level;
        self
    }

    /// Has this name in place of `fake`: lower-case letters, digits and `_`. A registry is shared by a whole process,
    /// so each test that registers a fake needs its own name.
    #[must_use]
    pub fn named(mut self, name: impl Into<String>) -> Self {
        self.description.name = name.into();
        self
    }

    /// The backend to give to the code under test. Rules and faults that are added later apply to it too.
    pub fn backend(&self) -> Backend {
        Backend::new(self.driver())
    }

    fn driver(&self) -> Arc<dyn BackendDriver> {
        Arc::new(FakeBackend {
            world: Arc::clone(&self.world),
            description: self.description.clone(),
        })
    }
}

/// Scripting commands and faults. The first rule that matches a command answers it. A command that no rule matches
/// fails as [`Other`](sandkit_core::ErrorKind::Other), with a message that shows the command and the rules.
impl Fake {
    /// Answers every command that matches `pattern` with `reply`.
    pub fn on(&self, pattern: impl Into<Pattern>, reply: Reply) -> &Self {
        self.on_with(pattern, move |_, _| reply.clone())
    }

    /// Answers the matching commands with each of `replies` in turn, and then repeats the last. The turns are counted
    /// over all sandboxes. With no replies, no rule is added.
    ///
    /// ```
    /// # use sandkit_fake::{Fake, Reply};
    /// # let fake = Fake::new();
    /// fake.on_sequence("pip install *", [Reply::exit(1).stderr("timed out"), Reply::success()]);
    /// ```
    pub fn on_sequence(&self, pattern: impl Into<Pattern>, replies: impl IntoIterator<Item = Reply>) -> &Self {
        let mut replies = Vec::from_iter(replies);
        let Some(last) = replies.pop() else { return self };
        let mut earlier = replies.into_iter();
        self.on_with(pattern, move |_, _| earlier.next().unwrap_or_else(|| last.clone()))
    }

    /// Answers each matching command with what `respond` returns.
    ///
    /// ```
    /// # use sandkit_fake::{Fake, Reply};
    /// # let fake = Fake::new();
    /// fake.on_with("pytest*", |_command, sandbox| match sandbox.read_text("app.py") {
    ///     Some(code) if code.contains("a + b") => Reply::success().stdout("1 passed"),
    ///     _ => Reply::exit(1).stdout("1 failed"),
    /// });
    /// ```
    pub fn on_with(
        &self,
        pattern: impl Into<Pattern>,
        respond: impl FnMut(&SeenCommand, &SeenSandbox) -> Reply + Send + 'static,
    ) -> &Self {
        self.world.rules.add(pattern.into(), Box::new(respond));
        self
    }

    /// Removes every rule.
    pub fn clear_rules(&self) {
        self.world.rules.clear();
    }

    /// Makes calls fail, in any of this fake's sandboxes. The oldest fault that applies to a call decides its error.
    pub fn inject(&self, fault: Fault) -> &Self {
        self.world.faults.add(fault);
        self
    }

    /// Removes every fault.
    pub fn clear_faults(&self) {
        self.world.faults.clear();
    }
}

/// Setting up images. These calls affect the sandboxes that are spawned afterwards. A relative path starts at each
/// sandbox's work folder, and missing parents are created.
impl Fake {
    /// Puts a file in every image.
    pub fn seed_file(&self, path: impl Into<GuestPath>, content: impl AsRef<[u8]>) -> &Self {
        self.seed(FileChange::write(path.into(), content.as_ref(), None))
    }

    /// Like [`seed_file`](Self::seed_file), with permission bits other than 644.
    pub fn seed_file_with_mode(&self, path: impl Into<GuestPath>, content: impl AsRef<[u8]>, mode: u32) -> &Self {
        self.seed(FileChange::write(path.into(), content.as_ref(), Some(mode)))
    }

    /// Puts a folder in every image.
    pub fn seed_folder(&self, path: impl Into<GuestPath>) -> &Self {
        self.seed(FileChange::mkdir(path.into()))
    }

    /// Puts a symbolic link to `target` in every image.
    pub fn seed_link(&self, path: impl Into<GuestPath>, target: impl Into<GuestPath>) -> &Self {
        self.seed(FileChange::link(path.into(), target.into()))
    }

    fn seed(&self, change: FileChange) -> &Self {
        lock(&self.world.images).seeds.push(change);
        self
    }

    /// Gives `image` its variables, user, work folder, entry point and health check. The two commands need rules.
    ///
    /// Any other image has the entry point `fake-entrypoint`, which runs until it is killed, and the health check
    /// `fake-health-check`, which succeeds. A rule that matches either takes precedence.
    pub fn configure_image(&self, image: impl Into<String>, config: ImageConfig) -> &Self {
        lock(&self.world.images).configs.insert(image.into(), config);
        self
    }
}

/// Reading back what the fake saw, oldest first. Calls that a fault failed are included. Calls that sandkit refused
/// before they reached the backend are not, and neither is sandkit's own bookkeeping.
impl Fake {
    /// The spec of each spawn.
    pub fn specs(&self) -> Vec<Spec> {
        lock(&self.world.seen).specs.clone()
    }

    /// The commands of all sandboxes.
    pub fn commands(&self) -> Vec<SeenCommand> {
        lock(&self.world.seen).commands.clone()
    }

    /// The [`line`](SeenCommand::line) of each command.
    pub fn lines(&self) -> Vec<String> {
        let seen = lock(&self.world.seen);
        seen.commands.iter().map(|command| command.line.clone()).collect()
    }

    /// The lines that no rule matched. Assert that there are none if the code under test may swallow errors.
    pub fn unmatched_lines(&self) -> Vec<String> {
        lock(&self.world.seen).unmatched_lines.clone()
    }

    /// The file calls of all sandboxes.
    pub fn file_calls(&self) -> Vec<FileCall> {
        lock(&self.world.seen).file_calls.clone()
    }

    /// Every sandbox, alive or not.
    pub fn sandboxes(&self) -> Vec<SeenSandbox> {
        lock(&self.world.seen).sandboxes.clone()
    }

    /// The sandboxes that have not ended. They may be paused or stopped.
    pub fn alive(&self) -> Vec<SeenSandbox> {
        self.world.alive_sandboxes()
    }
}

impl Default for Fake {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Fake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fake").field(&self.description.name).finish()
    }
}

/// After `sandkit::register(fake.clone())`, `sandkit::open("fake")` and `sandkit::connect` find this fake.
#[async_trait]
impl BackendFactory for Fake {
    fn name(&self) -> &str {
        &self.description.name
    }

    fn best_case(&self) -> Option<Description> {
        Some(self.description.clone())
    }

    async fn open(&self, _: Settings) -> Result<Arc<dyn BackendDriver>> {
        Ok(self.driver())
    }
}
