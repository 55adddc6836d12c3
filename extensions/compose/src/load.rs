//! Reads a project's files, with their overrides and includes, into one model. Everything here blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use sandkit_core::internal::{escaped, find_in_any_case};
use sandkit_core::{Error, ErrorKind, Result};

use crate::host_paths::{HostPaths, folder_of};
use crate::model::{self, Model, NetworkSettings, PullPolicy, Service, VolumeSettings};
use crate::variables::Variables;
use crate::yaml::{self, Field, Scope, invalid};
use crate::{Compose, env_file};

const MAX_FILES: usize = 64;
const MAX_SERVICES: usize = 100;
const MAX_GROUP_LENGTH: usize = 63;
const NAME_VARIABLE: &str = "COMPOSE_PROJECT_NAME";
const PROFILES_VARIABLE: &str = "COMPOSE_PROFILES";

/// The top-level entries of all files. An entry has one field from each file that mentions it.
#[derive(Default)]
struct Loader {
    services: BTreeMap<String, Vec<Field>>,
    networks: BTreeMap<String, Vec<Field>>,
    volumes: BTreeMap<String, Vec<Field>>,
    /// The files that have been read, so that two includes of one file count once.
    read_files: BTreeSet<PathBuf>,
    /// The files whose includes are being read.
    open_files: Vec<PathBuf>,
}

pub(crate) fn load(compose: &Compose) -> Result<Model> {
    let own_folders = compose.files.iter().map(|file| folder_of(file));
    let host_paths = Rc::new(HostPaths::new(
        own_folders.chain(compose.allowed_paths.iter().map(PathBuf::as_path)),
    )?);
    let folder = host_paths.confine(match &compose.harness {
        Some(harness) => &harness.project_folder,
        None => folder_of(&compose.files[0]),
    })?;
    if compose.are_files_found {
        compose
            .files
            .iter()
            .try_for_each(|file| host_paths.confine(file).map(drop))?;
    }
    let mut variables = Variables::default();
    for (name, value) in &compose.variables {
        variables.set(name, value);
    }
    let mut scope = new_scope(folder.clone(), &variables, &compose.env_files, &host_paths)?;
    let documents = compose
        .files
        .iter()
        .map(|file| yaml::read(file))
        .collect::<Result<Vec<_>>>()?;
    let roots_in = |scope: &Rc<Scope>| {
        Vec::from_iter(
            documents
                .iter()
                .map(|node| Field::root(Rc::clone(node), Rc::clone(scope))),
        )
    };

    let group = match &compose.group {
        Some(name) => name.clone(),
        None => default_group(&scope, &roots_in(&scope))?,
    };
    let mut variables = scope.variables.clone();
    variables.set(NAME_VARIABLE, &group);
    let mut profiles = compose.profiles.clone();
    profiles.extend(
        variables
            .get(PROFILES_VARIABLE)
            .unwrap_or_default()
            .split_terminator(',')
            .map(|name| name.trim().to_owned()),
    );
    scope = Rc::new(Scope {
        folder: folder.clone(),
        variables,
        host_paths,
    });

    let mut loader = Loader::default();
    loader.open_files.extend(compose.files[0].canonicalize());
    loader.add_project(&roots_in(&scope))?;
    let mut model = loader.into_model(group, folder, &profiles).map_err(|error| {
        let missed_names = scope.variables.missed_names().join(", ");
        match error.kind() {
            // An empty value is the likeliest reason for a malformed one.
            ErrorKind::InvalidInput if !missed_names.is_empty() => error.with_fix(format!(
                "pass each of these, which have no value, with --env: {missed_names}"
            )),
            _ => error,
        }
    })?;
    if model.services.is_empty() {
        return Err(invalid(format!(
            "{} has no service to start",
            compose.files[0].display()
        )));
    }
    for service in &mut model.services {
        let replacement = compose
            .harness
            .as_ref()
            .and_then(|harness| harness.replaced_images.get(&service.name));
        if let Some(image) = replacement {
            service.build = None;
            service.pull_policy = PullPolicy::Missing;
            service.image = Some((service.place.clone(), image.clone()));
        }
    }
    let not_set = |name| format!("the variable {name} has no value: pass it with --env {name}");
    model
        .notices
        .extend(scope.variables.missed_names().into_iter().map(not_set));
    Ok(model)
}

