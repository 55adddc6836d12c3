//! A service's `volumes` and `tmpfs`, and the top-level `volumes`.

use std::path::PathBuf;

use sandkit_core::{Capability, Mount, Result, Tmpfs};

use super::Service;
use super::service::read_labels;
use crate::yaml::{Field, Place, parse_size};

const SHARED_MEMORY: &str = "/dev/shm";

pub(crate) struct ServiceMount {
    pub(crate) place: Place,
    pub(crate) source: MountSource,
    pub(crate) target: String,
    pub(crate) is_read_only: bool,
    /// Whether an empty volume gets what the image has at the target.
    pub(crate) copies_image: bool,
}

impl ServiceMount {
    /// Gives `mount`, which has this one's source, this one's options.
    pub(crate) fn with_options(&self, mut mount: Mount) -> Mount {
        if self.is_read_only {
            mount = mount.into_read_only();
        }
        if self.copies_image { mount } else { mount.without_copy() }
    }
}

pub(crate) enum MountSource {
    /// A real path that the file may reach.
    Host {
        path: PathBuf,
        is_made_if_missing: bool,
    },
    /// The key of a top-level volume.
    Volume(String),
    AnonymousVolume,
    Tmpfs(Tmpfs),
}

/// A top-level volume.
pub(crate) struct VolumeSettings {
    pub(crate) place: Place,
    /// The volume's name on this host.
    pub(crate) name: String,
    pub(crate) is_external: bool,
    pub(crate) labels: Vec<(String, String)>,
}

impl VolumeSettings {
    pub(crate) fn read(fields: &[Field], group: &str) -> Result<Self> {
        let (mut name, mut is_external, mut labels) = (None, false, Vec::new());
        for (key, field) in fields.iter().map(Field::options).collect::<Result<Vec<_>>>()?.concat() {
            match key.as_str() {
                "name" => name = field.text_if_any()?,
                "external" => is_external = field.boolean()?,
                "labels" => labels.extend(read_labels(&field)?),
                "driver" if field.keyword()? == "local" => {}
                // Its options can bind any path of the host.
                "driver" | "driver_opts" => return Err(field.unsupported("use a plain volume, a host path or `tmpfs`")),
                _ => return Err(field.unknown()),
            }
        }
        let key = &fields[0].key;
        Ok(Self {
            place: fields[0].place.clone(),
            name: name.unwrap_or_else(|| {
                if is_external {
                    key.to_string()
                } else {
                    format!("{group}_{key}")
                }
            }),
            is_external,
            labels,
        })
    }
}

impl ServiceMount {
    fn new(item: &Field, source: MountSource, target: &str) -> Self {
        Self {
            place: item.place.clone(),
            source,
            target: target.trim_end_matches('/').to_owned(),
            is_read_only: false,
            copies_image: true,
        }
    }

    /// `[SOURCE:]TARGET[:OPTION,…]`.
    fn read_short(item: &Field) -> Result<Self> {
        let text = item.text()?;
        let (source, target, options) = match text.split(':').collect::<Vec<_>>()[..] {
            [target] => return Ok(Self::new(item, MountSource::AnonymousVolume, target)),
            [source, target] if !source.is_empty() => (source, target, ""),
            [source, target, options] if !source.is_empty() => (source, target, options),
            _ => {
                return Err(item.invalid("must be [SOURCE:]TARGET[:OPTIONS], with no part empty"));
            }
        };
        let source = if source.starts_with(['.', '/', '~']) {
            MountSource::Host {
                path: item.host_path(source)?,
                is_made_if_missing: true,
            }
        } else {
            MountSource::Volume(source.to_owned())
        };
        let mut mount = Self::new(item, source, target);
        for option in options.to_lowercase().split_terminator(',') {
            match option {
                "ro" | "rw" => mount.is_read_only = option == "ro",
                "nocopy" => mount.copies_image = false,
                // These concern only SELinux and Docker Desktop, and ask for nothing that is not so already.
                "z" | "cached" | "delegated" | "consistent" => {}
                _ => return Err(item.unsupported_value(option, "use ro, rw or nocopy")),
            }
        }
        Ok(mount)
    }

