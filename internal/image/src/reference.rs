//! Parses a registry reference.
//!
//! The first call of [`Reference`]'s own parser compiles a large Unicode pattern, which takes several times as long as
//! a sandbox's start. So the usual `[HOST/]REPOSITORY[:TAG]` is read here, and that parser judges every other text.

use oci_client::{ParseError, Reference};

pub(crate) const DEFAULT_REGISTRY: &str = "docker.io";
/// Under both the limit of a tag and the limit of a repository.
const MAX_USUAL_BYTES: usize = 128;

pub(crate) fn parse(name: &str) -> Result<Reference, ParseError> {
    parse_usual(name).map_or_else(|| Reference::try_from(name), Ok)
}

fn parse_usual(name: &str) -> Option<Reference> {
    let (registry, rest) = name
        .split_once('/')
        .filter(|(first, _)| *first == "localhost" || first.contains(['.', ':']))
        .unwrap_or((DEFAULT_REGISTRY, name));
    let (host, port) = registry.split_once(':').unwrap_or((registry, "0"));
    let (repository, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
    let is_usual = name.len() <= MAX_USUAL_BYTES
        && host.strip_prefix("index.") != Some(DEFAULT_REGISTRY)
        && has_words_between(host, &['.', '-'])
        && !port.is_empty()
        && port.bytes().all(|byte| byte.is_ascii_digit())
        && has_words_between(repository, &['/', '.', '_', '-'])
        && has_words_between(&tag.to_ascii_lowercase(), &['.', '_', '-']);
    let is_official = registry == DEFAULT_REGISTRY && !repository.contains('/');
    let namespace = if is_official { "library/" } else { "" };
    is_usual.then(|| Reference::with_tag(registry.into(), format!("{namespace}{repository}"), tag.into()))
}

/// A word is one or more lower-case letters and digits.
fn has_words_between(text: &str, separators: &[char]) -> bool {
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'));
    text.split(separators).all(is_word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_parsers_agree() {
        let pieces = [
            "a",
            "A",
            "1",
            "/",
            ":",
            ".",
            "_",
            "-",
            "localhost",
            "docker.io/",
            "index.",
        ];
        let mut names = vec![String::new()];
        let mut usual_names = 0;
        for _ in 0..5 {
            names = Vec::from_iter(
                names
                    .iter()
                    .flat_map(|name| pieces.map(|piece| format!("{name}{piece}"))),
            );
            for name in &names {
                if let Some(reference) = parse_usual(name) {
                    assert_eq!(Ok(reference), Reference::try_from(name.as_str()), "{name}");
                    usual_names += 1;
                }
            }
        }
        assert!(usual_names > 1000);
        assert!(parse_usual("localhost:5000/team/my-app:3.12-slim").is_some());
    }
}
