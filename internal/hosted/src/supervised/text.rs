//! Reads what `text.pl` prints.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use futures_util::StreamExt;
use sandkit_core::Streamed;

use super::Printed;
use super::frames::malformed;

const MAX_LINE: usize = 1 << 20;

pub(super) fn decoded(printed: Streamed<Printed>) -> Streamed<Printed> {
    let mut unread = Vec::new();
    let mut decode = move |printed| {
        let Printed::Stdout(text) = printed else {
            return Ok(printed);
        };
        let (mut data, mut start, searched) = (Vec::new(), 0, unread.len());
        unread.extend_from_slice(&text);
        for end in memchr::memchr_iter(b'\n', &text).map(|end| searched + end) {
            BASE64_STANDARD_NO_PAD
                .decode_vec(&unread[start..end], &mut data)
                .map_err(|_| malformed())?;
            start = end + 1;
        }
        unread.drain(..start);
        if unread.len() > MAX_LINE {
            Err(malformed())
        } else {
            Ok(Printed::Stdout(data.into()))
        }
    };
    printed.map(move |printed| decode(printed?)).boxed()
}