    fn read_long(item: &Field) -> Result<Self> {
        let mut mount = Self::new(item, MountSource::AnonymousVolume, "");
        let (mut kind, mut source, mut is_made_if_missing, mut tmpfs) = (String::new(), None, false, Tmpfs::new());
        for (key, field) in item.options()? {
            match key.as_str() {
                "type" => kind = field.keyword()?,
                "source" => source = field.text_if_any()?,
                "target" => field.text()?.trim_end_matches('/').clone_into(&mut mount.target),
                "read_only" => mount.is_read_only = field.boolean()?,
                "consistency" => {}
                "bind" | "volume" | "tmpfs" => {
                    for (option, value) in field.options()? {
                        match (key.as_str(), option.as_str()) {
                            ("bind", "create_host_path") => is_made_if_missing = value.boolean()?,
                            ("volume", "nocopy") => mount.copies_image = !value.boolean()?,
                            ("tmpfs", "size") => tmpfs = tmpfs.size(value.size()?),
                            ("tmpfs", "mode") => tmpfs = tmpfs.mode(read_yaml_mode(&value)?),
                            _ => return Err(value.unknown()),
                        }
                    }
                }
                _ => return Err(field.unknown()),
            }
        }
        mount.source = match (kind.as_str(), source) {
            ("bind", Some(path)) => MountSource::Host {
                path: item.host_path(&path)?,
                is_made_if_missing,
            },
            ("volume", Some(name)) => MountSource::Volume(name),
            ("volume", None) => MountSource::AnonymousVolume,
            ("tmpfs", None) => MountSource::Tmpfs(tmpfs),
            _ => return Err(item.invalid("needs the `type` bind with a `source`, volume, or tmpfs")),
        };
        Ok(mount)
    }
}

/// In YAML, only a number that starts with 0 is octal.
fn read_yaml_mode(field: &Field) -> Result<u32> {
    let text = field.keyword()?;
    match text.strip_prefix('0').filter(|digits| !digits.is_empty()) {
        Some(digits) => u32::from_str_radix(digits.trim_start_matches('o'), 8)
            .map_err(|_| field.invalid("must be a mode, such as 0755")),
        None => field.number(),
    }
}

impl Service {
    pub(super) fn read_volume(&mut self, item: &Field) -> Result<()> {
        let mount = if item.is_map() {
            ServiceMount::read_long(item)?
        } else {
            ServiceMount::read_short(item)?
        };
        self.add_mount(item, mount)
    }

    /// `TARGET[:OPTION,…]`.
    pub(super) fn read_tmpfs(&mut self, item: &Field) -> Result<()> {
        let text = item.text()?;
        let (target, options) = text.split_once(':').unwrap_or((&text, ""));
        let mut tmpfs = Tmpfs::new();
        for option in options.to_lowercase().split_terminator(',') {
            let unsupported = || item.unsupported_value(option, "use size=SIZE or mode=OCTAL");
            match option.split_once('=').unwrap_or((option, "")) {
                ("size", size) => tmpfs = tmpfs.size(parse_size(size).ok_or_else(unsupported)?),
                ("mode", mode) => tmpfs = tmpfs.mode(u32::from_str_radix(mode, 8).map_err(|_| unsupported())?),
                ("rw" | "exec" | "nosuid" | "nodev", "") => {}
                _ => return Err(unsupported()),
            }
        }
        self.add_mount(item, ServiceMount::new(item, MountSource::Tmpfs(tmpfs), target))
    }

    /// A later mount replaces an earlier one at the same target.
    fn add_mount(&mut self, item: &Field, mount: ServiceMount) -> Result<()> {
        const MAX_MOUNTS: usize = 256;
        if !mount.target.starts_with('/') {
            return Err(item.invalid("needs a target that is an absolute path, and not the root"));
        }
        if self.mounts.len() == MAX_MOUNTS {
            return Err(item.invalid(&format!("can have at most {MAX_MOUNTS} entries")));
        }
        match &mount.source {
            MountSource::Tmpfs(tmpfs) => {
                self.note_need(Capability::Tmpfs, item);
                if mount.target == SHARED_MEMORY {
                    self.limits.shared_memory = tmpfs.get_size().or(self.limits.shared_memory);
                    return Ok(());
                }
            }
            _ => self.note_need(Capability::Mounts, item),
        }
        self.mounts.retain(|earlier| earlier.target != mount.target);
        self.mounts.push(mount);
        Ok(())
    }
}
