//! `images`.

use sandkit::{ImageInfo, Result};
use serde_json::{Value, json};

use crate::args::{ImagesAction, ImagesArgs};
use crate::lifecycle::Choice;
use crate::print;

pub(crate) async fn images(choice: &Choice, args: ImagesArgs) -> Result<u8> {
    let backend = choice.open().await?;
    let mut images = match args.action.unwrap_or(ImagesAction::Ls) {
        ImagesAction::Ls => backend.images().await?,
        ImagesAction::Prune => backend.prune_images().await?.removed,
        ImagesAction::Pull { images } => {
            let mut pulled = Vec::new();
            for image in images {
                pulled.push(backend.pull(&image).await?);
            }
            pulled
        }
    };
    images.sort_by(|a, b| a.name.cmp(&b.name));
    if args.json {
        return print::line(
            images
                .iter()
                .map(|image| json!({ "backend": image.backend, "name": image.name, "size": image.size }))
                .collect::<Value>(),
        );
    }
    let row = |image: &ImageInfo| {
        [
            image.name.clone(),
            image.backend.clone(),
            print::megabytes(image.size.as_u64()),
        ]
    };
    let rows: Vec<_> = [["IMAGE", "BACKEND", "SIZE"].map(String::from)]
        .into_iter()
        .chain(images.iter().map(row))
        .collect();
    print::line(print::table(&rows))
}

#[cfg(target_os = "linux")]
pub(crate) async fn kernel(choice: &Choice, package: std::path::PathBuf, format: &crate::args::Format) -> Result<u8> {
    if choice.named().is_some_and(|named| named.contains('?')) {
        let error = sandkit::Error::new(
            sandkit::ErrorKind::InvalidInput,
            "`kernel` takes none of a backend's settings",
        );
        return Err(error.with_fix("leave out --backend, and name another home in SANDKIT_HOME"));
    }
    let home = sandkit::internal::Home::from_env()?;
    let version = sandkit::backends::Firecracker::prepare_kernel(package, home).await?;
    if format.json {
        print::line(json!({ "version": version }))
    } else {
        print::line(version)
    }
}
