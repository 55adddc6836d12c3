//! What Modal makes of a spec: the size that it gives, what it refuses, and its caveats.

use std::net::IpAddr;

use sandkit_core::{ByteSize, Caveat, CaveatScope, Error, ErrorKind, Result, Spec};
use sandkit_modal_protocol::sandboxes::Resources;
use sandkit_remote::settings::ImageMap;
use sandkit_remote::vendor::Size;

use crate::{images, tags};

/// Modal's default reservation, below which it may refuse a request.
const MIN_MEMORY_MIB: u64 = 128;
const MIN_CPUS: f64 = 0.125;
const MILLI_CPU_PER_CPU: f64 = 1000.0;

/// Modal counts in mebibytes, and in thousandths of a core.
pub(crate) fn round_size(size: Size) -> Size {
    let round_cpus = |cpus: f64| {
        // `ceil` alone would turn 1.1 into 1.101, since 1.1 * 1000 is slightly over 1100.
        let nearest = (cpus * MILLI_CPU_PER_CPU).round();
        let is_too_small = nearest / MILLI_CPU_PER_CPU < cpus;
        let milli_cpu = if is_too_small { nearest + 1.0 } else { nearest };
        (milli_cpu / MILLI_CPU_PER_CPU).max(MIN_CPUS)
    };
    Size {
        memory: size.memory_mib().map(|mib| ByteSize::mib(mib.max(MIN_MEMORY_MIB))),
        cpus: size.cpus.map(round_cpus),
    }
}

/// Both reserves and caps a rounded size. Modal may evict a sandbox that uses more memory than it has reserved.
pub(crate) fn resources_for(size: Size) -> Result<Resources> {
    let too_large = |_| Error::new(ErrorKind::LimitExceeded, "`memory` is more than Modal can give");
    let memory_mb = u32::try_from(size.memory_mib().unwrap_or(0)).map_err(too_large)?;
    #[allow(clippy::cast_possible_truncation, reason = "a spec has a few thousand CPUs at most")]
    let milli_cpu = (size.cpus.unwrap_or(0.0) * MILLI_CPU_PER_CPU).round() as u32;
    Ok(Resources {
        memory_mb,
        milli_cpu,
        memory_mb_max: memory_mb,
        milli_cpu_max: milli_cpu,
    })
}

pub(crate) fn refusals(spec: &Spec) -> Vec<Error> {
    Vec::from_iter(tags::check_labels(spec.get_labels()).err())
}

/// What `spawn` would say of the spec's image, which the setting `images` may map to another.
pub(crate) fn image_refusal(spec: &Spec, image_map: &ImageMap) -> Option<Error> {
    let image = spec.get_image().unwrap_or(&image_map.default_image);
    let name = image_map.resolve(crate::NAME, image).unwrap_or(image);
    images::check_name(name).err()
}

/// The caveats that every sandbox has.
pub(crate) fn general_caveats() -> Vec<Caveat> {
    vec![Caveat::new(
        "killable_watchdog",
        CaveatScope::Rare,
        "a command that runs as root can end the sandbox with `kill -9 -1`, or keep it running until `max_lifetime`",
        "set `user`, or lower `max_lifetime`",
    )]
}

/// The caveats that depend on the spec.
pub(crate) fn caveats(spec: &Spec) -> Vec<Caveat> {
    let rules = spec.get_network().destinations().unwrap_or_default();
    let is_name = |host: &str| host.parse::<IpAddr>().is_err() && !host.contains('/');
    // Any other sandbox may be given such a rule later.
    let scope = if rules.iter().any(|rule| is_name(&rule.host)) {
        CaveatScope::Always
    } else {
        CaveatScope::Rare
    };
    let mut caveats = vec![Caveat::new(
        "names_need_tls",
        scope,
        "a name in `allow` is reached only with TLS on port 443, so plain HTTP to it fails, as in Debian's `apt-get`",
        "use HTTPS, or allow the host's addresses",
    )];
    if spec.get_limits().memory.is_some() {
        caveats.push(Caveat::new(
            "memory_ends_sandbox",
            CaveatScope::Always,
            "Modal may end the whole sandbox when it goes over `memory`",
            "leave room in `memory`",
        ));
    }
    caveats
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_rounded_up_and_only_where_it_must_be() {
        let rounded = |bytes, cpus| {
            let size = round_size(Size {
                memory: Some(ByteSize::bytes(bytes)),
                cpus: Some(cpus),
            });
            let resources = resources_for(size).unwrap();
            (resources.memory_mb_max, resources.milli_cpu_max)
        };
        assert_eq!(rounded(512 << 20, 1.1), (512, 1100));
        assert_eq!(rounded((512 << 20) + 1, 0.3331), (513, 334));
        assert_eq!(rounded(16 << 20, 0.01), (128, 125));
        assert_eq!(
            resources_for(round_size(Size::default())).unwrap(),
            Resources::default()
        );
    }
}
