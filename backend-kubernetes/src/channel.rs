//! A channel to the agent that goes on, with its calls, when the cluster cuts the stream under it.

use std::sync::Arc;
use std::time::Duration;

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_host::Channel;
use sandkit_protocol::plan::to_line;
use sandkit_protocol::pod::{Claim, FORGOTTEN, Greeting, KEPT_FOR};
use sandkit_protocol::wire::{Key, Parting, Tether};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};

use crate::api::{DEADLINE, printable};
use crate::manifest::PROGRAM;
use crate::pod::Place;
use crate::streams;
use crate::view::SANDBOX;

/// Short enough for a new stream to be there before the calls give up on the agent.
const SILENCE: Duration = Duration::from_secs(12);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long a stream stays open for its last bytes to arrive.
const LINGER: Duration = Duration::from_secs(2);

struct Leg {
    reader: Box<dyn AsyncRead + Send + Unpin>,
    writer: Box<dyn AsyncWrite + Send + Unpin>,
    /// By the agent.
    received: u64,
}

pub(crate) async fn open(place: &Arc<Place>, key: Key, claim: Option<Claim>) -> Result<Channel> {
    let id = u64::from_ne_bytes(sandkit_core::internal::random()?);
    let mut greeting = Greeting {
        key,
        tether: id,
        received: 0,
        claim,
    };
    let (mut leg, place) = (reach(place, &greeting).await?, Arc::clone(place));
    greeting.claim = None;
    let (mut tether, ours) = Tether::new();
    tokio::spawn(async move {
        while tether
            .carry(&mut leg.reader, &mut leg.writer, leg.received, SILENCE)
            .await
            == Parting::Cut
        {
            drop(leg);
            greeting.received = tether.received();
            leg = reach(&place, &greeting)
                .await
                .ok()
                .filter(|leg| leg.received != FORGOTTEN)?;
        }
        drop(tether);
        timeout(LINGER, tokio::io::copy(&mut leg.reader, &mut tokio::io::sink()))
            .await
            .ok()
    });
    let (reader, writer) = tokio::io::split(ours);
    Ok(Channel::new(reader, writer))
}

/// Tries for as long as the agent would wait, unless the pod has ended.
async fn reach(place: &Place, greeting: &Greeting) -> Result<Leg> {
    let (start, mut pause) = (Instant::now(), FIRST_PAUSE);
    loop {
        place.refuse_if_ended()?;
        let patience = if greeting.received == 0 { DEADLINE } else { KEPT_FOR / 2 };
        let silent = |_| {
            Error::new(
                ErrorKind::Unreachable,
                format!("the pod's agent did not answer in {patience:?}"),
            )
        };
        let error = match timeout(patience, greet(place, greeting))
            .await
            .map_err(silent)
            .flatten()
        {
            Ok(leg) => return Ok(leg),
            Err(error) if error.kind() == ErrorKind::Unauthorized => return Err(error),
            Err(error) => error,
        };
        match timeout(KEPT_FOR / 4, place.live()).await {
            Ok(Err(ended)) if ended.kind() == ErrorKind::Gone => return Err(ended),
            _ if start.elapsed() > KEPT_FOR => return Err(Error::new(ErrorKind::Unreachable, error.message())),
            _ => sleep(pause).await,
        }
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

async fn greet(place: &Place, greeting: &Greeting) -> Result<Leg> {
    let (mut reader, mut writer) = streams::open(&place.api, &place.name, SANDBOX, &[PROGRAM, "relay"]).await?;
    let answered = async {
        writer.write_all(&to_line(greeting)?).await?;
        writer.flush().await?;
        reader.read_u64().await
    };
    let received = answered.await.map_err(|cause| {
        Error::new(
            ErrorKind::Unreachable,
            format!("cannot reach the pod's agent: {}", printable(&cause.to_string())),
        )
    })?;
    Ok(Leg {
        reader: Box::new(reader),
        writer: Box::new(writer),
        received,
    })
}
