//! `volumes`: lists, creates and deletes named volumes.

use std::time::SystemTime;

use sandkit::{ErrorKind, Result, Volume, VolumeInfo};
use serde_json::{Value, json};

use crate::args::{VolumesAction, VolumesArgs};
use crate::backends::BackendChoice;
use crate::lifecycle::remove_each;
use crate::print;

pub(crate) async fn volumes(choice: &BackendChoice, args: VolumesArgs) -> Result<u8> {
    let backend = choice.open().await?;
    let volumes = match args.action.unwrap_or(VolumesAction::Ls) {
        VolumesAction::Ls => backend.volumes().await?,
        VolumesAction::Create { name } => vec![backend.create_volume(Volume::new(name)).await?],
        VolumesAction::Rm { names } => {
            let remove = async |name: &String| backend.remove_volume(name).await;
            return Ok(remove_each(&names, remove, (ErrorKind::NotFound, "is no volume")).await);
        }
    };
    if args.json {
        return print::line(volumes.iter().map(volume_json).collect::<Value>());
    }
    let mut rows = vec![["VOLUME", "AGE", "LABELS"].map(String::from)];
    for volume in volumes {
        rows.push([
            volume.name,
            print::time_between(volume.created_at, SystemTime::now()),
            print::labels(&volume.labels),
        ]);
    }
    print::line(print::table(&rows))
}

fn volume_json(volume: &VolumeInfo) -> Value {
    json!({
        "name": volume.name,
        "labels": volume.labels,
        "created_at": print::time(volume.created_at),
        "path": volume.path.to_string_lossy(),
    })
}
