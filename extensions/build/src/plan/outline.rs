//! Finds the stages that the target needs, and what each starts from. Needs no backend.

use std::collections::BTreeSet;

use sandkit_core::internal::{checked_image_reference, own_architecture, require_own_platform};
use sandkit_core::{Error, ErrorKind, Result};

use crate::dockerfile::expand::{Expander, Variables};
use crate::dockerfile::{Dockerfile, FromInstruction, Instruction, excerpt, invalid};

/// What `FROM` or `COPY --from` names.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Base {
    Scratch,
    /// A reference with a tag or a digest.
    Image(String),
    /// The stage with this index in the Dockerfile.
    Stage(usize),
}

pub(crate) struct Outline {
    /// The index and the base of each needed stage, after all that it needs. The target is last.
    pub(super) stages: Vec<(usize, Base)>,
    /// The images that those stages start from or copy from.
    pub(crate) images: BTreeSet<String>,
    /// The values of the arguments that were declared before the first `FROM`.
    pub(super) global_arguments: Variables,
    pub(super) expander: Expander,
}

impl Outline {
    pub(crate) fn new(dockerfile: &Dockerfile, given: &Variables, target: Option<&str>) -> Result<Self> {
        let mut outline = Self {
            stages: Vec::new(),
            images: BTreeSet::new(),
            global_arguments: platform_arguments(),
            expander: Expander::new(dockerfile.escape),
        };
        for (name, value) in &mut outline.global_arguments {
            *value = given.get(name).unwrap_or(value).clone();
        }
        for (origin, arguments) in &dockerfile.preamble {
            for argument in arguments {
                let default = argument
                    .default
                    .as_ref()
                    .map(|text| outline.expander.word(text, &outline.global_arguments));
                let default = default.transpose().map_err(|error| origin.blame(error))?;
                let value = given.get(&argument.name).cloned().or(default);
                outline
                    .global_arguments
                    .extend(value.map(|value| (argument.name.clone(), value)));
            }
        }
        let target = match target {
            Some(name) => find_stage(dockerfile, name, dockerfile.stages.len()).ok_or_else(|| {
                invalid(format!(
                    "{} has no stage `{}`",
                    dockerfile.path.display(),
                    excerpt(name)
                ))
            })?,
            None => dockerfile.stages.len() - 1,
        };
        outline.add_needed(dockerfile, target)?;
        Ok(outline)
    }

    /// Adds `target` after all the stages that it needs.
    fn add_needed(&mut self, dockerfile: &Dockerfile, target: usize) -> Result<()> {
        let mut waiting = vec![target];
        let mut added = BTreeSet::new();
        while let Some(&index) = waiting.last() {
            let stage = &dockerfile.stages[index];
            let base = self
                .base_of(dockerfile, &stage.from, index)
                .map_err(|error| stage.origin.blame(error))?;
            let mut needs = vec![(&stage.origin, base.clone())];
            for (origin, instruction) in &stage.instructions {
                let source = copy_source_or_refusal(dockerfile, instruction).map_err(|error| origin.blame(error))?;
                needs.extend(source.map(|source| (origin, source)));
            }
            for (_, need) in &needs {
                if let Base::Image(name) = need {
                    self.images.insert(name.clone());
                }
            }
            let missing = needs.into_iter().find_map(|(origin, need)| match need {
                Base::Stage(other) if !added.contains(&other) => Some((origin, other)),
                _ => None,
            });
            match missing {
                Some((origin, other)) if waiting.contains(&other) => {
                    return Err(origin.blame(invalid("this stage needs itself, directly or through others")));
                }
                Some((_, other)) => waiting.push(other),
                None => {
                    added.insert(index);
                    self.stages.push((index, base));
                    waiting.pop();
                }
            }
        }
        Ok(())
    }

    fn base_of(&mut self, dockerfile: &Dockerfile, from: &FromInstruction, index: usize) -> Result<Base> {
        if let Some(platform) = &from.platform {
            require_own_platform(&self.expander.word(platform, &self.global_arguments)?)?;
        }
        let name = self.expander.word(&from.image, &self.global_arguments)?;
        find_stage(dockerfile, &name, index).map_or_else(|| image_base(&name), |stage| Ok(Base::Stage(stage)))
    }
}

/// What the instruction copies from, if not from the context. Fails for an instruction that is not supported.
pub(super) fn copy_source_or_refusal(dockerfile: &Dockerfile, instruction: &Instruction) -> Result<Option<Base>> {
    let name = match instruction {
        Instruction::Unsupported { message, fix } => {
            return Err(Error::new(ErrorKind::Unsupported, message).with_fix(fix));
        }
        Instruction::Copy(copy) => copy.from.as_deref(),
        _ => None,
    };
    let Some(name) = name.map(|name| name.trim_matches(['"', '\''])) else {
        return Ok(None);
    };
    if name.contains('$') {
        return Err(invalid("`--from` takes no variable").with_fix("name a stage that starts with FROM ${VARIABLE}"));
    }
    let stage_count = dockerfile.stages.len();
    match name.parse().ok().or_else(|| find_stage(dockerfile, name, stage_count)) {
        Some(index) if index < stage_count => Ok(Some(Base::Stage(index))),
        Some(index) => Err(invalid(format!("there is no stage {index}"))),
        None => image_base(name).map(Some),
    }
}

/// The last stage called `name` among the first `count`.
fn find_stage(dockerfile: &Dockerfile, name: &str, count: usize) -> Option<usize> {
    let name = Some(name.to_lowercase());
    dockerfile.stages[..count]
        .iter()
        .rposition(|stage| stage.from.name == name)
}

fn image_base(name: &str) -> Result<Base> {
    if name == "scratch" {
        return Ok(Base::Scratch);
    }
    checked_image_reference(name).map(Base::Image)
}

/// The arguments that BuildKit declares itself.
fn platform_arguments() -> Variables {
    let architecture = own_architecture();
    let platform = format!("linux/{architecture}");
    let values = [
        ("PLATFORM", &*platform),
        ("OS", "linux"),
        ("ARCH", architecture),
        ("VARIANT", ""),
    ];
    let with_prefix = |prefix| values.map(|(name, value)| (format!("{prefix}{name}"), value.to_owned()));
    ["BUILD", "TARGET"].into_iter().flat_map(with_prefix).collect()
}