/// `outer` wins over the `env_files`, of which the default is the folder's `.env`.
fn new_scope(
    folder: PathBuf,
    outer: &Variables,
    env_files: &[PathBuf],
    host_paths: &Rc<HostPaths>,
) -> Result<Rc<Scope>> {
    let default_file = env_files
        .is_empty()
        .then(|| find_in_any_case(&folder, &[".env"]))
        .flatten();
    let default_file = default_file.map(|file| host_paths.confine(&file)).transpose()?;
    let mut variables = outer.clone();
    for file in env_files.iter().chain(&default_file) {
        for (name, value) in env_file::read(file, &variables)? {
            variables.set(&name, outer.get(&name).unwrap_or(&value));
        }
    }
    Ok(Rc::new(Scope {
        folder,
        variables,
        host_paths: Rc::clone(host_paths),
    }))
}

/// Compose's name for the project, cut down to what a group's name can hold.
fn default_group(scope: &Scope, roots: &[Field]) -> Result<String> {
    let mut name = scope
        .folder
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    for root in roots {
        if let Some((_, field)) = root.options()?.iter().find(|(key, _)| key == "name") {
            name = field.text()?;
        }
    }
    let name = scope.variables.get(NAME_VARIABLE).unwrap_or(&name).to_lowercase();
    let kept = name.chars().filter(|c| c.is_ascii_alphanumeric() || "-_".contains(*c));
    let kept: String = kept.take(MAX_GROUP_LENGTH).collect();
    match kept.trim_matches(['-', '_']) {
        "" => {
            Err(invalid(format!("no group can be named after `{}`", escaped(&name))).with_fix("name one with --group"))
        }
        name => Ok(name.to_owned()),
    }
}

impl Loader {
    /// Adds a file and its overrides. Their services must differ from those of every other project.
    fn add_project(&mut self, roots: &[Field]) -> Result<()> {
        let mut services: BTreeMap<String, Vec<Field>> = BTreeMap::new();
        for root in roots {
            for (key, field) in root.options()? {
                let entries = match key.as_str() {
                    "services" => &mut services,
                    "networks" => &mut self.networks,
                    "volumes" => &mut self.volumes,
                    "include" => {
                        field.items().iter().try_for_each(|item| self.include(item))?;
                        continue;
                    }
                    // The specification has dropped `version`.
                    "name" | "version" => continue,
                    _ => return Err(field.unknown()),
                };
                for entry in field
                    .entries()?
                    .into_iter()
                    .filter(|entry| key != "services" || is_service(entry))
                {
                    entries.entry(entry.key.to_string()).or_default().push(entry);
                }
            }
        }
        for (name, fields) in services {
            if let Some(earlier) = self.services.get(&name) {
                return Err(fields[0].invalid(&format!("is defined at {} too", earlier[0].place)));
            }
            if self.services.len() == MAX_SERVICES {
                let message = format!("a project can have at most {MAX_SERVICES} services");
                return Err(fields[0].place.blame(Error::new(ErrorKind::LimitExceeded, message)));
            }
            self.services.insert(name, fields);
        }
        Ok(())
    }

