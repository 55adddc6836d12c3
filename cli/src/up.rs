//! `up` and `down`: start a compose file's services as a detached group, and end a group.

use sandkit::compose::{self, Compose, ComposeEvent, Project, SERVICE_LABEL};
use sandkit::{Capability, Result, Spec};
use serde_json::{Map, json};

use crate::args::{DownArgs, GrantArgs, UpArgs};
use crate::backends::{self, BackendChoice};
use crate::build::BuildPrinter;
use crate::config::set_if_some;
use crate::{caveats, holder, lifecycle, print, signals, values};

pub(crate) async fn up(choice: &BackendChoice, args: UpArgs) -> Result<u8> {
    let compose = describe(&args)?;
    let summary = compose.check().await?;
    if args.check {
        summary.notices.iter().for_each(print::note);
        return print::lines(summary.services);
    }
    let backend = backends::recorded(choice.open().await?)?;
    let needs_client = summary.services.len() > 1 || args.grants.network.is_some() || !args.grants.allow.is_empty();
    let needs_holder =
        summary.publishes_ports || (needs_client && !backend.capabilities().supports(Capability::DetachedEgress));
    if needs_holder && !args.hold {
        return holder::start_and_relay().await;
    }
    signals::unless_interrupted(async {
        let project = compose.up(&backend).await?;
        let printed = print_project(&project, args.format.json);
        if !matches!(printed, Ok(0)) {
            // Nobody has learnt that the services run.
            return project.down().await.and(printed);
        }
        if args.hold {
            holder::hold(project).await
        } else {
            printed
        }
    })
    .await
}

fn describe(args: &UpArgs) -> Result<Compose> {
    let mut compose = match args.file.first() {
        Some(folder) if folder.is_dir() => Compose::find(folder)?,
        Some(file) => Compose::new(file),
        None => Compose::find(".")?,
    };
    compose = args.file.iter().skip(1).fold(compose, Compose::override_with);
    compose = set_if_some(compose, args.group.as_ref(), Compose::group);
    compose = set_if_some(compose, args.lifetime, Compose::lifetime);
    compose = args.env_file.iter().fold(compose, Compose::env_file);
    compose = args.profile.iter().fold(compose, Compose::profile);
    for text in &args.env {
        let (name, value) = values::given_or_inherited(text)?;
        compose = compose.variable(name, value);
    }
    if args.no_ports {
        compose = compose.no_ports();
    }
    let printer = BuildPrinter::default();
    Ok(with_grants(compose, &args.grants)
        .detached()
        .on_event(move |event| match event {
            ComposeEvent::Build(service, event) => printer.print_unless_cached(&format!("{service}: "), event),
            ComposeEvent::Started(service) => print::note(format_args!("{service} has started")),
            ComposeEvent::Healthy(service) => print::note(format_args!("{service} is healthy")),
            ComposeEvent::Completed(service) => print::note(format_args!("{service} has completed")),
            ComposeEvent::Notice(text) => print::note(text),
            _ => {}
        }))
}

fn with_grants(mut compose: Compose, grants: &GrantArgs) -> Compose {
    compose = set_if_some(compose, grants.network.clone(), Compose::network);
    compose = grants.allow.iter().fold(compose, Compose::allow);
    compose = grants.allow_path.iter().fold(compose, Compose::allow_path);
    compose = grants.allow_volume.iter().fold(compose, Compose::allow_volume);
    if grants.allow_privilege_escalation {
        compose = compose.allow_privilege_escalation();
    }
    if grants.tag_images {
        compose.tag_images()
    } else {
        compose
    }
}

fn print_project(project: &Project, as_json: bool) -> Result<u8> {
    if let Some(sandbox) = project.services().values().next() {
        caveats::report(sandbox, &Spec::image(project.group()));
    }
    for published in project.ports() {
        print::note(format_args!(
            "{}:{} is at {}",
            published.service,
            published.port,
            published.preview.address()
        ));
    }
    let ids = project
        .services()
        .iter()
        .map(|(name, sandbox)| (name.clone(), sandbox.id().to_string()));
    if as_json {
        let services: Map<_, _> = ids.map(|(name, id)| (name, id.into())).collect();
        return print::line(json!({ "group": project.group(), "services": services }));
    }
    let mut rows = vec![["SERVICE", "ID", "GROUP"].map(String::from)];
    rows.extend(ids.map(|(name, id)| [name, id, project.group().to_owned()]));
    print::line(print::table(&rows))
}

/// Stops a group's services gracefully, and tears its members down. A group that has none is not a failure.
pub(crate) async fn down(choice: &BackendChoice, args: DownArgs) -> Result<u8> {
    let members = lifecycle::members_of(choice, &args.group).await?;
    if members.is_empty() {
        print::note(format_args!("the group `{}` has no member", args.group));
    }
    let mut services = Vec::new();
    for member in members
        .iter()
        .filter(|member| member.labels.contains_key(SERVICE_LABEL))
    {
        // `rm` meets any fault again, and reports it.
        services.extend(choice.connect(&member.id).await);
    }
    compose::stop_services(&services).await;
    let code = crate::remove::remove_ids(choice, &Vec::from_iter(members.into_iter().map(|member| member.id))).await?;
    if args.volumes {
        for name in compose::remove_volumes(&choice.open().await?, &args.group).await? {
            print::note(format_args!("deleted the volume {name}"));
        }
    } else {
        compose::remove_anonymous_volumes(&choice.open().await?, &args.group).await?;
    }
    Ok(code)
}
