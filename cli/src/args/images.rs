//! The arguments of `images`.

use clap::{Args, Subcommand};

#[derive(Args)]
pub(crate) struct ImagesArgs {
    #[command(subcommand)]
    pub(crate) action: Option<ImagesAction>,
    /// Print JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

#[derive(Subcommand)]
pub(crate) enum ImagesAction {
    /// List the images that are ready (the default)
    Ls,
    /// Get images ready, asking the registry again what a tag means
    Pull {
        /// References or paths
        #[arg(required = true, value_name = "IMAGE")]
        images: Vec<String>,
    },
    /// Remove images that `commit` made; `prune` then removes the backends' copies
    Rm {
        /// The names
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Remove sandkit's copies of images that no sandbox or snapshot needs, and list them
    Prune,
}
