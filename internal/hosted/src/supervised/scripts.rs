//! The Perl that runs in the sandbox.

/// A file with the ones that it builds on.
macro_rules! script {
    ($($name:literal),+) => { concat!(include_str!("scripts/common.pl"), $(include_str!(concat!("scripts/", $name, ".pl"))),+) };
}

pub(super) const PERL: &str = "perl";
/// Where the scripts keep their files. Only root can enter it.
pub(super) const STATE: &str = "/var/lib/sandkit";

#[derive(Clone, Copy)]
pub(super) enum Script {
    Supervise,
    Control,
    Prepare,
    Write,
    Upload,
    Watch,
    Dial,
    Stage,
    Survey,
    Pack,
    Apply,
}

impl Script {
    /// Without comments and indentation, since it travels with each request.
    pub(super) fn text(self) -> String {
        let source = match self {
            Self::Supervise => script!("job", "log", "launch", "supervise"),
            Self::Control => script!("job", "log", "control"),
            Self::Prepare => script!("job", "prepare"),
            Self::Write => script!("files", "write"),
            Self::Upload => script!("files", "upload"),
            Self::Watch => script!("watch"),
            Self::Dial => script!("dial"),
            Self::Stage => script!("job", "stage"),
            Self::Survey => script!("walk", "survey"),
            Self::Pack => script!("walk", "pack"),
            Self::Apply => script!("files", "apply"),
        };
        bare(source)
    }

    /// The same, printing lines of base64.
    pub(super) fn printing_text(self) -> String {
        format!("{}\n{}", bare(include_str!("scripts/text.pl")), self.text())
    }
}

fn bare(source: &str) -> String {
    source
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect::<Vec<_>>()
        .join("\n")
}
