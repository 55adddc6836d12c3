//! `build`, and the build that `--image` asks for by naming a Dockerfile.

use std::path::Path;
use std::sync::Mutex;

use sandkit::build::{Build, BuildEvent};
use sandkit::internal::{PrintableLines, is_image_reference, read_capped};
use sandkit::{Backend, ByteSize, Capability, Error, ErrorKind, Result, Secret, Spec};
use sandkit_support::lock;
use serde_json::json;

use crate::args::BuildArgs;
use crate::backends::BackendChoice;
use crate::config::set_if_some;
use crate::streams::write_now;
use crate::{print, values};

/// BuildKit's limit.
const MAX_SECRET_SIZE: ByteSize = ByteSize::kib(500);

pub(crate) async fn build(choice: &BackendChoice, args: BuildArgs) -> Result<u8> {
    let mut build = Build::new(args.folder);
    build = set_if_some(build, args.file, Build::file);
    build = set_if_some(build, args.target, Build::target);
    build = set_if_some(build, args.network, Build::network);
    build = set_if_some(build, args.memory, Build::memory);
    build = set_if_some(build, args.cpus, Build::cpus);
    build = set_if_some(build, args.disk, Build::disk);
    build = args.allow.into_iter().fold(build, Build::allow);
    build = args
        .label
        .into_iter()
        .fold(build, |build, (key, value)| build.label(key, value));
    for text in &args.build_arg {
        let (name, value) = values::given_or_inherited(text)?;
        build = build.arg(name, value);
    }
    if args.no_cache {
        build = build.no_cache();
    }
    let (Some((name, other_names)), false) = (args.tag.split_first(), args.check) else {
        return build.check().await.map(|()| 0);
    };
    let backend = choice.open().await?;
    for text in &args.secret {
        build = with_secret(build, text)?;
    }
    for other_name in other_names {
        // A malformed name is refused before the build.
        backend.named_image(other_name).await?;
    }
    let printer = BuildPrinter::default();
    let is_quiet = args.quiet;
    build = build.on_event(move |event| {
        if !is_quiet || matches!(event, BuildEvent::Notice(_)) {
            printer.print("", event);
        }
    });
    let report = build.run(&backend, name).await?;
    for other_name in other_names {
        backend.tag_image(name, other_name).await?;
    }
    if args.format.json {
        return print::line(json!({
            "name": report.name,
            "image_id": report.image_id,
            "steps": report.steps,
            "cached_steps": report.cached_steps,
        }));
    }
    print::line(report.name)
}

/// No error quotes `text`, which may hold a value that was typed there by mistake.
fn with_secret(build: Build, text: &str) -> Result<Build> {
    if !text.contains('=') {
        return Ok(build.secret(text.parse::<Secret>()?.read_from_env()?));
    }
    let malformed = || {
        Error::new(
            ErrorKind::InvalidInput,
            "write a secret as id=ID,src=FILE, id=ID,env=NAME or NAME@HOST",
        )
    };
    let (mut id, mut file, mut variable, mut is_variable) = (None, None, None, false);
    for field in text.split(',') {
        match field.split_once('=').ok_or_else(malformed)? {
            ("id", value) => id = Some(value),
            ("src" | "source", value) => file = Some(value),
            ("env", value) => variable = Some(value),
            ("type", kind @ ("file" | "env")) => is_variable = kind == "env",
            _ => return Err(malformed()),
        }
    }
    let id = id.ok_or_else(malformed)?;
    let content = match (file, variable) {
        (Some(file), None) if !is_variable => read_capped(Path::new(file), MAX_SECRET_SIZE)?,
        (Some(_), Some(_)) => return Err(malformed()),
        _ => values::given_or_inherited(variable.or(file).unwrap_or(id))?
            .1
            .into_bytes(),
    };
    Ok(build.mounted_secret(id, content))
}

/// If the spec's image is a Dockerfile or its folder, builds that under the spec's network, and names the result instead.
pub(crate) async fn with_built_image(backend: &Backend, spec: Spec) -> Result<Spec> {
    let Some((name, build)) = spec
        .get_image()
        .filter(|name| *name != "host")
        .and_then(|name| Some((name, Build::find(name)?)))
    else {
        return Ok(spec);
    };
    // After `build app -t app`, the name `app` means the image, and `./app` the folder.
    if is_image_reference(name) && backend.capabilities().supports(Capability::Images) {
        let is_named = |ready: &sandkit::ImageInfo| ready.name.strip_suffix(":latest").unwrap_or(&ready.name) == name;
        if backend.images().await?.iter().any(is_named) {
            return Ok(spec);
        }
    }
    let printer = BuildPrinter::default();
    let build = spec
        .get_secrets()
        .iter()
        .cloned()
        .fold(build.network(spec.get_network()), Build::secret);
    let build = build.on_event(move |event| printer.print_unless_cached("", event));
    let report = build.run_unnamed(backend).await?;
    Ok(spec.with_image(report.name))
}

/// Shows a build's steps and their output on stderr.
#[derive(Default)]
pub(crate) struct BuildPrinter {
    lines: Mutex<PrintableLines>,
}

impl BuildPrinter {
    pub(crate) fn print_unless_cached(&self, prefix: &str, event: BuildEvent<'_>) {
        if !matches!(event, BuildEvent::Step { is_cached: true, .. }) {
            self.print(prefix, event);
        }
    }

    fn print(&self, prefix: &str, event: BuildEvent<'_>) {
        let mut lines = lock(&self.lines);
        match event {
            BuildEvent::Output(data) => print_output(lines.push(data)),
            BuildEvent::Step {
                number,
                total,
                text,
                is_cached,
                ..
            } => {
                print_output(lines.finish_line());
                print::note(format_args!(
                    "{prefix}[{number}/{total}] {text}{}",
                    if is_cached { " (cached)" } else { "" }
                ));
            }
            BuildEvent::Notice(text) => print::note(format_args!("{prefix}{text}")),
            _ => {}
        }
    }
}

impl Drop for BuildPrinter {
    fn drop(&mut self) {
        print_output(lock(&self.lines).finish_line());
    }
}

fn print_output(lines: impl IntoIterator<Item = String>) {
    for line in lines {
        write_now(std::io::stderr(), format!("  {line}\n").as_bytes()).ok();
    }
}
