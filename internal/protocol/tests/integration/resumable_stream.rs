//! A tether under cuts, silence and a hostile peer.

use std::time::Duration;

use sandkit_protocol::wire::{Disconnect, ResumableStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex, split};

fn noise(seed: u64) -> Vec<u8> {
    (0..1 << 20)
        .flat_map(|index: u64| (index + seed).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes())
        .collect()
}

/// Reads late, so that both windows fill up.
async fn exchange(stream: DuplexStream, content: &[u8]) -> Vec<u8> {
    let ((mut reader, mut writer), mut seen) = (split(stream), vec![0; content.len()]);
    let read = async {
        tokio::time::sleep(Duration::from_secs(10)).await;
        reader.read_exact(&mut seen).await
    };
    tokio::try_join!(writer.write_all(content), read).unwrap();
    seen
}

async fn carry(tether: &mut ResumableStream, leg: DuplexStream, received: u64, limit: u64) -> Disconnect {
    let (reader, writer) = split(leg);
    tether
        .run_over(reader.take(limit), writer, received, Duration::from_secs(20))
        .await
}

#[tokio::test(start_paused = true)]
async fn cuts_at_any_byte_lose_and_repeat_nothing() {
    let ((mut left, left_user), (mut right, right_user)) = (ResumableStream::new(), ResumableStream::new());
    let (first, second) = (noise(1), noise(2));
    let cutting = async {
        for limit in (0..40).chain((1..).map(|round| round * 9973)) {
            let ((one, other), (at_left, at_right)) = (duplex(50_000), (left.received(), right.received()));
            tokio::join!(
                carry(&mut left, one, at_right, limit),
                carry(&mut right, other, at_left, limit + 3)
            );
        }
    };
    tokio::select! {
        seen = async { tokio::join!(exchange(left_user, &first), exchange(right_user, &second)) } => {
            assert!(seen.0 == second && seen.1 == first);
        }
        () = cutting => unreachable!(),
    }
}

#[tokio::test(start_paused = true)]
async fn a_user_that_leaves_ends_it_after_its_last_bytes() {
    let ((mut left, mut left_user), (mut right, mut right_user)) = (ResumableStream::new(), ResumableStream::new());
    left_user.write_all(b"last").await.unwrap();
    drop(left_user);
    let (one, other) = duplex(1024);
    let ((reader, writer), (_unread, mut lingering)) = (split(one), duplex(1024));
    let (mut from_left, _) = split(other);
    assert_eq!(left.run_over(reader, writer, 0, Duration::MAX).await, Disconnect::Ended);
    assert_eq!(
        right.run_over(&mut from_left, &mut lingering, 0, Duration::MAX).await,
        Disconnect::Ended
    );
    drop(right);
    let mut seen = Vec::new();
    right_user.read_to_end(&mut seen).await.unwrap();
    assert_eq!(seen, b"last");
}

#[tokio::test(start_paused = true)]
async fn silence_is_a_cut_and_a_breach_is_the_end() {
    let message = |kind: u8, number: u64| [&[kind][..], &number.to_be_bytes()].concat();
    let flood = [message(1, u64::MAX), vec![0; 5 << 20]].concat();
    for (sent, received, parting) in [
        (Vec::new(), 0, Disconnect::Interrupted),
        (Vec::new(), 1, Disconnect::Ended),
        (message(2, 1), 0, Disconnect::Ended),
        (message(9, 0), 0, Disconnect::Ended),
        (flood, 0, Disconnect::Ended),
    ] {
        let ((mut tether, _user), (leg, mut peer)) = (ResumableStream::new(), duplex(8 << 20));
        peer.write_all(&sent).await.unwrap();
        assert_eq!(carry(&mut tether, leg, received, u64::MAX).await, parting);
    }
}
