//! Fuzzes the restoring of an archive, into a backend that only asserts that no entry escapes its folder.

#![no_main]

use std::sync::{Arc, LazyLock};

use futures_util::TryStreamExt;
use sandkit_core::driver::*;
use sandkit_core::{
    Backend, Capability, Entry, Error, ErrorKind, FileKind, Isolation, Metadata, Result, SandboxId, SandboxInfo, Spec,
};
use sha2::{Digest, Sha256};

const MANIFEST: &str = r#"{"format": "sandkit-archive", "version": 1, "created_at": "", "backend": "sink",
    "contents": "folders", "folders": ["/workspace"], "image_id": "", "image": "", "env": {}, "user": "root",
    "workdir": "/workspace", "shell": ["sh", "-c"], "after_restore": null, "left_out": []}"#;

/// A backend, and its one sandbox, that discards everything uploaded to it.
struct Sink;

#[async_trait]
impl BackendDriver for Sink {
    fn describe(&self) -> Description {
        Description::new(
            "sink",
            Isolation::InProcess,
            [Capability::SeveralUsers, Capability::User].into_iter().collect(),
        )
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        Ok(Opened::new(
            Arc::new(Self),
            SandboxInfo::new(SandboxId::new("sink", "1")?, &request.spec),
        ))
    }
}

#[async_trait]
impl SandboxDriver for Sink {
    async fn exec(&self, _: ExecRequest) -> Result<Execution> {
        Err(Error::new(ErrorKind::Unsupported, "it runs nothing"))
    }

    async fn teardown(&self, _: TeardownRequest) -> Result<Done> {
        Ok(Done::new())
    }

    async fn info(&self, _: InfoRequest) -> Result<SandboxInfo> {
        Err(Error::new(ErrorKind::Unsupported, "it knows nothing"))
    }

    async fn write(&self, _: WriteRequest) -> Result<Done> {
        Ok(Done::new())
    }

    async fn stat(&self, _: StatRequest) -> Result<Metadata> {
        Ok(Metadata::new(FileKind::Folder, 0o755))
    }

    async fn read_dir(&self, _: ReadDirRequest) -> Result<Listing<Entry>> {
        Ok(Listing::of(Vec::new()))
    }

    async fn remove(&self, _: RemoveRequest) -> Result<Done> {
        Ok(Done::new())
    }

    async fn upload(&self, mut request: UploadRequest) -> Result<Done> {
        let mut non_folders = Vec::new();
        while let Some(item) = request.items.try_next().await? {
            let TreeItem::Entry(Entry { path, metadata, .. }) = item else {
                continue;
            };
            assert!(
                !path.is_absolute() && path.components().all(|name| name != b".."),
                "{path} leads out"
            );
            assert!(
                non_folders.iter().all(|non_folder| !path.starts_with(non_folder)),
                "{path} leads through a link or a file"
            );
            if metadata.kind != FileKind::Folder {
                non_folders.push(path);
            }
        }
        Ok(Done::new())
    }
}

/// Builds a valid archive around the tar file `files`. A fuzzer would never find the manifest and checksums itself.
fn wrap_in_archive(files: &[u8]) -> Vec<u8> {
    let files_digest = hex::encode(Sha256::digest(files));
    let manifest_digest = hex::encode(Sha256::digest(MANIFEST));
    let sums = format!("{files_digest}  files.tar\n{manifest_digest}  manifest.json\n");
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in [
        ("files.tar", files),
        ("manifest.json", MANIFEST.as_bytes()),
        ("SHA256SUMS", sums.as_bytes()),
    ] {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, name, content).unwrap();
    }
    archive.into_inner().unwrap()
}

static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap()
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let tar = sandkit_fuzz::with_tar_checksums(input);
    let file = tempfile::NamedTempFile::new().unwrap();
    for archive in [wrap_in_archive(&tar), tar] {
        std::fs::write(&file, archive).unwrap();
        RUNTIME
            .block_on(Backend::new(Arc::new(Sink)).spawn(Spec::archive(file.path())))
            .ok();
    }
});
