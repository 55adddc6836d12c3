//! The serde forms of what a command gives: its outcome, its output and its events.
//!
//! Bytes are written as text, so that people and tools such as `jq` can read them. Bytes that are not UTF-8 are also
//! written as Base64, which takes precedence when they are read back.

use std::borrow::Cow;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Event, Exit, Line, LineEvent, NotStarted, Outcome, Output, Signal};

#[derive(Serialize, Deserialize)]
struct OutcomeFields {
    outcome: Cow<'static, str>,
    code: Option<i32>,
    signal: Option<Signal>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<NotStarted>,
}

impl Serialize for Outcome {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let reason = match self {
            Self::NotStarted(reason) => Some(*reason),
            _ => None,
        };
        let fields = OutcomeFields {
            outcome: self.name().into(),
            code: self.code(),
            signal: self.signal(),
            reason,
        };
        fields.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Outcome {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const NAMES: &[&str] = &["exited", "signalled", "timed_out", "out_of_memory", "not_started"];
        let fields = OutcomeFields::deserialize(deserializer)?;
        let outcome = match &*fields.outcome {
            "exited" => fields.code.map(Self::Exited).ok_or("code"),
            "signalled" => fields.signal.map(Self::Signalled).ok_or("signal"),
            "timed_out" => Ok(Self::TimedOut),
            "out_of_memory" => Ok(Self::OutOfMemory),
            "not_started" => fields.reason.map(Self::NotStarted).ok_or("reason"),
            other => return Err(D::Error::unknown_variant(other, NAMES)),
        };
        outcome.map_err(D::Error::missing_field)
    }
}

fn base64_unless_utf8(bytes: &[u8]) -> Option<String> {
    str::from_utf8(bytes).is_err().then(|| BASE64_STANDARD.encode(bytes))
}

fn exact_bytes<E: Error>(text: Cow<'_, str>, base64: Option<String>) -> Result<Vec<u8>, E> {
    match base64 {
        Some(encoded) => BASE64_STANDARD
            .decode(encoded)
            .map_err(|cause| E::custom(format!("the output's Base64 is malformed: {cause}"))),
        None => Ok(text.into_owned().into_bytes()),
    }
}

#[derive(Serialize, Deserialize)]
struct OutputFields<'a> {
    #[serde(flatten)]
    outcome: Outcome,
    #[serde(with = "super::milliseconds")]
    duration_ms: Duration,
    stdout: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stdout_base64: Option<String>,
    stderr: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stderr_base64: Option<String>,
    stdout_dropped: u64,
    stderr_dropped: u64,
}

impl Serialize for Output {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = OutputFields {
            outcome: self.outcome,
            duration_ms: self.duration,
            stdout: self.stdout_text(),
            stdout_base64: base64_unless_utf8(&self.stdout),
            stderr: self.stderr_text(),
            stderr_base64: base64_unless_utf8(&self.stderr),
            stdout_dropped: self.stdout_dropped,
            stderr_dropped: self.stderr_dropped,
        };
        fields.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Output {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = OutputFields::deserialize(deserializer)?;
        Ok(Self {
            outcome: fields.outcome,
            duration: fields.duration_ms,
            stdout: exact_bytes::<D::Error>(fields.stdout, fields.stdout_base64)?,
            stderr: exact_bytes::<D::Error>(fields.stderr, fields.stderr_base64)?,
            stdout_dropped: fields.stdout_dropped,
            stderr_dropped: fields.stderr_dropped,
        })
    }
}

/// The form of both an [`Event`] and a [`LineEvent`].
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum EventFields<'a> {
    Stdout(DataFields<'a>),
    Stderr(DataFields<'a>),
    Skipped { bytes: u64 },
    Exit(Exit),
}

#[derive(Serialize, Deserialize)]
struct DataFields<'a> {
    text: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    base64: Option<String>,
    /// Only a line can be cut.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    cut: bool,
}

impl<'a> DataFields<'a> {
    fn of_bytes(bytes: &'a [u8]) -> Self {
        Self {
            text: String::from_utf8_lossy(bytes),
            base64: base64_unless_utf8(bytes),
            cut: false,
        }
    }

    fn of_line(line: &'a Line) -> Self {
        Self {
            cut: line.is_cut(),
            ..Self::of_bytes(line.as_bytes())
        }
    }

    fn into_bytes<E: Error>(self) -> Result<Vec<u8>, E> {
        exact_bytes(self.text, self.base64)
    }

    fn into_line<E: Error>(self) -> Result<Line, E> {
        let make_line = if self.cut { Line::cut } else { Line::whole };
        self.into_bytes().map(make_line)
    }
}

impl Serialize for Event {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = match self {
            Self::Stdout(data) => EventFields::Stdout(DataFields::of_bytes(data)),
            Self::Stderr(data) => EventFields::Stderr(DataFields::of_bytes(data)),
            Self::Skipped(bytes) => EventFields::Skipped { bytes: *bytes },
            Self::Exit(exit) => EventFields::Exit(exit.clone()),
        };
        fields.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Event {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match EventFields::deserialize(deserializer)? {
            EventFields::Stdout(data) => data.into_bytes().map(|bytes| Self::Stdout(bytes.into())),
            EventFields::Stderr(data) => data.into_bytes().map(|bytes| Self::Stderr(bytes.into())),
            EventFields::Skipped { bytes } => Ok(Self::Skipped(bytes)),
            EventFields::Exit(exit) => Ok(Self::Exit(exit)),
        }
    }
}

impl Serialize for LineEvent {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let fields = match self {
            Self::Stdout(line) => EventFields::Stdout(DataFields::of_line(line)),
            Self::Stderr(line) => EventFields::Stderr(DataFields::of_line(line)),
            Self::Skipped(bytes) => EventFields::Skipped { bytes: *bytes },
            Self::Exit(exit) => EventFields::Exit(exit.clone()),
        };
        fields.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for LineEvent {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match EventFields::deserialize(deserializer)? {
            EventFields::Stdout(data) => data.into_line().map(Self::Stdout),
            EventFields::Stderr(data) => data.into_line().map(Self::Stderr),
            EventFields::Skipped { bytes } => Ok(Self::Skipped(bytes)),
            EventFields::Exit(exit) => Ok(Self::Exit(exit)),
        }
    }
}
