//! `log`: lists, prints and deletes sandboxes' records (their audit logs). It also prints a running sandbox's entry
//! point's output, or its resource usage.

mod delete;
mod entries;
mod list;
mod page;
mod settings;
mod target;
pub(crate) mod time;
mod usage;

use sandkit::{Error, ErrorKind, Records, Result};
use serde_json::Value;

pub(crate) use self::settings::records_from_env;
use self::target::Target;
use crate::args::LogArgs;
use crate::backends::BackendChoice;
use crate::{entrypoint, features};

const ASCII_DELETE: u8 = 0x7f;

pub(crate) async fn log(choice: &BackendChoice, args: LogArgs) -> Result<u8> {
    let records = Records::from_env()?;
    if args.rm {
        return delete::delete(choice, &records, &args).await;
    }
    match args.ids.as_slice() {
        [] => list::list(choice, &records, &args).await,
        [text] => show(choice, &records, text, &args).await,
        _ => Err(Error::new(ErrorKind::InvalidInput, "`log` shows one sandbox at a time")),
    }
}

async fn show(choice: &BackendChoice, records: &Records, text: &str, args: &LogArgs) -> Result<u8> {
    let Target { id, earlier_ids } = if args.entrypoint || args.usage {
        Target::running(choice, records, text).await?
    } else {
        Target::recorded(records, text).await?
    };
    features::fall_back_unless_built([id.backend()])?;
    if args.entrypoint {
        return entrypoint::print_log(&choice.connect(&id).await?, args.follow, &args.format).await;
    }
    if args.usage {
        return usage::print_usage(choice, &id, &args.format).await;
    }
    if let Some(path) = &args.html {
        return page::write_page(&asking_backends(choice, records), &id, &earlier_ids, path).await;
    }
    for earlier_id in &earlier_ids {
        entries::print_record(choice, records, earlier_id, &args.format).await?;
    }
    if args.follow {
        entries::follow_record(choice, records, &id, &args.format).await
    } else {
        entries::print_record(choice, records, &id, &args.format).await
    }
}

/// `records`, able to ask whether a sandbox still runs.
fn asking_backends(choice: &BackendChoice, records: &Records) -> Records {
    let choice = choice.clone();
    records.clone().ask_backends(move |name| {
        let choice = choice.clone();
        async move { choice.open_for_id(&name).await }
    })
}

/// Serialises `value` in printable ASCII.
///
/// serde_json does not escape DEL, C1 control characters or bidirectional marks, and terminals obey some of those.
fn ascii_json(value: &Value) -> String {
    let mut ascii = String::new();
    for unit in value.to_string().encode_utf16() {
        match u8::try_from(unit) {
            Ok(byte) if byte < ASCII_DELETE => ascii.push(byte.into()),
            _ => ascii.push_str(&format!("\\u{unit:04x}")),
        }
    }
    ascii
}
