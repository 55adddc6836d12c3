//! Translates the steps of an E2B build into a Dockerfile.
//!
//! A client's text reaches the Dockerfile only inside JSON or quotes, so that no step can add an instruction.

use std::collections::HashMap;

use sandkit_core::ImageConfig;
use sandkit_core::internal::escaped;
use sandkit_e2b_protocol::templates::Step;
use serde_json::json;

use super::DEFAULT_USER;
use super::start_command::bash_argv;
use super::uploads::is_hash;

/// The name in `FROM`, which the build replaces with the real image.
pub(super) const BASE_PLACEHOLDER: &str = "template-base";
/// An `ARG` that holds a line break, which an `ENV` cannot hold literally.
pub(super) const NEWLINE_ARG: &str = "SANDKIT_NEWLINE";
const MAX_DESCRIPTION_CHARS: usize = 200;

/// A step that cannot be translated: its number from 1, and why.
pub(super) struct BadStep(pub(super) usize, pub(super) String);

pub(super) struct Dockerfile {
    /// Each line, with the number of the step that it comes from. Lines that prepare the base have 0.
    lines: Vec<(usize, String)>,
    step: usize,
    user: String,
    /// Until a work folder is set, E2B runs each step in its user's home.
    has_workdir: bool,
    /// What the source points to, for each step that copies a symbolic link.
    links: HashMap<usize, String>,
    /// For the build's log.
    pub(super) warnings: Vec<String>,
}

impl Dockerfile {
    /// A base that a client has built keeps its user. Any other gets E2B's.
    pub(super) fn translate(
        base: &ImageConfig,
        is_base_built: bool,
        steps: &[Step],
        links: HashMap<usize, String>,
    ) -> Result<Self, BadStep> {
        let mut dockerfile = Self {
            lines: vec![(0, format!("FROM {BASE_PLACEHOLDER}"))],
            step: 0,
            links,
            warnings: Vec::new(),
            user: base.user.clone(),
            has_workdir: !base.workdir.is_empty(),
        };
        if !is_base_built {
            let sudoers = format!("echo '{DEFAULT_USER} ALL=(ALL) NOPASSWD:ALL' >/etc/sudoers.d/{DEFAULT_USER}");
            dockerfile.run_as_root(&format!(
                "{} && mkdir -p /etc/sudoers.d && {sudoers}",
                add_user(DEFAULT_USER)
            ));
            dockerfile.user = DEFAULT_USER.to_owned();
            dockerfile.push(format!("USER {DEFAULT_USER}"));
        }
        for (number, step) in (1..).zip(steps) {
            dockerfile.step = number;
            dockerfile.add(step).map_err(|why| BadStep(number, why))?;
        }
        Ok(dockerfile)
    }

    pub(super) fn text(&self) -> String {
        self.lines.iter().map(|(_, line)| format!("{line}\n")).collect()
    }

    /// The number of the step on `line`, or 0.
    pub(super) fn step_on(&self, line: usize) -> usize {
        self.lines.get(line.wrapping_sub(1)).map_or(0, |(step, _)| *step)
    }

    fn push(&mut self, line: String) {
        self.lines.push((self.step, line));
    }

    /// The caller sets the user again.
    fn run_as_root(&mut self, script: &str) {
        self.push("USER root".into());
        self.push(format!("RUN {}", json!(["/bin/sh", "-c", script])));
    }

    fn add(&mut self, step: &Step) -> Result<(), String> {
        let args: Vec<_> = step.args.iter().map(String::as_str).collect();
        match (step.kind.to_uppercase().as_str(), &args[..]) {
            ("RUN", [command] | [command, ""]) => self.run(command),
            ("RUN", [command, user]) => {
                self.push(format!("USER {}", checked_user(user)?));
                self.run(command);
                self.push(format!("USER {}", self.user));
            }
            ("COPY" | "ADD", [source, target, options @ ..]) if options.len() <= 2 => {
                self.copy(step.files_hash.as_deref(), source, target, options)?;
            }
            ("ENV" | "ARG", pairs) if !pairs.is_empty() && pairs.len().is_multiple_of(2) => self.env(pairs)?,
            ("WORKDIR", [folder]) => {
                self.push(format!("WORKDIR {}", quoted(one_line(folder)?)));
                self.has_workdir = true;
            }
            ("USER", [user]) => self.set_user(checked_user(user)?),
            (kind, _) => {
                return Err(format!(
                    "the step {kind:?} with {} arguments is not supported",
                    args.len()
                ));
            }
        }
        Ok(())
    }

    fn run(&mut self, command: &str) {
        self.push(format!("RUN {}", json!(bash_argv(command, !self.has_workdir))));
    }

    /// As on E2B, a user that the image lacks is added.
    fn set_user(&mut self, user: &str) {
        let name = user.split(':').next().unwrap_or(user);
        if !["root", DEFAULT_USER].contains(&name) && name.parse::<u32>().is_err() {
            self.run_as_root(&add_user(name));
        }
        self.user = user.to_owned();
        self.push(format!("USER {user}"));
    }

