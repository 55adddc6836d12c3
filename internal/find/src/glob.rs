//! The glob with which a model chooses paths.

use globset::{GlobBuilder, GlobMatcher};

use crate::InvalidQuery;

/// A glob without a slash matches a name at any depth. An absent glob matches every path.
#[derive(Debug)]
pub(crate) struct Glob(Option<GlobMatcher>);

impl Glob {
    pub(crate) fn new(glob: Option<&str>) -> Result<Self, InvalidQuery> {
        let Some(glob) = glob else {
            return Ok(Self(None));
        };
        let anchored = if glob.contains('/') {
            glob.trim_start_matches("./").to_owned()
        } else {
            format!("**/{glob}")
        };
        match GlobBuilder::new(&anchored).literal_separator(true).build() {
            Ok(glob) => Ok(Self(Some(glob.compile_matcher()))),
            Err(cause) => Err(InvalidQuery {
                message: format!("the glob is malformed: {}", cause.kind()),
                fix: "write it like `*.py`",
            }),
        }
    }

    pub(crate) fn is_set(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn matches(&self, path: &[u8]) -> bool {
        (self.0.as_ref()).is_none_or(|glob| glob.is_match(&*String::from_utf8_lossy(path)))
    }
}
