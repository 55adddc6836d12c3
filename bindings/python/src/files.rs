//! A sandbox's files.

use std::path::PathBuf;

use futures_util::stream;
use pyo3::prelude::*;
use sandkit::{Bytes, Result, Upload};
use tokio::sync::mpsc;

use crate::arguments::{Data, Word};
use crate::call::Call;
use crate::runtime::Local;
use crate::stream::Stream;
use crate::values::Raised;

#[pyclass(frozen, module = "sandkit._native")]
pub(crate) struct Files(Local<sandkit::Files>);

/// Takes the content of a streamed write. `None` ends the content.
#[pyclass(frozen, module = "sandkit._native")]
pub(crate) struct Writer(Local<mpsc::Sender<Option<Bytes>>>);

impl Files {
    pub(crate) fn new(files: sandkit::Files) -> Result<Self> {
        Local::new(files).map(Self)
    }
}

#[pymethods]
impl Files {
    fn read(&self, path: Word) -> Result<Call, Raised> {
        self.0
            .call(|files| async move { files.read(path).await.map(Bytes::from) })
    }

    fn read_text(&self, path: Word) -> Result<Call, Raised> {
        self.0.call(|files| async move { files.read_text(path).await })
    }

    fn read_stream(&self, path: Word) -> Result<Call, Raised> {
        self.0
            .call(|files| async move { Stream::new(files.read_stream(path).await?) })
    }

    fn write(&self, path: Word, content: Data, mode: Option<u32>) -> Result<Call, Raised> {
        self.0.call(|files| async move {
            match mode {
                Some(mode) => files.write_with_mode(path, content.0, mode).await,
                None => files.write(path, content.0).await,
            }
        })
    }

    fn write_stream(&self, path: Word) -> Result<(Call, Writer), Raised> {
        let (sender, mut receiver) = mpsc::channel(1);
        let content = stream::poll_fn(move |context| {
            receiver.poll_recv(context).map(|received| match received {
                Some(chunk) => Option::map(chunk, Ok),
                // The old content must stay if the writer is dropped before its end.
                None => Some(Err("the content was cut short")),
            })
        });
        let call = self
            .0
            .call(|files| async move { files.write_stream(path, content).await })?;
        Ok((call, Writer(Local::new(sender)?)))
    }

    fn stat(&self, path: Word) -> Result<Call, Raised> {
        self.0.call(|files| async move { files.stat(path).await })
    }

    fn exists(&self, path: Word) -> Result<Call, Raised> {
        self.0.call(|files| async move { files.exists(path).await })
    }

    fn entries(&self, path: Word) -> Result<Call, Raised> {
        self.0.call(|files| async move { files.list(path).await })
    }

    fn mkdir(&self, path: Word) -> Result<Call, Raised> {
        self.0.call(|files| async move { files.mkdir(path).await })
    }

    fn rename(&self, source: Word, target: Word) -> Result<Call, Raised> {
        self.0.call(|files| async move { files.rename(source, target).await })
    }

    fn remove(&self, path: Word) -> Result<Call, Raised> {
        self.0.call(|files| async move { files.remove(path).await })
    }

    fn remove_all(&self, path: Word) -> Result<Call, Raised> {
        self.0.call(|files| async move { files.remove_all(path).await })
    }

    fn watch(&self, path: Word) -> Result<Call, Raised> {
        self.0
            .call(|files| async move { Stream::new(files.watch(path).await?) })
    }

    fn upload_file(&self, host: PathBuf, guest: Word) -> Result<Call, Raised> {
        self.0.call(|files| async move { files.upload_file(host, guest).await })
    }

    fn upload_dir(
        &self,
        host: PathBuf,
        guest: Word,
        exclude: Vec<String>,
        exclude_from: Option<PathBuf>,
        gitignore: bool,
    ) -> Result<Call, Raised> {
        let mut rules = exclude_from.into_iter().fold(Upload::new(), Upload::exclude_from);
        rules = exclude.into_iter().fold(rules, Upload::exclude);
        if gitignore {
            rules = rules.gitignore();
        }
        self.0
            .call(|files| async move { files.upload_dir_with(host, guest, rules).await })
    }

    fn download_file(&self, guest: Word, host: PathBuf) -> Result<Call, Raised> {
        self.0
            .call(|files| async move { files.download_file(guest, host).await })
    }

    fn download_dir(&self, guest: Word, host: PathBuf) -> Result<Call, Raised> {
        self.0
            .call(|files| async move { files.download_dir(guest, host).await })
    }
}

#[pymethods]
impl Writer {
    /// Gives `False` if the write has failed, and so takes no more.
    fn send(&self, chunk: Data) -> Result<Call, Raised> {
        self.0
            .call(|sender| async move { Ok(sender.send(Some(chunk.0)).await.is_ok()) })
    }

    fn end(&self) -> Result<Call, Raised> {
        self.0.call(|sender| async move { Ok(sender.send(None).await.is_ok()) })
    }
}
