//! Builds the tree from a parser's events, and refuses a document that expands without bound.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::rc::Rc;

use granit_parser::{Event, Parser, ScalarStyle, StrInput};
use sandkit_core::internal::{escaped, read_text};
use sandkit_core::{ByteSize, Error, ErrorKind, Result};

use super::{Node, Pair, Place, Value, invalid};

const MAX_FILE_SIZE: ByteSize = ByteSize::mib(1);
/// The most that a file may come to once each alias is written out.
const MAX_EXPANDED_SIZE: ByteSize = ByteSize::mib(8);
/// What a node counts for besides its text.
const NODE_BYTES: u64 = 16;
const MAX_DEPTH: usize = 64;
/// The name of each field below a key repeats that key.
const MAX_KEY_BYTES: usize = 512;
const MERGE_KEY: &str = "<<";

/// Blocks.
pub(crate) fn read(file: &Path) -> Result<Rc<Node>> {
    parse(file, &read_text(file, MAX_FILE_SIZE)?)
}

fn parse(file: &Path, text: &str) -> Result<Rc<Node>> {
    let mut builder = TreeBuilder {
        parser: Parser::new_from_str(text),
        place: Place::new(file, 1),
        anchors: HashMap::new(),
        expanded_bytes: 0,
    };
    let mut root = None;
    loop {
        match builder.next_event()? {
            Event::StreamEnd => {
                return root.ok_or_else(|| builder.place.at_line(1).blame(invalid("the file is empty")));
            }
            Event::StreamStart | Event::DocumentStart(..) | Event::DocumentEnd => {}
            first => {
                let document = builder.read_node(first, 0)?;
                if !matches!(document.value, Value::Null) && root.replace(Rc::clone(&document)).is_some() {
                    return Err(document.place.blame(invalid("a file can hold only one YAML document")));
                }
            }
        }
    }
}

struct TreeBuilder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    /// Where the last event started.
    place: Place,
    /// Each anchor's node, and the size to which that node expands.
    anchors: HashMap<usize, (Rc<Node>, u64)>,
    expanded_bytes: u64,
}

impl<'a> TreeBuilder<'a> {
    fn next_event(&mut self) -> Result<Event<'a>> {
        loop {
            let (event, span) = match self.parser.next() {
                Some(Ok(event_and_span)) => event_and_span,
                Some(Err(cause)) => {
                    let error = invalid(format!("it is not valid YAML: {}", escaped(&cause.kind().to_string())));
                    return Err(self.place.at_line(cause.marker().line()).blame(error));
                }
                None => return Err(self.place.blame(invalid("the file ends too soon"))),
            };
            self.place = self.place.at_line(span.start.line());
            // Another crate in the program may have turned the parser's comments on.
            let is_structure = matches!(
                event,
                Event::StreamStart
                    | Event::StreamEnd
                    | Event::DocumentStart(..)
                    | Event::DocumentEnd
                    | Event::SequenceEnd
                    | Event::MappingEnd
            );
            if is_structure || event.is_node() {
                return Ok(event);
            }
        }
    }

    fn spend(&mut self, bytes: u64) -> Result<()> {
        self.expanded_bytes += bytes;
        if self.expanded_bytes > MAX_EXPANDED_SIZE.as_u64() {
            return Err(self.too_large(format!("the file expands to over {MAX_EXPANDED_SIZE}")));
        }
        Ok(())
    }

    fn too_large(&self, message: String) -> Error {
        self.place.blame(Error::new(ErrorKind::LimitExceeded, message))
    }

    fn read_node(&mut self, first: Event<'a>, depth: usize) -> Result<Rc<Node>> {
        let (place, anchor, bytes_before) = (self.place.clone(), first.anchor_id(), self.expanded_bytes);
        if depth > MAX_DEPTH {
            return Err(self.too_large(format!("the file nests over {MAX_DEPTH} deep")));
        }
        if let Some(tag) = first.tag().filter(|tag| !tag.is_yaml_core_schema()) {
            let message = format!("the tag `{}` is not supported", escaped(&tag.original()));
            return Err(place.blame(Error::new(ErrorKind::Unsupported, message).with_fix("write the final value out")));
        }
        self.spend(NODE_BYTES)?;
        let value = match first {
            Event::Alias(id) => {
                let unknown = || place.blame(invalid("an alias stands inside its own anchor"));
                let (node, bytes) = self.anchors.get(&id).cloned().ok_or_else(unknown)?;
                return self.spend(bytes).map(|()| node);
            }
            Event::Scalar(text, ScalarStyle::Plain, _, None)
                if matches!(&*text, "" | "~" | "null" | "Null" | "NULL") =>
            {
                Value::Null
            }
            Event::Scalar(text, ..) => {
                self.spend(text.len() as u64)?;
                Value::Text(text.into_owned())
            }
            Event::SequenceStart(..) => Value::List(self.read_list(depth + 1)?),
            Event::MappingStart(..) => Value::Map(self.read_map(depth + 1)?),
            _ => return Err(place.blame(invalid("a value is missing"))),
        };
        let node = Rc::new(Node { place, value });
        self.anchors
            .extend(anchor.map(|id| (id, (Rc::clone(&node), self.expanded_bytes - bytes_before))));
        Ok(node)
    }

    fn read_list(&mut self, depth: usize) -> Result<Vec<Rc<Node>>> {
        let mut items = Vec::new();
        loop {
            match self.next_event()? {
                Event::SequenceEnd => return Ok(items),
                first => items.push(self.read_node(first, depth)?),
            }
        }
    }

    /// A map's own keys win over merged ones, and an earlier merged map wins over a later one.
    fn read_map(&mut self, depth: usize) -> Result<Vec<Rc<Pair>>> {
        let mut pairs = Vec::new();
        let mut merged = Vec::new();
        let mut keys = HashSet::new();
        loop {
            let key = match self.next_event()? {
                Event::MappingEnd => break,
                first => self.read_node(first, depth)?,
            };
            let place = key.place.clone();
            let Value::Text(key) = &key.value else {
                return Err(place.blame(invalid("a key must be text")));
            };
            if key.len() > MAX_KEY_BYTES {
                return Err(self.too_large(format!("a key has over {MAX_KEY_BYTES} bytes")));
            }
            let first = self.next_event()?;
            let value = self.read_node(first, depth)?;
            if key == MERGE_KEY {
                merged.extend(
                    pairs_to_merge(&value)
                        .ok_or_else(|| place.blame(invalid("`<<` takes a map, or a list of maps")))?,
                );
            } else if keys.insert(key.clone()) {
                pairs.push(Rc::new(Pair {
                    key: key.clone(),
                    place,
                    value,
                }));
            } else {
                return Err(place.blame(invalid(format!("the key `{}` is there twice", escaped(key)))));
            }
        }
        pairs.extend(merged.into_iter().filter(|pair| keys.insert(pair.key.clone())));
        Ok(pairs)
    }
}

fn pairs_to_merge(node: &Rc<Node>) -> Option<Vec<Rc<Pair>>> {
    let maps = match &node.value {
        Value::List(items) => items,
        _ => std::slice::from_ref(node),
    };
    let pairs_of = |map: &Rc<Node>| match &map.value {
        Value::Map(pairs) => Some(pairs.clone()),
        _ => None,
    };
    Some(maps.iter().map(pairs_of).collect::<Option<Vec<_>>>()?.concat())
}