    fn include(&mut self, item: &Field) -> Result<()> {
        let paths_in = |field: &Field| {
            field
                .texts()?
                .iter()
                .map(|path| field.host_path(path))
                .collect::<Result<Vec<_>>>()
        };
        let (mut files, mut env_files, mut folder) = (Vec::new(), Vec::new(), None);
        if item.is_map() {
            for (key, field) in item.options()? {
                match key.as_str() {
                    "path" => files = paths_in(&field)?,
                    "env_file" => env_files = paths_in(&field)?,
                    "project_directory" => folder = Some(field.host_path(&field.text()?)?),
                    _ => return Err(field.unknown()),
                }
            }
        } else {
            files = paths_in(item)?;
        }
        let first = files.first().ok_or_else(|| item.invalid("needs a `path`"))?;
        if self.open_files.contains(first) {
            return Err(item.invalid("leads back to a file that includes this one"));
        }
        if self.read_files.contains(first) {
            return Ok(());
        }
        self.read_files.extend(files.iter().cloned());
        if self.read_files.len() > MAX_FILES || files.len() > MAX_FILES {
            let message = format!("a project can include at most {MAX_FILES} files");
            return Err(item.place.blame(Error::new(ErrorKind::LimitExceeded, message)));
        }
        let folder = folder.unwrap_or_else(|| folder_of(first).to_owned());
        let read = || {
            env_files
                .iter()
                .chain(&files)
                .try_for_each(|file| require_regular_file(file))?;
            let scope = new_scope(folder, &item.scope.variables, &env_files, &item.scope.host_paths)?;
            files
                .iter()
                .map(|file| Ok(Field::root(yaml::read(file)?, Rc::clone(&scope))))
                .collect::<Result<Vec<_>>>()
        };
        let roots = read().map_err(|error| item.blame(error))?;
        self.open_files.push(first.clone());
        self.add_project(&roots)?;
        self.open_files.pop();
        Ok(())
    }

    fn into_model(self, group: String, folder: PathBuf, profiles: &BTreeSet<String>) -> Result<Model> {
        let mut model = Model {
            group,
            folder,
            ..Model::default()
        };
        let mut unused_profiles = profiles.clone();
        for fields in self.services.values() {
            let own_profiles = profiles_of(fields)?;
            unused_profiles.retain(|name| name != "*" && !own_profiles.contains(name));
            if own_profiles.is_empty() || profiles.contains("*") || !own_profiles.is_disjoint(profiles) {
                model.services.push(Service::read(fields, &mut model.notices)?);
            }
        }
        model.notices.extend(
            unused_profiles
                .iter()
                .map(|name| format!("no service has the profile `{}`", escaped(name))),
        );
        // As in Compose, a network or a volume that no service uses does not count.
        for service in &model.services {
            for name in service.networks.keys().filter(|name| self.networks.contains_key(*name)) {
                model
                    .networks
                    .insert(name.clone(), NetworkSettings::read(&self.networks[name])?);
            }
            for name in service.volume_names().filter(|name| self.volumes.contains_key(*name)) {
                model.volumes.insert(
                    name.to_owned(),
                    VolumeSettings::read(&self.volumes[name], &model.group)?,
                );
            }
        }
        model::connect(&mut model)?;
        Ok(model)
    }
}

/// A service may be called `x-ray`, while `x-defaults` with no image is only a place for an anchor.
fn is_service(entry: &Field) -> bool {
    let has_image = |options: Vec<(String, Field)>| options.iter().any(|(key, _)| key == "image" || key == "build");
    !entry.key.starts_with("x-") || entry.options().is_ok_and(has_image)
}

fn profiles_of(fields: &[Field]) -> Result<BTreeSet<String>> {
    let mut profiles = BTreeSet::new();
    for field in fields {
        for (_, list) in field.options()?.iter().filter(|(key, _)| key == "profiles") {
            profiles.extend(list.texts()?);
        }
    }
    Ok(profiles)
}

/// Reading a pipe that a stranger's folder holds would never end.
pub(crate) fn require_regular_file(file: &Path) -> Result<()> {
    if file.metadata().is_ok_and(|metadata| !metadata.is_file()) {
        return Err(invalid(format!(
            "{} is not a regular file",
            escaped(&file.to_string_lossy())
        )));
    }
    Ok(())
}
