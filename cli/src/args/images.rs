//! The arguments of `images`.

use std::path::PathBuf;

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
    /// Store an image under a name, which every local backend finds before it asks a registry
    Tag {
        /// A name, a reference or a path
        source: String,
        /// The new name, as REPOSITORY[:TAG]
        name: String,
    },
    /// Write an image to a file that `docker load` takes
    Save {
        /// A name, a reference or a path
        name: String,
        /// The file
        file: PathBuf,
    },
    /// Remove images that `build`, `commit` or `tag` named; `prune` then removes the backends' copies
    Rm {
        /// The names
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Remove the build cache, and sandkit's copies of images that no sandbox or snapshot needs; list those
    Prune,
}
