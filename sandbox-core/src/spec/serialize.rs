//! Serialises a spec, in the form of a spec file.

use std::time::Duration;

use serde::ser::{Error, SerializeMap};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;

use super::Spec;
use crate::{ByteSize, Network};

/// serde_json reads a number of up to this many digits exactly, and may be off in the last bit of a longer one.
const MAX_EXACT_DIGITS: usize = 15;

/// Writes only the options that are set, and no secret's value. An option that would not load back is an error that
/// names it.
impl Serialize for Spec {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // This pattern has no `..`, so a new option does not compile until it is written here.
        let Self {
            image,
            env,
            workdir,
            user,
            shell,
            memory,
            cpus,
            pids,
            disk,
            shared_memory,
            lifetime,
            labels,
            mounts,
            network,
            allow,
            secrets,
            group,
            hostname,
            peers,
            run_entrypoint,
            wait_healthy,
            image_as_is,
            min_isolation,
            allow_privilege_escalation,
            after_restore,
            flatten_owners,
            files_only,
            persistent,
            stop_when_idle,
            detached,
            snapshot,
            archive,
            origin,
        } = self;
        if origin.is_some() {
            return Err(S::Error::custom(
                "the spec's `origin` cannot be written: it is a saved state that a restore has opened for a driver",
            ));
        }
        let mut options = OptionWriter(serializer.serialize_map(None)?);
        options.write("image", image.as_ref())?;
        options.write("snapshot", snapshot.as_ref())?;
        options.write("archive", archive.as_ref())?;
        options.write("workdir", workdir.as_ref())?;
        options.write("user", user.as_ref())?;
        options.write("shell", shell.as_ref())?;
        options.write("memory", memory.map(size_text))?;
        options.write("cpus", cpus.map(exact_number))?;
        options.write("pids", pids.as_ref())?;
        options.write("disk", disk.map(size_text))?;
        options.write("shared_memory", shared_memory.map(size_text))?;
        options.write("lifetime", lifetime.map(duration_text))?;
        options.write("stop_when_idle", stop_when_idle.map(duration_text))?;
        options.write("network", network.as_ref().map(network_value))?;
        options.write("allow", unless_empty(allow))?;
        options.write("group", group.as_ref())?;
        options.write("hostname", hostname.as_ref())?;
        options.write("min_isolation", min_isolation.as_ref())?;
        options.write("after_restore", after_restore.as_ref())?;
        for (key, is_set) in [
            ("detached", detached),
            ("persistent", persistent),
            ("run_entrypoint", run_entrypoint),
            ("wait_healthy", wait_healthy),
            ("image_as_is", image_as_is),
            ("allow_privilege_escalation", allow_privilege_escalation),
            ("flatten_owners", flatten_owners),
            ("files_only", files_only),
        ] {
            options.write(key, is_set.then_some(true))?;
        }
        options.write("env", unless_empty(env))?;
        options.write("labels", unless_empty(labels))?;
        options.write("peers", peers.as_ref())?;
        options.write("mounts", unless_empty(mounts))?;
        options.write("secrets", unless_empty(secrets))?;
        options.0.end()
    }
}

struct OptionWriter<M>(M);

impl<M: SerializeMap> OptionWriter<M> {
    /// Writes an option that is set, after checking that a spec with only that option would load.
    fn write(&mut self, key: &str, value: Option<impl Serialize>) -> Result<(), M::Error> {
        let Some(value) = value else { return Ok(()) };
        serde_json::to_value(&value)
            .and_then(|value| Spec::deserialize(Value::from_iter([(key, value)])))
            .map_err(|cause| M::Error::custom(format!("the spec's `{key}` cannot be written: {cause}")))?;
        self.0.serialize_entry(key, &value)
    }
}

fn unless_empty<'a, T>(collection: &'a T) -> Option<&'a T>
where
    &'a T: IntoIterator,
{
    collection.into_iter().next().map(|_| collection)
}

fn size_text(size: ByteSize) -> String {
    size.to_string()
}

fn duration_text(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

fn exact_number(number: f64) -> Value {
    let text = number.to_string();
    if text.len() <= MAX_EXACT_DIGITS {
        number.into()
    } else {
        text.into()
    }
}

/// Not `Network`'s own form, which some YAML libraries would write as a tag.
fn network_value(network: &Network) -> Value {
    match network {
        Network::Allow(rules) => Value::from_iter([("allow", rules.as_slice())]),
        mode => mode.to_string().into(),
    }
}
