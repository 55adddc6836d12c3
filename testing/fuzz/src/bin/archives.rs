//! Restoring an archive, into a sandbox that only checks what it is given.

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
        let mut others = Vec::new();
        while let Some(item) = request.items.try_next().await? {
            let TreeItem::Entry(Entry { path, metadata, .. }) = item else {
                continue;
            };
            assert!(
                !path.is_absolute() && path.components().all(|name| name != b".."),
                "{path} leads out"
            );
            assert!(
                others.iter().all(|other| !path.starts_with(other)),
                "{path} leads through a link or a file"
            );
            others.extend((metadata.kind != FileKind::Folder).then_some(path));
        }
        Ok(Done::new())
    }
}

/// A whole archive around `files`, which no fuzzer would find by itself.
fn wrapped(files: &[u8]) -> Vec<u8> {
    let [of_files, of_manifest] = [files, MANIFEST.as_bytes()].map(|member| hex::encode(Sha256::digest(member)));
    let (sums, mut archive) = (
        format!("{of_files}  files.tar\n{of_manifest}  manifest.json\n"),
        tar::Builder::new(Vec::new()),
    );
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
    let (tar, file) = (
        sandkit_fuzz::with_tar_checksums(input),
        tempfile::NamedTempFile::new().unwrap(),
    );
    for archive in [wrapped(&tar), tar] {
        std::fs::write(&file, archive).unwrap();
        RUNTIME
            .block_on(Backend::new(Arc::new(Sink)).spawn(Spec::archive(file.path())))
            .ok();
    }
});
