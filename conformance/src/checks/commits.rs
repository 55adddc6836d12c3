//! Making a named image of a sandbox.

use sandkit_core::{Difference, ErrorKind, Sandbox, Spec};

use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context, Stop};
use crate::workload::run_shell;

checks! {
    the_image_has_the_files_and_the_settings [Commit, Images, Diff],
}

async fn the_image_has_the_files_and_the_settings(cx: Context) -> Checked {
    let source = cx.spawn(cx.spec().env("A", "1").workdir("/srv/app")).await?;
    if source.info().await?.image == "host" {
        expect_error(source.commit("name").await, ErrorKind::Unsupported)?;
        return Err(Stop::Skipped("the image `host` cannot be committed".into()));
    }
    expect_error(source.commit("Not A Name").await, ErrorKind::InvalidInput)?;
    run_shell(
        &source,
        "echo one >file; chmod 640 file; ln file link; rm -rf /etc/apt; mkdir /etc/apt",
    )
    .await?;
    // No registry has this host, so a name that the backend failed to find reaches nobody.
    let name = format!("localhost:1/conformance-{}", cx.run_id.to_lowercase());
    source.commit(&name).await?;
    let checked = check_image(&cx, &name).await;
    cx.backend().remove_image(&name).await?;
    expect_error(cx.backend().remove_image(&name).await, ErrorKind::ImageNotFound)?;
    ensure_eq(run_shell(&checked?, "cat file").await?, "one\n")
}

async fn check_image(cx: &Context, name: &str) -> Checked<Sandbox> {
    ensure(
        cx.backend().images().await?.iter().any(|image| image.name == name),
        "the image is not listed",
    )?;
    let sandbox = cx.spawn(cx.with_run_label(Spec::image(name))).await?;
    let line = "echo $A $PWD; stat -c '%a %h' file; ls -A /etc/apt; python3 -c 'print(6 * 7)'";
    ensure_eq(sandbox.diff().await?, Vec::<Difference>::new())?;
    ensure_eq(run_shell(&sandbox, line).await?, "1 /srv/app\n640 2\n42\n")?;
    ensure_eq(sandbox.info().await?.image, name)?;
    Ok(sandbox)
}
