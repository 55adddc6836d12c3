//! Reads a value that is written either as a string or as a table.

use std::marker::PhantomData;
use std::{fmt, str::FromStr};

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::Error;

/// Parses a string as a `T`, or reads a `Table` and converts it. Unlike an untagged enum, this keeps the cause of an
/// error.
pub(crate) fn text_or_table<'de, T, Table, D>(deserializer: D, expecting: &'static str) -> Result<T, D::Error>
where
    T: FromStr<Err = Error>,
    Table: Deserialize<'de> + TryInto<T, Error = Error>,
    D: Deserializer<'de>,
{
    deserializer.deserialize_any(TextOrTable::<T, Table>(expecting, PhantomData))
}

struct TextOrTable<T, Table>(&'static str, PhantomData<(T, Table)>);

impl<'de, T, Table> Visitor<'de> for TextOrTable<T, Table>
where
    T: FromStr<Err = Error>,
    Table: Deserialize<'de> + TryInto<T, Error = Error>,
{
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
        let table = Table::deserialize(MapAccessDeserializer::new(map))?;
        table.try_into().map_err(de::Error::custom)
    }
}
