//! Reads typed values from the tree. Every error names the key and its line.

use std::path::PathBuf;
use std::rc::Rc;
use std::str::FromStr;
use std::time::Duration;

use sandkit_core::internal::escaped;
use sandkit_core::{ByteSize, Error, ErrorKind, Result};

use super::{Node, Place, Value, invalid};
use crate::host_paths::HostPaths;
use crate::variables::Variables;

/// What the values in one file are read against.
pub(crate) struct Scope {
    /// Where relative paths start.
    pub(crate) folder: PathBuf,
    pub(crate) variables: Variables,
    pub(crate) host_paths: Rc<HostPaths>,
}

/// A value with its key.
#[derive(Clone)]
pub(crate) struct Field {
    /// The key as it was written. An item of a list has the list's.
    pub(crate) key: Rc<str>,
    /// The keys from the service or the top down to this one, such as `deploy.resources`.
    path: Rc<str>,
    pub(crate) place: Place,
    node: Rc<Node>,
    pub(crate) scope: Rc<Scope>,
}

impl Field {
    pub(crate) fn root(node: Rc<Node>, scope: Rc<Scope>) -> Self {
        Self {
            key: "".into(),
            path: "".into(),
            place: node.place.clone(),
            node,
            scope,
        }
    }

    /// The same field, whose own key is left out of the names of the keys below it.
    pub(crate) fn as_top(&self) -> Self {
        Self {
            path: "".into(),
            ..self.clone()
        }
    }

    /// The key's name in a message.
    pub(crate) fn name(&self) -> String {
        match (&*self.path, &*self.key) {
            ("", "") => "the file".into(),
            ("", name) | (name, _) => format!("`{}`", escaped(name)),
        }
    }

    /// An error such as "`ports` must be a list".
    pub(crate) fn invalid(&self, complaint: &str) -> Error {
        self.place.blame(invalid(format!("{} {complaint}", self.name())))
    }

    pub(crate) fn unsupported(&self, fix: &str) -> Error {
        let error = Error::new(ErrorKind::Unsupported, format!("{} is not supported", self.name()));
        self.place.blame(error.with_fix(fix))
    }

    /// Refuses one `value` of a key that has others.
    pub(crate) fn unsupported_value(&self, value: &str, fix: &str) -> Error {
        let message = format!("`{}` in {} is not supported", escaped(value), self.name());
        self.place
            .blame(Error::new(ErrorKind::Unsupported, message).with_fix(fix))
    }

    pub(crate) fn unknown(&self) -> Error {
        self.unsupported("remove the key, or check its spelling")
    }

    /// Puts the key and its line in front of `error`.
    pub(crate) fn blame(&self, error: Error) -> Error {
        self.place.blame(error.with_context(self.name()))
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(self.node.value, Value::Null)
    }

    pub(crate) fn is_map(&self) -> bool {
        matches!(self.node.value, Value::Map(_))
    }

    pub(crate) fn is_list(&self) -> bool {
        matches!(self.node.value, Value::List(_))
    }

    /// The entries of a map whose keys the user chooses, such as `services`.
    pub(crate) fn entries(&self) -> Result<Vec<Self>> {
        let pairs = match &self.node.value {
            Value::Null => &[][..],
            Value::Map(pairs) => pairs,
            _ => return Err(self.invalid("must be a map")),
        };
        let separator = if self.path.is_empty() { "" } else { "." };
        let fields = pairs.iter().map(|pair| Self {
            key: pair.key.as_str().into(),
            path: format!("{}{separator}{}", self.path, pair.key).into(),
            place: pair.place.clone(),
            node: Rc::clone(&pair.value),
            scope: Rc::clone(&self.scope),
        });
        Ok(fields.collect())
    }

    /// The entries of a map whose keys the specification defines, each with its key in lower case. Leaves out `x-` keys,
    /// and keys with no value.
    pub(crate) fn options(&self) -> Result<Vec<(String, Self)>> {
        let options = self
            .entries()?
            .into_iter()
            .map(|field| (field.key.to_lowercase(), field));
        Ok(options
            .filter(|(key, field)| !key.starts_with("x-") && !field.is_null())
            .collect())
    }

