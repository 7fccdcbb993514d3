//! Declares a section of the config, so that each of its keys is written once.

use ckpt_train::Result;

use super::settings::Settings;
use super::value::Given;

/// The key that a field of a [`section`] is read from.
pub(super) struct Key<'a> {
    pub settings: &'a Settings,
    /// With its section, as in `data.train`.
    pub name: &'static str,
}

impl Key<'_> {
    /// Its value, if it is set. `read` converts that, or says what was expected.
    pub(super) fn get<T>(&self, read: impl Fn(&Given) -> Result<T, String>) -> Result<Option<T>> {
        self.settings.get(self.name, read)
    }
}

/// Makes a struct with a field for each key, in the order that checkpoints save them, and gives it
///
/// - `KEYS`: the section's name, and the names of its keys;
/// - `from_keys(settings, ..)`, which sets each field to the expression after it. Those may use what is listed after
///   `from`: the field's own [`Key`], and then any other arguments.
macro_rules! section {
    (
        $(#[$about:meta])*
        struct $name:ident in $section:literal from ($key:ident $(, $argument:ident: $argument_type:ty)*) {
            $($(#[$field_about:meta])* $visibility:vis $field:ident: $type:ty = $value:expr,)*
        }
    ) => {
        $(#[$about])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize)]
        pub(crate) struct $name {
            $($(#[$field_about])* $visibility $field: $type,)*
        }

        impl $name {
            pub(super) const KEYS: (&str, &[&str]) = ($section, &[$(stringify!($field)),*]);

            pub(super) fn from_keys(
                settings: &super::settings::Settings,
                $($argument: $argument_type),*
            ) -> ckpt_train::Result<Self> {
                let mut $key = super::section::Key { settings, name: $section };
                Ok(Self {
                    $($field: {
                        $key.name = concat!($section, ".", stringify!($field));
                        $value
                    }),*
                })
            }
        }
    };
}

pub(super) use section;
