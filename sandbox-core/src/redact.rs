//! Placeholders for `Debug` output, which must not show variables' values, arguments, input or file content.

use std::collections::BTreeMap;
use std::fmt;

/// Shows only the length of some bytes.
pub(crate) struct Redacted(usize);

impl Redacted {
    pub(crate) fn new(value: impl AsRef<[u8]>) -> Self {
        Self(value.as_ref().len())
    }
}

impl fmt::Debug for Redacted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.0)
    }
}

/// Shows only the names of environment variables.
pub(crate) struct VariableNames<'a>(pub(crate) &'a BTreeMap<String, String>);

impl fmt::Debug for VariableNames<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;
    use std::time::Duration;

    use crate::driver::{Control, ExecRequest, LayerItem, SpawnRequest, Stdin};
    use crate::*;

    const PRIVATE: &str = "hunter2";

    fn assert_hidden(value: impl Debug) {
        let shown = format!("{value:?}");
        // A `Vec<u8>` would show as numbers.
        let as_numbers = format!("{:?}", PRIVATE.as_bytes());
        assert!(!shown.contains(PRIVATE), "{shown}");
        assert!(!shown.contains(as_numbers.trim_matches(['[', ']'])), "{shown}");
    }

    #[test]
    fn a_spec_and_whatever_holds_one_show_only_the_names_of_variables() {
        let secret = Secret::new("TOKEN", "example.com", PRIVATE);
        let spec = Spec::new()
            .env("PASSWORD", PRIVATE)
            .secret(secret)
            .after_restore(PRIVATE);
        let info = SandboxInfo::new(SandboxId::random("test").unwrap(), &spec);
        assert!(format!("{spec:?}").contains("PASSWORD"));
        assert!(format!("{info:?}").contains("PASSWORD"));
        assert_hidden(&spec);
        assert_hidden(&info);
        assert_hidden(SnapshotInfo::new(
            SnapshotId::random("test").unwrap(),
            SnapshotKind::Files,
            info,
        ));
        assert_hidden(Fork::new().spec(spec.clone()));
        assert_hidden(Migration::new().spec(spec.clone()));
        assert_hidden(PoolOptions::new(spec.clone(), 1));
        assert_hidden(SpawnRequest::new(spec));
    }

    #[test]
    fn a_command_shows_only_the_name_of_its_program() {
        let command = Command::new("curl")
            .arg(PRIVATE)
            .env("PASSWORD", PRIVATE)
            .stdin(PRIVATE);
        assert!(format!("{command:?}").contains("curl"));
        assert_hidden(command);
        assert_hidden(Command::shell(PRIVATE));
        assert_hidden(ExecRequest::new(vec![PRIVATE.into()], "/".into()));
        assert_hidden(ProcessInfo::new(ProcessId::new("1"), PRIVATE, None));
        assert_hidden(ProcessUsage::new(1, PRIVATE.into(), Duration::ZERO, ByteSize::bytes(0)));
    }

    #[test]
    fn input_and_file_content_are_hidden() {
        assert_hidden(Stdin::Data(PRIVATE.into()));
        assert_hidden(Control::Write(PRIVATE.into()));
        assert_hidden(TreeItem::Data(PRIVATE.into()));
        assert_hidden(LayerItem::Data(PRIVATE.into()));
        assert_hidden(Ready::http(80, format!("/health?token={PRIVATE}"), 200));
    }
}
