//! What a model is told about a tool, and how a call reaches its code.

use futures_util::future::BoxFuture;
use sandkit_core::{Capability, Network, Result};
use sandkit_workspace::internal::invalid;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{ToolImage, Tools};

/// A tool. It serialises to its name, description and schema, since a model's API may refuse any other key.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ToolDefinition {
    /// The tool's name, for [`Tools::call`].
    pub name: String,
    /// What the tool does, written for the model.
    pub description: String,
    /// A JSON schema of its arguments: a flat object of strings, integers and booleans.
    pub input_schema: Value,
    /// Whether the tool changes nothing.
    #[serde(skip)]
    pub read_only: bool,
    /// Whether the tool may overwrite or delete something in the sandbox.
    #[serde(skip)]
    pub destructive: bool,
    /// Whether the tool may reach beyond the sandbox, through its network.
    #[serde(skip)]
    pub open_world: bool,
}

/// What a tool does to the sandbox, from which the hints in its definition follow.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Effect {
    Reads,
    Adds,
    Replaces,
    /// Whatever the model's command does.
    Runs,
}

/// What a sandbox must have for a tool to be offered.
#[derive(Clone, Copy)]
pub(crate) enum Requirement {
    Nothing,
    Capabilities(&'static [Capability]),
    Versions,
}

/// A tool, implemented on the struct of its arguments. The model reads the struct's doc comment as the tool's
/// description, and the fields' doc comments in the schema.
pub(crate) trait Tool: DeserializeOwned + JsonSchema + Send + 'static {
    const NAME: &str;
    const EFFECT: Effect;
    const REQUIREMENT: Requirement = Requirement::Nothing;

    /// A `String`, or a [`Reply`] with pictures.
    type Output: Into<Reply>;

    fn run(self, tools: &Tools) -> impl Future<Output = Result<Self::Output>> + Send;
}

/// What a tool that has succeeded shows the model.
pub(crate) struct Reply {
    pub(crate) text: String,
    pub(crate) images: Vec<ToolImage>,
}

impl From<String> for Reply {
    fn from(text: String) -> Self {
        Self {
            text,
            images: Vec::new(),
        }
    }
}

/// A [`Tool`] with its type erased.
pub(crate) struct CatalogueEntry {
    pub(crate) name: &'static str,
    pub(crate) requirement: Requirement,
    effect: Effect,
    schema: fn() -> Value,
    pub(crate) run: for<'a> fn(&'a Tools, Value) -> BoxFuture<'a, Result<Reply>>,
}

impl CatalogueEntry {
    pub(crate) const fn of<T: Tool>() -> Self {
        Self {
            name: T::NAME,
            requirement: T::REQUIREMENT,
            effect: T::EFFECT,
            schema: schema_of::<T>,
            run: run::<T>,
        }
    }

    pub(crate) fn is_destructive(&self) -> bool {
        matches!(self.effect, Effect::Replaces | Effect::Runs)
    }

    pub(crate) fn define(&self, network: Option<&Network>) -> ToolDefinition {
        let mut input_schema = (self.schema)();
        let description = input_schema
            .as_object_mut()
            .and_then(|schema| schema.remove("description"));
        ToolDefinition {
            name: self.name.to_owned(),
            description: description
                .as_ref()
                .and_then(Value::as_str)
                .unwrap_or_default()
                .replace('\n', " "),
            input_schema,
            read_only: self.effect == Effect::Reads,
            destructive: self.is_destructive(),
            open_world: self.effect == Effect::Runs && network != Some(&Network::None),
        }
    }
}

/// The schema of a tool's arguments, without the keywords that some models' APIs refuse.
fn schema_of<T: Tool>() -> Value {
    let settings = SchemaSettings::default().with(|settings| settings.meta_schema = None);
    let mut schema = settings.into_generator().into_root_schema_for::<T>();
    schema.remove("title");
    for property in schema
        .get_mut("properties")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flat_map(|all| all.values_mut())
    {
        let Some(property) = property.as_object_mut() else {
            continue;
        };
        property.retain(|keyword, value| keyword != "format" && !value.is_null());
        if let Some(Value::Array(types)) = property.get("type") {
            property["type"] = types[0].clone();
        }
    }
    schema.to_value()
}

fn run<T: Tool>(tools: &Tools, arguments: Value) -> BoxFuture<'_, Result<Reply>> {
    Box::pin(async move {
        let parsed = match arguments {
            Value::Null => Ok(Value::Object(serde_json::Map::new())),
            Value::String(json) => serde_json::from_str(&json),
            other => Ok(other),
        };
        let parsed = parsed.map_err(|cause| cause.to_string()).and_then(|arguments| {
            if !arguments.is_object() {
                return Err("they are not a JSON object".to_owned());
            }
            serde_path_to_error::deserialize::<_, T>(arguments).map_err(|cause| cause.to_string())
        });
        let tool = parsed.map_err(|reason| {
            invalid(format!("the arguments do not fit `{}`: {reason}", T::NAME)).with_fix("follow the tool's schema")
        })?;
        tool.run(tools).await.map(Into::into)
    })
}
