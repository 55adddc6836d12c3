//! What the backends' typed builders share.
//!
//! A builder only writes the string that [`Registry::open`] reads, so each setting has one parser.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use crate::driver::BackendFactory;
use crate::{Backend, ByteSize, Error, Registry, Result};

/// A setting's text, `None` to leave the setting out, or why the value has no text.
pub type Encoded = Result<Option<String>, &'static str>;

/// The values that a builder has been given.
#[derive(Clone, Default)]
pub struct SettingValues(BTreeMap<&'static str, Encoded>);

impl SettingValues {
    /// Replaces the value of `key`.
    pub fn set(&mut self, key: &'static str, value: Encoded) {
        self.0.insert(key, value);
    }

    /// Writes `NAME?KEY=VALUE&…`.
    pub fn to_backend_string(&self, factory: &impl BackendFactory) -> Result<String> {
        let mut query = form_urlencoded::Serializer::new(String::new());
        for (key, value) in &self.0 {
            match value {
                Ok(Some(text)) => query.append_pair(key, text),
                Ok(None) => continue,
                Err(reason) => return Err(Error::invalid(format!("the setting `{key}` {reason}"))),
            };
        }
        let query = query.finish();
        let separator = if query.is_empty() { "" } else { "?" };
        Ok(format!("{}{separator}{query}", factory.name()))
    }

    /// Opens the backend of `factory` with these values.
    pub async fn open(&self, factory: impl BackendFactory) -> Result<Backend> {
        let backend = self.to_backend_string(&factory)?;
        let mut registry = Registry::new();
        registry.register(factory)?;
        registry.open(&backend).await.map(super::apply_global_wrappers)
    }
}

/// Shows only the keys: a value may hold a credential.
impl fmt::Debug for SettingValues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// Encodes text.
pub fn text(value: impl Into<String>) -> Encoded {
    Ok(Some(value.into()))
}

/// Encodes a host path.
pub fn path(value: impl AsRef<Path>) -> Encoded {
    text(value.as_ref().to_str().ok_or("must be a path in UTF-8")?)
}

/// Encodes a duration.
pub fn duration(value: Duration) -> Encoded {
    text(humantime::format_duration(value).to_string())
}

/// Encodes a size.
pub fn size(value: ByteSize) -> Encoded {
    text(value.to_string())
}

/// Encodes `on` or `off`.
pub fn switch(is_on: bool) -> Encoded {
    text(if is_on { "on" } else { "off" })
}

/// Encodes `ITEM,…`.
pub fn list(items: impl IntoIterator<Item = impl Into<String>>) -> Encoded {
    let items: Vec<String> = items.into_iter().map(Into::into).collect();
    if items.iter().any(|item| item.is_empty() || item.contains(',')) {
        return Err("cannot have an item that is empty or holds a comma");
    }
    Ok((!items.is_empty()).then(|| items.join(",")))
}

/// Encodes `LEFT=RIGHT,…`. The parser splits each pair at its last `=`.
pub fn pairs(pairs: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Encoded {
    let mut items = Vec::new();
    for (left, right) in pairs {
        let right = right.into();
        if right.contains('=') {
            return Err("cannot have `=` in the second half of a pair");
        }
        items.push(format!("{}={right}", left.into()));
    }
    list(items)
}

/// Defines a backend's builder, and `builder()` on its factory.
///
/// Each line is a setting: `key(argument type) => encoder`. The encoder is a function of this module.
#[doc(hidden)]
#[macro_export]
macro_rules! backend_builder {
    // A hosted service has four common settings, and reads its credentials from variables.
    ($(#[$doc:meta])+ $builder:ident for hosted $factory:ident { $($settings:tt)+ }) => {
        $crate::backend_builder! {
            $(#[$doc])+
            $builder for $factory {
                $($settings)+
                /// Sets how long a sandbox outlives an owner that has died. The default is a minute.
                lease(::std::time::Duration) => duration;
                /// Sets the longest lifetime that your plan allows.
                max_lifetime(::std::time::Duration) => duration;
                /// Sets the deadline for a call. Slow calls get ten times that. The default is 30 seconds.
                request_timeout(::std::time::Duration) => duration;
                /// Sets how long a spawn waits while the service has no room for it. The default is two minutes.
                create_wait(::std::time::Duration) => duration;
            }
        }

        impl $builder {
            /// Reads the service's variables, such as its API key, only from `variables`, and not from the environment.
            /// They are not part of [`to_backend_string`](Self::to_backend_string).
            #[must_use]
            pub fn variables(
                mut self,
                variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
            ) -> Self {
                self.factory = $factory::with_variables(variables);
                self
            }
        }
    };

    ($(#[$doc:meta])+ $builder:ident for $factory:ident {
        $($(#[$setting_doc:meta])+ $key:ident($argument:ty) => $encoder:ident;)+
    }) => {
        $(#[$doc])+
        ///
        /// Each method sets the setting of the same name, in place of any earlier value. `Debug` hides the values.
        #[derive(Debug, Clone, Default)]
        pub struct $builder {
            factory: $factory,
            values: $crate::internal::typed_settings::SettingValues,
        }

        impl $factory {
            /// Starts to open the backend with typed settings, in place of a string.
            pub fn builder() -> $builder {
                $builder::default()
            }
        }

        impl $builder {
            $(
                $(#[$setting_doc])+
                #[must_use]
                pub fn $key(mut self, value: $argument) -> Self {
                    self.values.set(stringify!($key), $crate::internal::typed_settings::$encoder(value));
                    self
                }
            )+

            /// The same settings as `NAME?KEY=VALUE&…`, for `sandkit::open`, a `Locator` or `--backend`.
            ///
            /// # Errors
            ///
            /// `InvalidInput` for a value that the string cannot hold, such as a path that is not UTF-8.
            pub fn to_backend_string(&self) -> $crate::Result<String> {
                self.values.to_backend_string(&self.factory)
            }

            /// Opens the backend.
            ///
            /// # Errors
            ///
            /// `InvalidInput` for a wrong value, and `Unavailable`, with the fix, if the runtime or a login is missing.
            pub async fn open(self) -> $crate::Result<$crate::Backend> {
                self.values.open(self.factory).await
            }
        }
    };
}

/// Defines the enum for a setting that takes one of a few words.
#[doc(hidden)]
#[macro_export]
macro_rules! setting_choices {
    ($(#[$doc:meta])+ $name:ident { $($(#[$variant_doc:meta])+ $variant:ident = $word:literal,)+ }) => {
        $(#[$doc])+
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_doc])+ $variant,)+
        }

        impl From<$name> for String {
            fn from(choice: $name) -> Self {
                match choice {
                    $($name::$variant => $word.into(),)+
                }
            }
        }
    };
}
