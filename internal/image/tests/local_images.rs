//! Unpacking, on images written entry by entry.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use sandkit_core::driver::Reporter;
use sandkit_core::internal::Home;
use sandkit_core::{ErrorKind, Result};
use sandkit_image::{DiskTools, Freshness, ImageFormat, Source, Store, UnpackedImage, own_architecture};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::EntryType;

/// `NAME/` is a read-only folder, `NAME -> T` a link, `NAME == T` a hard link, and any other a file
/// that holds its name.
fn layer(entries: &[&str]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for entry in entries {
        let (name, kind, target) = match entry.split(' ').collect::<Vec<_>>()[..] {
            [name, "->", target] => (name, EntryType::Symlink, target),
            [name, "==", target] => (name, EntryType::Link, target),
            _ => (
                *entry,
                if entry.ends_with('/') {
                    EntryType::Directory
                } else {
                    EntryType::Regular
                },
                "",
            ),
        };
        let (mut header, content) = (tar::Header::new_gnu(), if kind.is_file() { name } else { "" });
        // By hand, since the builder refuses the names that matter most here.
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o555);
        header.set_size(content.len() as u64);
        header.set_cksum();
        archive.append(&header, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

struct Bench(tempfile::TempDir);

impl Bench {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn store(&self) -> Store {
        Store::new(Home::at(self.path("home")).unwrap(), "test")
    }

    async fn ensure(&self, name: &str) -> Result<UnpackedImage> {
        self.store()
            .ensure(
                self.path(name).to_str().unwrap(),
                Freshness::Cached,
                &Reporter::default(),
            )
            .await
    }

    fn blob(&self, bytes: &[u8]) -> Value {
        fs::create_dir_all(self.path("oci/blobs/sha256")).unwrap();
        fs::write(self.path("oci/blobs").join(digest(bytes).replace(':', "/")), bytes).unwrap();
        json!({ "digest": digest(bytes), "size": bytes.len() })
    }

    /// Stores the layers plain, gzip and zstd in turn.
    fn manifest(&self, architecture: &str, layers: &[Vec<u8>]) -> Value {
        let stored = layers.iter().enumerate().map(|(index, plain)| match index % 3 {
            0 => self.blob(plain),
            1 => {
                let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                gzip.write_all(plain).unwrap();
                self.blob(&gzip.finish().unwrap())
            }
            _ => self.blob(&zstd::encode_all(&plain[..], 1).unwrap()),
        });
        let (platform, digests) = (
            json!({ "os": "linux", "architecture": architecture }),
            layers.iter().map(|plain| digest(plain)),
        );
        let config = json!({ "os": "linux", "architecture": architecture, "config": { "User": architecture }, "rootfs": { "diff_ids": digests.collect::<Value>() } });
        let manifest =
            json!({ "config": self.blob(config.to_string().as_bytes()), "layers": stored.collect::<Value>() });
        let mut descriptor = self.blob(manifest.to_string().as_bytes());
        descriptor["platform"] = platform;
        descriptor
    }

    fn layout(&self, manifests: &[Value]) {
        fs::write(self.path("oci/oci-layout"), "{}").unwrap();
        fs::write(
            self.path("oci/index.json"),
            json!({ "manifests": manifests }).to_string(),
        )
        .unwrap();
    }

    async fn unpack(&self, layers: &[&[&str]]) -> Result<UnpackedImage> {
        self.layout(&[self.manifest(
            own_architecture(),
            &layers.iter().map(|entries| layer(entries)).collect::<Vec<_>>(),
        )]);
        self.ensure("oci").await
    }

    fn cached_folders(&self) -> usize {
        let entries = self.path("home/cache/images-v1").read_dir().unwrap().flatten();
        entries
            .flat_map(|kind| kind.path().read_dir().into_iter().flatten().flatten())
            .filter(|entry| entry.path().is_dir())
            .count()
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        std::process::Command::new("chmod")
            .args(["-R", "u+rwX"])
            .arg(self.0.path())
            .status()
            .unwrap();
    }
}

fn names(root: &Path) -> String {
    names_in_overlay(&[root.to_owned()])
}

/// What an overlay of `layers`, topmost first, would show.
fn names_in_overlay(layers: &[PathBuf]) -> String {
    let mut shown = BTreeSet::<PathBuf>::new();
    for layer in layers.iter().rev() {
        for entry in walkdir::WalkDir::new(layer)
            .min_depth(1)
            .into_iter()
            .map(|entry| entry.unwrap())
        {
            let name = entry.path().strip_prefix(layer).unwrap();
            if !entry.file_type().is_dir() {
                shown.retain(|path| !path.starts_with(name));
            }
            // A character device is a whiteout.
            if !entry.file_type().is_char_device() {
                shown.insert(name.to_owned());
            }
        }
    }
    Vec::from_iter(shown.iter().map(|path| path.display().to_string())).join(" ")
}

#[tokio::test]
async fn layers_apply_in_order_with_whiteouts_and_links() {
    let bench = Bench::new();
    let root = bench
        .unpack(&[
            &[
                "gone",
                "tree/",
                "tree/a",
                "opaque/old",
                "opaque/sub/old",
                "swap/inner",
                "usr/lib/",
                "lib -> /usr/lib",
                "one",
            ],
            // The opaque mark comes after what its own layer adds, which must stay.
            &[
                ".wh.gone",
                ".wh.tree",
                "opaque/sub/new",
                "opaque/.wh..wh..opq",
                "swap",
                "two == one",
            ],
            &["lib/through-link", "tree/again", ".wh.never-there"],
        ])
        .await
        .unwrap();
    assert_eq!(
        names_in_overlay(&root.layers),
        "lib one opaque opaque/sub opaque/sub/new swap tree tree/again two usr usr/lib usr/lib/through-link"
    );
    let stat = |name| {
        root.layers
            .iter()
            .find_map(|layer| layer.join(name).metadata().ok())
            .unwrap()
    };
    assert_eq!(
        (stat("one").ino(), stat("usr/lib").mode() & 0o777),
        (stat("two").ino(), 0o555)
    );
}

#[tokio::test]
async fn images_share_their_common_layers_until_the_last_is_pruned() {
    let bench = Bench::new();
    let first = bench.unpack(&[&["base"], &["first"]]).await.unwrap();
    let second = bench.unpack(&[&["base"], &["second", ".wh.base"]]).await.unwrap();
    assert_eq!(first.layers[1], second.layers[1]);
    assert_eq!(names_in_overlay(&second.layers), "second");
    let [own_layer, shared_layer] = <[_; 2]>::try_from(second.layers.clone()).unwrap();

    drop(second);
    bench.store().prune(Vec::new()).await.unwrap();
    assert_eq!(names_in_overlay(&first.layers), "base first");
    assert!(!own_layer.exists());
    drop(first);
    bench.store().prune(Vec::new()).await.unwrap();
    assert!(!shared_layer.exists());
}

#[tokio::test]
async fn nothing_is_written_changed_or_linked_outside_the_root() {
    let bench = Bench::new();
    fs::create_dir(bench.path("outside")).unwrap();
    fs::write(bench.path("outside/victim"), "safe").unwrap();
    let outside = bench.path("outside").display().to_string();
    let facts = || {
        [bench.path("outside"), bench.path("outside/victim")].map(|path| {
            path.metadata()
                .map(|found| (found.mode(), found.nlink(), found.len()))
                .unwrap()
        })
    };
    let (before, link, upward) = (
        facts(),
        format!("link -> {outside}"),
        "up -> ../../../../../../../outside",
    );
    let attacks: [&[&str]; 10] = [
        &["../../../../../../../outside/victim"],
        &[&format!("{outside}/victim")],
        &[&link, "link/victim"],
        &[upward, "up/victim"],
        &[&link, "link/.wh.victim"],
        &[&link, "link/.wh..wh..opq"],
        &[&link, "stolen == link/victim"],
        &["link/", &link],
        &[&format!("file -> {outside}/victim"), "file"],
        &[".wh..."],
    ];
    for attack in attacks {
        let refusal = bench.unpack(&[attack]).await.err().map(|error| error.kind());
        assert!(
            matches!(refusal, None | Some(ErrorKind::InvalidImage)),
            "{attack:?}: {refusal:?}"
        );
        assert_eq!(
            (facts(), names(&bench.path("outside"))),
            (before, "victim".into()),
            "{attack:?}"
        );
    }
}

#[tokio::test]
async fn the_platform_is_chosen_or_named() {
    let bench = Bench::new();
    let [foreign, own] =
        ["mips", own_architecture()].map(|architecture| bench.manifest(architecture, &[layer(&["a"])]));
    bench.layout(&[foreign.clone(), own]);
    assert_eq!(
        bench.ensure("oci").await.unwrap().config.user.as_deref(),
        Some(own_architecture())
    );
    bench.layout(&[foreign]);
    assert!(
        bench
            .ensure("oci")
            .await
            .unwrap_err()
            .message()
            .contains("built for linux/mips")
    );
}

#[tokio::test]
async fn an_entry_with_no_platform_is_another_image_only_at_the_top_of_a_layout() {
    let bench = Bench::new();
    let own = bench.manifest(own_architecture(), &[layer(&["own"])]);
    let mut unmarked = bench.manifest(own_architecture(), &[layer(&["other"])]);
    unmarked.as_object_mut().unwrap().remove("platform");
    let entries = [unmarked, own];
    bench.layout(&entries);
    let refusal = bench.ensure("oci").await.unwrap_err();
    assert!(refusal.message().contains("several images"), "{refusal}");
    bench.layout(&[bench.blob(json!({ "manifests": entries }).to_string().as_bytes())]);
    assert!(bench.ensure("oci").await.unwrap().layers[0].join("own").exists());
}

#[tokio::test]
async fn a_cut_or_changed_image_is_refused_and_leaves_nothing() {
    let (bench, whole) = (Bench::new(), layer(&["first", "second"]));
    // In a header, in content, and cleanly between entries.
    for length in [0, 100, 514, 1024, 2048] {
        fs::write(bench.path("cut.tar"), &whole[..length]).unwrap();
        assert_eq!(
            bench.ensure("cut.tar").await.unwrap_err().kind(),
            ErrorKind::InvalidImage,
            "{length}"
        );
    }
    bench.layout(&[bench.manifest(own_architecture(), std::slice::from_ref(&whole))]);
    fs::write(
        bench.path("oci/blobs").join(digest(&whole).replace(':', "/")),
        layer(&["first", "planted"]),
    )
    .unwrap();
    assert!(bench.ensure("oci").await.unwrap_err().message().contains("is corrupt"));
    assert_eq!(bench.cached_folders(), 0);
}

#[tokio::test]
async fn a_sparse_file_is_refused_not_lost() {
    let bench = Bench::new();
    fs::File::create(bench.path("sparse"))
        .unwrap()
        .set_len(1 << 20)
        .unwrap();
    for format in ["--format=gnu", "--format=posix"] {
        let made = std::process::Command::new("tar")
            .args([format, "-Scf", "image.tar", "sparse"])
            .current_dir(bench.path(""))
            .status();
        assert!(made.unwrap().success());
        assert!(
            bench
                .ensure("image.tar")
                .await
                .unwrap_err()
                .message()
                .contains("sparse file"),
            "{format}"
        );
    }
}

#[tokio::test]
async fn prune_spares_what_is_in_use() {
    let bench = Bench::new();
    let used = bench.unpack(&[&["used/"]]).await.unwrap();
    fs::write(bench.path("idle.tar"), layer(&["idle/", "idle/file"])).unwrap();
    let idle = bench.ensure("idle.tar").await.unwrap().info;
    assert_eq!(bench.store().prune(Vec::new()).await.unwrap(), [idle]);
    assert_eq!(
        (
            bench.store().list().await.unwrap(),
            names_in_overlay(&used.layers),
            bench.cached_folders()
        ),
        // The image's own folder, and its layer's.
        (vec![used.info], "used".into(), 2)
    );
}

#[tokio::test]
async fn a_folder_that_is_no_image_does_not_hide_a_reference() {
    assert!(Path::new("src").is_dir());
    assert!(matches!(Source::parse("src").await.unwrap(), Source::Remote(_)));
    assert!(matches!(Source::parse("./src").await.unwrap(), Source::Local(_)));
    assert_eq!(
        Source::parse("missing.tar").await.unwrap_err().kind(),
        ErrorKind::ImageNotFound
    );
}

#[tokio::test]
async fn a_disk_has_the_images_owners_whatever_the_names() {
    let (bench, quotes) = (Bench::new(), "\"".repeat(250));
    let deep = format!("{quotes}/{quotes}/<2>/{quotes}/{quotes}/!a b");
    let mut first = tar::Builder::new(Vec::new());
    for (name, uid) in [(&*deep, 12), ("original", 34)] {
        let mut header = tar::Header::new_gnu();
        header.set_size(0);
        header.set_mode(0);
        header.set_uid(uid);
        header.set_gid(56);
        first.append_data(&mut header, name, &b""[..]).unwrap();
    }
    let layers = [
        first.into_inner().unwrap(),
        layer(&["link == original"]),
        layer(&[".wh.original"]),
    ];
    bench.layout(&[bench.manifest(own_architecture(), &layers)]);
    let tools = DiskTools {
        mke2fs: "/sbin/mke2fs".into(),
        debugfs: "/sbin/debugfs".into(),
    };
    let (store, name) = (bench.store().with_format(ImageFormat::Disk(tools)), bench.path("oci"));
    let disk = store
        .ensure(name.to_str().unwrap(), Freshness::Cached, &Reporter::default())
        .await
        .unwrap();

    let facts = |path: &str| {
        let question = format!("stat \"/files/{}\"", path.replace('"', "\"\""));
        let said = std::process::Command::new("/sbin/debugfs")
            .args(["-R", &question])
            .arg(&disk.path)
            .output()
            .unwrap();
        let words: Vec<_> = std::str::from_utf8(&said.stdout).unwrap().split_whitespace().collect();
        ["Mode:", "User:", "Group:"]
            .map(|key| words[words.iter().position(|word| *word == key).unwrap() + 1])
            .join(" ")
    };
    assert_eq!([facts(&deep), facts("link")], ["0000 12 56", "0000 34 56"]);
}
