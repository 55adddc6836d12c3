//! Each file in `dockerfiles/` gives the same image as under `docker build`, on every backend.
//!
//! A first line `# flags: …` has the flags for both builds. The engine here is too old for heredocs, so a case with
//! heredocs has a `.reference.Dockerfile`, which gives Docker the same files through other instructions.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::common::busybox::machine_with_base_image;
use crate::common::{BACKENDS, Machine, host, json};

const MAKE_CONTEXT: &str = r#"
    umask 022; echo hunter2 >secret.txt; mkdir -p context/tree/sub context/tree/private context/logs/kept; cd context
    echo text >file.txt; echo spaced >'with space.txt'; : >empty; echo 'echo hi' >script.sh; chmod 775 script.sh
    echo readme >tree/sub/readme.md; echo other >tree/sub/other.md; echo hidden >tree/.hidden; echo key >tree/private/key
    head -c 300000 /dev/urandom >tree/large; ln -s sub/readme.md tree/link; ln -s /nowhere tree/dangling
    chmod 700 tree/private; chmod 600 tree/private/key; chmod 750 tree
    ln -s file.txt link-to-file; ln -s tree link-to-tree; ln -s /tree/.hidden absolute-link
    touch ignored.txt logs/a.log logs/kept/b.log logs/kept/c.tmp tree/sub/deep.tmp
    printf '%s\n' '# A comment' ignored.txt '**/*.tmp' logs '!logs/kept/*.log' >.dockerignore
    mkdir -p ../packed/top ../packed/implied; echo packed >../packed/top/file; touch ../packed/implied/file
    ln ../packed/top/file ../packed/top/hard; ln -s file ../packed/top/link; chmod 750 ../packed/top
    tar -C ../packed --owner=11 --group=12 --numeric-owner -cf archive.tar top implied/file
    gzip -k archive.tar; busybox bzip2 <archive.tar >archive.tar.bz2; xz -k archive.tar; echo plain | gzip >not-a-tar.gz"#;

/// BuildKit's versions differ in which of these they leave behind from mounts, so each counts only if it holds something.
const MOUNT_POINTS: [&str; 8] = ["run/secrets", "run", "var/cache", "var", "dev", "etc", "proc", "sys"];
const CONFIG_FIELDS: [&str; 11] = [
    "Env",
    "User",
    "WorkingDir",
    "Entrypoint",
    "Cmd",
    "Shell",
    "Labels",
    "ExposedPorts",
    "Volumes",
    "Healthcheck",
    "StopSignal",
];

/// Every path and every field of the configuration, each with a description.
type Facts = BTreeMap<String, String>;

fn members_of(tar: &[u8]) -> Vec<(String, tar::Header, Option<PathBuf>, Vec<u8>)> {
    let mut archive = tar::Archive::new(tar);
    let read = |entry: std::io::Result<tar::Entry<_>>| {
        let mut entry = entry.unwrap();
        let mut content = Vec::new();
        entry.read_to_end(&mut content).unwrap();
        let name = entry
            .path()
            .unwrap()
            .to_str()
            .unwrap()
            .trim_start_matches("./")
            .trim_matches('/')
            .to_owned();
        (
            name,
            entry.header().clone(),
            entry.link_name().unwrap().map(Into::into),
            content,
        )
    };
    archive.entries().unwrap().map(read).collect()
}

fn apply_layer(facts: &mut Facts, layer: &[u8]) {
    let members = members_of(layer);
    for (name, header, ..) in &members {
        let replaced = match name.strip_suffix(".wh..wh..opq") {
            Some(folder) => folder.to_owned(),
            None if name.contains(".wh.") || !header.entry_type().is_dir() => name.replace(".wh.", "") + "/",
            None => continue,
        };
        facts.retain(|path, _| {
            !path.starts_with(&replaced) && (name.ends_with(".opq") || format!("{path}/") != replaced)
        });
    }
    for (name, header, link, content) in members
        .into_iter()
        .filter(|(name, ..)| !name.contains(".wh.") && !name.is_empty())
    {
        let (kind, mode) = (header.entry_type(), header.mode().unwrap() & 0o7777);
        let owner = format!("{}:{}", header.uid().unwrap(), header.gid().unwrap());
        let description = match link {
            Some(target) if kind.is_hard_link() => facts[target.to_str().unwrap().trim_start_matches("./")].clone(),
            Some(target) => format!("link {owner} {target:?}"),
            None if content.len() > 200 => format!("{kind:?} {mode:o} {owner} {}", digest(&content)),
            None => format!("{kind:?} {mode:o} {owner} {:?}", String::from_utf8_lossy(&content)),
        };
        facts.insert(name, description);
    }
}

fn digest(content: &[u8]) -> u64 {
    std::hash::BuildHasher::hash_one(
        &std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default(),
        content,
    )
}

