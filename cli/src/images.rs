//! `images`: lists, pulls, names, saves, removes and prunes a backend's images.

use sandkit::{Capability, Error, ErrorKind, ImageInfo, Result};
use serde_json::{Value, json};

use crate::args::{ImagesAction, ImagesArgs};
use crate::backends::BackendChoice;
use crate::lifecycle::remove_each;
use crate::print;

pub(crate) async fn images(choice: &BackendChoice, args: ImagesArgs) -> Result<u8> {
    let backend = choice.open().await?;
    let mut images = match args.action.unwrap_or(ImagesAction::Ls) {
        ImagesAction::Ls => backend.images().await?,
        ImagesAction::Prune => {
            // The cache's snapshots would keep their base images.
            if backend.capabilities().supports(Capability::Commit) {
                sandkit::build::prune_cache(&backend).await?;
            }
            backend.prune_images().await?.removed
        }
        ImagesAction::Tag { source, name } => vec![backend.tag_image(&source, &name).await?],
        ImagesAction::Save { file, .. } if file.as_os_str() == "-" => {
            return Err(
                Error::new(ErrorKind::InvalidInput, "an image cannot be saved to stdout").with_fix("name a file"),
            );
        }
        ImagesAction::Save { name, file } => return backend.save_image(&name, file).await.map(|()| 0),
        ImagesAction::Rm { names } => {
            let remove = async |name: &String| backend.remove_image(name).await;
            return Ok(remove_each(
                &names,
                remove,
                (
                    ErrorKind::ImageNotFound,
                    "is no image that `build`, `commit` or `tag` named",
                ),
            )
            .await);
        }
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
        return print::line(images.iter().map(image_json).collect::<Value>());
    }
    let mut rows = vec![["IMAGE", "BACKEND", "SIZE"].map(String::from)];
    for image in images {
        rows.push([image.name, image.backend, print::megabytes(image.size.as_u64())]);
    }
    print::line(print::table(&rows))
}

pub(crate) fn image_json(image: &ImageInfo) -> Value {
    json!({ "backend": image.backend, "name": image.name, "size": image.size })
}