    /// The items of a list. Any other value counts as a list of one.
    pub(crate) fn items(&self) -> Vec<Self> {
        let item = |node: &Rc<Node>| Self {
            place: node.place.clone(),
            node: Rc::clone(node),
            ..self.clone()
        };
        match &self.node.value {
            Value::Null => Vec::new(),
            Value::List(items) => items.iter().map(item).collect(),
            _ => vec![self.clone()],
        }
    }

    /// The value, with its variables replaced.
    pub(crate) fn text(&self) -> Result<String> {
        match &self.node.value {
            Value::Text(text) => self
                .scope
                .variables
                .interpolate(text)
                .map_err(|error| self.blame(error)),
            _ => Err(self.invalid("must be text")),
        }
    }

    /// One of the specification's own words, in lower case.
    pub(crate) fn keyword(&self) -> Result<String> {
        Ok(self.text()?.trim().to_lowercase())
    }

    /// `None` for empty text, which is what an unset variable leaves.
    pub(crate) fn text_if_any(&self) -> Result<Option<String>> {
        Ok(Some(self.text()?).filter(|text| !text.is_empty()))
    }

    pub(crate) fn texts(&self) -> Result<Vec<String>> {
        self.items().iter().map(Self::text).collect()
    }

    /// A map, or a list of `NAME=VALUE`. A name may have no value.
    pub(crate) fn pairs(&self) -> Result<Vec<(String, Option<String>)>> {
        if self.is_map() {
            let pair = |field: Self| {
                Ok((
                    field.key.to_string(),
                    (!field.is_null()).then(|| field.text()).transpose()?,
                ))
            };
            return self.entries()?.into_iter().map(pair).collect();
        }
        let split = |text: String| match text.split_once('=') {
            Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
            None => (text, None),
        };
        Ok(self.texts()?.into_iter().map(split).collect())
    }

    /// A list of arguments, or a line that is split as a shell would split it.
    pub(crate) fn argv(&self) -> Result<Vec<String>> {
        if self.is_list() {
            return self.texts();
        }
        // To Compose a `#` starts no comment, so it is hidden from the splitter as NUL, which no argument can hold.
        let words = shlex::split(&self.text()?.replace('#', "\0"));
        let words = words.ok_or_else(|| self.invalid("has a quote that is never closed"))?;
        Ok(words.iter().map(|word| word.replace('\0', "#")).collect())
    }

    pub(crate) fn boolean(&self) -> Result<bool> {
        match self.keyword()?.as_str() {
            "true" | "yes" | "on" | "y" => Ok(true),
            "false" | "no" | "off" | "n" => Ok(false),
            _ => Err(self.invalid("must be true or false")),
        }
    }

    pub(crate) fn number<T: FromStr>(&self) -> Result<T> {
        self.keyword()?
            .parse()
            .map_err(|_| self.invalid("must be a number, within its range"))
    }

    pub(crate) fn duration(&self) -> Result<Duration> {
        humantime::parse_duration(&self.keyword()?).map_err(|_| self.invalid("must be a duration, such as 1m30s"))
    }

    pub(crate) fn size(&self) -> Result<ByteSize> {
        parse_size(&self.text()?).ok_or_else(|| self.invalid("must be a size, such as 512m"))
    }

    /// The real path on the host, which the file must be allowed to reach.
    pub(crate) fn host_path(&self, written: &str) -> Result<PathBuf> {
        self.scope
            .host_paths
            .resolve(&self.scope.folder, written)
            .map_err(|error| self.blame(error))
    }
}

/// To Docker, `1gb` is 1 GiB.
pub(crate) fn parse_size(text: &str) -> Option<ByteSize> {
    text.trim().trim_end_matches(['b', 'B']).parse().ok()
}