/// Reads what `docker save` or `sandkit images save` wrote.
fn facts_of(archive: &Path) -> Facts {
    let members = members_of(&std::fs::read(archive).unwrap());
    let member = |name: &str| {
        let find = |name: &str| members.iter().find(|member| member.0 == name).unwrap();
        match find(name) {
            // Docker stores a repeated layer as a link.
            (_, _, Some(target), _) => &find(target.to_str().unwrap().trim_start_matches("../")).3,
            (.., content) => content,
        }
    };
    let manifest = json(member("manifest.json"))[0].take();
    let mut facts = Facts::new();
    for layer in manifest["Layers"].as_array().unwrap() {
        apply_layer(&mut facts, member(layer.as_str().unwrap()));
    }
    // An engine puts this link in every container, so a build on the Docker backend may find it in its base.
    facts.remove("etc/mtab");
    for folder in MOUNT_POINTS {
        if !facts.keys().any(|path| path.starts_with(&format!("{folder}/"))) {
            facts.remove(folder);
        }
    }
    let config = json(member(manifest["Config"].as_str().unwrap()))["config"].take();
    let empty_values: [Value; 4] = ["null", r#""""#, "[]", "{}"].map(json);
    for field in CONFIG_FIELDS
        .into_iter()
        .filter(|field| !empty_values.contains(&config[field]))
    {
        facts.insert(format!("config {field}"), config[field].to_string());
    }
    // BuildKit writes `/` where the others leave the field empty.
    facts.retain(|name, value| name != "config WorkingDir" || value != r#""/""#);
    facts
}

fn differences(expected: &Facts, actual: &Facts) -> Vec<String> {
    let mut names = Vec::from_iter(expected.keys().chain(actual.keys()));
    names.sort_unstable();
    names.dedup();
    names.retain(|name| expected.get(*name) != actual.get(*name));
    let describe = |name: &&String| {
        format!(
            "{name}: Docker has {:?}, and sandkit {:?}",
            expected.get(*name),
            actual.get(*name)
        )
    };
    names.iter().map(describe).collect()
}

fn flags_of(dockerfile: &Path) -> String {
    let text = std::fs::read_to_string(dockerfile).unwrap();
    text.lines()
        .next()
        .unwrap()
        .strip_prefix("# flags:")
        .unwrap_or_default()
        .to_owned()
}

fn build_with_docker(machine: &Machine, dockerfile: &Path) -> Facts {
    let reference = Some(dockerfile.with_extension("reference.Dockerfile")).filter(|file| file.exists());
    // A newer client needs a plug-in for BuildKit. Debian's own drives the one that is built into the engine.
    let line = format!(
        "PATH=/usr/bin:$PATH; DOCKER_BUILDKIT=1 docker build -q --network none {} -f {} --iidfile id context 2>log || {{ tail -n 2 log; exit; }}
        docker save $(cat id) >docker.tar; docker rmi $(cat id) >/dev/null || true",
        flags_of(dockerfile),
        reference.as_deref().unwrap_or(dockerfile).display()
    );
    let printed = host(machine, &line);
    if !printed.starts_with("sha256:") {
        return [("a failure".to_owned(), printed)].into();
    }
    facts_of(&machine.path("docker.tar"))
}

#[test]
fn every_dockerfile_gives_the_image_that_docker_builds() {
    let machine = machine_with_base_image();
    host(&machine, &format!("docker load <base.tar; {MAKE_CONTEXT}"));
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/integration/dockerfiles");
    let mut dockerfiles = Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    dockerfiles
        .retain(|file| file.extension().unwrap() == "Dockerfile" && !file.to_str().unwrap().contains(".reference."));
    assert!(dockerfiles.len() >= 30);

    let mut faults = Vec::new();
    for dockerfile in dockerfiles {
        let case = dockerfile.file_stem().unwrap().display();
        let builds = BACKENDS.map(|backend| {
            let flags = flags_of(&dockerfile);
            let words = format!(
                "build --backend {backend} context -q -t localhost:1/{backend} -f {} {flags}",
                dockerfile.display()
            );
            machine.command(&words, None).spawn().unwrap()
        });
        let expected = build_with_docker(&machine, &dockerfile);
        for (backend, build) in BACKENDS.into_iter().zip(builds) {
            let output = build.wait_with_output().unwrap();
            if !output.status.success() {
                faults.push(format!(
                    "{case} on {backend}: {}",
                    String::from_utf8_lossy(&output.stderr)
                ));
                continue;
            }
            machine.ok(&format!("images save localhost:1/{backend} sandkit.tar"), None);
            let found = differences(&expected, &facts_of(&machine.path("sandkit.tar")));
            faults.extend(
                found
                    .iter()
                    .take(10)
                    .map(|difference| format!("{case} on {backend}: {difference}")),
            );
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
