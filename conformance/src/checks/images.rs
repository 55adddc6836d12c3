//! Naming and pulling images. No check here contacts a registry, or prunes images that may be the user's.

use sandkit_core::ErrorKind;

use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context};

checks! {
    the_image_in_use_can_be_named_again [Images],
    a_missing_or_broken_one_is_refused [Images],
}

async fn the_image_in_use_can_be_named_again(cx: Context) -> Checked {
    let image = cx.spawn_default().await?.info().await?.image;
    let is_reported_image =
        |requested: &String| *requested == image || std::fs::canonicalize(requested).is_ok_and(|path| path == *image);
    ensure(
        cx.suite.image.as_ref().is_none_or(is_reported_image),
        format!("it reports the image `{image}`"),
    )?;
    ensure_eq(cx.spawn(cx.spec().with_image(&image)).await?.info().await?.image, image)
}

async fn a_missing_or_broken_one_is_refused(cx: Context) -> Checked {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("image.tar").to_string_lossy().into_owned();
    expect_error(cx.spawn(cx.spec().with_image(&path)).await, ErrorKind::ImageNotFound)?;
    std::fs::write(&path, "not an archive\n".repeat(100))?;
    for attempt in [
        cx.spawn(cx.spec().with_image(&path)).await.map(drop),
        cx.backend().pull(&path).await.map(drop),
    ] {
        let error = expect_error(attempt, ErrorKind::InvalidImage)?;
        ensure(
            error.message().contains(&path) && error.fix().is_some(),
            format!("it does not name the image and a fix: {error}"),
        )?;
    }
    ensure(
        cx.backend().images().await?.iter().all(|image| image.name != path),
        "the broken image is listed as ready",
    )
}