    fn env(&mut self, pairs: &[&str]) -> Result<(), String> {
        let mut line = "ENV".to_owned();
        for pair in pairs.chunks(2) {
            let (name, value) = (pair[0], pair[1]);
            if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c)) {
                return Err(format!("{name:?} is not the name of a variable"));
            }
            if value.contains(['\r', '\0']) {
                return Err(format!("the variable {name} holds a carriage return or a NUL byte"));
            }
            if value.contains('\n') {
                self.push(format!("ARG {NEWLINE_ARG}"));
            }
            line += &format!(
                " {name}={}",
                quoted(value).replace('\n', &format!("${{{NEWLINE_ARG}}}"))
            );
        }
        self.push(line);
        Ok(())
    }

    /// `options` are the owner and the mode, either of which may be empty.
    fn copy(&mut self, hash: Option<&str>, source: &str, target: &str, options: &[&str]) -> Result<(), String> {
        let hash = hash
            .filter(|hash| is_hash(hash))
            .ok_or("a COPY needs the hash of its files")?;
        let option = |index: usize| options.get(index).copied().filter(|option| !option.is_empty());
        let mut owner = checked_user(option(0).unwrap_or(&self.user))?.to_owned();
        if !owner.contains(':') {
            owner = format!("{owner}:{owner}");
        }
        let parse_mode = |mode| u32::from_str_radix(mode, 8).map_err(|_| format!("{mode:?} is not a mode in octal"));
        let mode = option(1).map(parse_mode).transpose()?;
        let mut target = one_line(target)?.to_owned();
        if !self.has_workdir && !target.starts_with(['/', '$']) {
            target = format!("{}/{target}", usual_home(&self.user));
        }
        if let Some(pointee) = self.links.remove(&self.step) {
            if mode.is_some() {
                let step = self.step;
                let warning = format!("Step {step} sets a mode, but a symbolic link has no mode. E2B skips it too.");
                self.warnings.push(warning);
            }
            self.copy_link(source, &pointee, &target, &owner);
            return Ok(());
        }
        let mut line = format!("COPY --chown={owner}");
        if let Some(bits) = mode {
            line += &format!(" --chmod={bits:04o}");
        }
        // The client has matched the wildcards and sent only those files, so their common folder is copied.
        let literal_parts = source
            .split('/')
            .take_while(|part| !part.contains(['*', '?', '[', '{']));
        let source = [hash].into_iter().chain(literal_parts).collect::<Vec<_>>().join("/");
        let paths = [quoted(&source).replace('$', "\\$"), quoted(&target)];
        self.push(format!("{line} {}", json!(paths)));
        Ok(())
    }

    /// `COPY` would follow the link `source`, where E2B copies the link itself. In a folder it keeps its name.
    fn copy_link(&mut self, source: &str, pointee: &str, target: &str, owner: &str) {
        let name = source.trim_end_matches('/').rsplit('/').next().unwrap_or(source);
        // As in `COPY`, the target's variables are expanded and no command in it is run.
        let target = quoted(target).replace('`', "\\`").replace("$(", "\\$(");
        let script = format!(
            r#"link={target}; case $link in */) link=$link$1 ;; *) [ ! -d "$link" ] || link=$link/$1 ;; esac
            mkdir -p -- "$(dirname -- "$link")" && ln -sfnT -- "$2" "$link" && chown -h -- "$3" "$link""#
        );
        self.push("USER root".into());
        self.push(format!(
            "RUN {}",
            json!(["/bin/sh", "-c", script, "sh", name, pointee, owner])
        ));
        self.push(format!("USER {}", self.user));
    }
}

/// The step as a build's log shows it.
pub(super) fn describe(step: &Step) -> String {
    let text = format!("{} {}", step.kind, step.args.join(" "));
    escaped(text.chars().take(MAX_DESCRIPTION_CHARS).collect::<String>().trim_end())
}

/// A script that adds the user if it is missing. Alpine has only `adduser`.
fn add_user(name: &str) -> String {
    let add =
        format!("if command -v useradd >/dev/null; then useradd -m -s /bin/bash {name}; else adduser -D {name}; fi");
    format!("{{ id -u {name} >/dev/null 2>&1 || {add}; }}")
}

fn usual_home(user: &str) -> String {
    match user.split(':').next().unwrap_or(user) {
        "root" | "0" => "/root".to_owned(),
        name => format!("/home/{name}"),
    }
}

fn checked_user(user: &str) -> Result<&str, String> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
    };
    if user.splitn(2, ':').all(is_name) {
        Ok(user)
    } else {
        Err(format!("{user:?} is not USER or USER:GROUP"))
    }
}

fn one_line(path: &str) -> Result<&str, String> {
    if path.is_empty() || path.contains(['\n', '\r', '\0']) {
        return Err(format!("{path:?} is not a path on one line"));
    }
    Ok(path)
}

/// One word of a Dockerfile, in which only variables are expanded, as E2B's shell expands them.
fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}
