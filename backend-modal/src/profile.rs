//! Modal's own settings. A setting `key` comes from the variable `MODAL_KEY`, or else from a *profile*: one table of
//! `~/.modal.toml`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use hyper::Uri;
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_remote::settings::Variables;
use toml::{Table, Value};

const DEFAULT_SERVER_URLS: &str = "https://api.modal.com,https://api.modal2.com";
const DEFAULT_PROFILE: &str = "default";
const HOME_VARIABLE: &str = if cfg!(windows) { "USERPROFILE" } else { "HOME" };
/// The settings of the logins that this backend does not have, each with its login's name.
const OTHER_LOGINS: [(&str, &str); 6] = [
    ("access_token", "an access token"),
    ("oidc_token_file", "OIDC"),
    ("oidc_trust_id", "OIDC"),
    ("oauth_refresh_token", "OAuth"),
    ("oauth_client_id", "OAuth"),
    ("oauth_jwt_key", "OAuth"),
];

/// What Modal's settings say. It has no `Debug`, since it holds the token.
pub(crate) struct Profile {
    /// The servers of the control plane, in order of preference. There is at least one.
    pub(crate) servers: Vec<Uri>,
    pub(crate) token_id: String,
    pub(crate) token_secret: String,
    /// Empty for the workspace's default environment.
    pub(crate) environment: String,
    pub(crate) image_builder_version: Option<String>,
    pub(crate) max_throttle_wait: Option<Duration>,
    pub(crate) extra_ca_cert_file: Option<PathBuf>,
    pub(crate) extra_ca_cert_dir: Option<PathBuf>,
    pub(crate) disable_api_proxy: bool,
}

impl Profile {
    /// Reads the settings. Every failure is `Unavailable`.
    pub(crate) fn load(variables: &Variables) -> Result<Self> {
        let sources = Sources::open(variables)?;
        sources.refuse_unsupported_settings()?;
        Ok(Self {
            servers: sources.servers()?,
            token_id: sources.token_part("token_id")?,
            token_secret: sources.token_part("token_secret")?,
            environment: sources.get("environment")?.unwrap_or_default(),
            image_builder_version: sources.get("image_builder_version")?,
            max_throttle_wait: sources.seconds("max_throttle_wait")?,
            extra_ca_cert_file: sources.get("extra_ca_cert_file")?.map(PathBuf::from),
            extra_ca_cert_dir: sources.get("extra_ca_cert_dir")?.map(PathBuf::from),
            disable_api_proxy: sources.flag("disable_api_proxy")?,
        })
    }
}

/// The variables, and the chosen profile.
struct Sources<'a> {
    variables: &'a Variables,
    /// Empty if there is no file.
    profile: Table,
    /// Names the profile and its file in errors.
    profile_description: String,
}

impl<'a> Sources<'a> {
    fn open(variables: &'a Variables) -> Result<Self> {
        let in_home = || Some(Path::new(&variables.get(HOME_VARIABLE)?).join(".modal.toml"));
        let path = variables.get("MODAL_CONFIG_PATH").map(PathBuf::from).or_else(in_home);
        let mut profiles = match &path {
            Some(path) => read_profiles(path)?,
            None => Table::new(),
        };
        let file = path.map_or_else(|| "~/.modal.toml".into(), |path| path.display().to_string());
        let name = choose_profile(&profiles, variables.get("MODAL_PROFILE"), &file)?;
        let profile = match profiles.remove(&name) {
            Some(Value::Table(profile)) => profile,
            _ => Table::new(),
        };
        Ok(Self {
            variables,
            profile,
            profile_description: format!("the profile `{name}` of {file}"),
        })
    }

    /// A setting as text. An empty value counts as unset.
    fn get(&self, key: &str) -> Result<Option<String>> {
        if let Some(value) = self.variables.get(&variable_for(key)) {
            return Ok(Some(value));
        }
        let text = match self.profile.get(key) {
            None => return Ok(None),
            Some(Value::String(text)) => text.trim().to_owned(),
            Some(Value::Boolean(flag)) => flag.to_string(),
            Some(Value::Integer(number)) => number.to_string(),
            Some(other) => return Err(self.error(key, &format!("cannot be of the type {}", other.type_str()))),
        };
        Ok(Some(text).filter(|text| !text.is_empty()))
    }

    /// An error that says where the setting `key` came from. It never quotes the value, which may be a token.
    fn error(&self, key: &str, problem: &str) -> Error {
        let variable = variable_for(key);
        if self.variables.get(&variable).is_some() {
            unavailable(format!("{variable} {problem}"))
        } else {
            unavailable(format!("`{key}` in {} {problem}", self.profile_description))
        }
    }

    fn refuse_unsupported_settings(&self) -> Result<()> {
        for (key, login) in OTHER_LOGINS {
            if self.get(key)?.is_some() {
                let error = self.error(key, &format!("is set, and sandkit cannot log in with {login}"));
                return Err(error.with_fix("unset it, and set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET"));
            }
        }
        if self.get("override_headers")?.is_some() {
            let error = self.error("override_headers", "is set, and sandkit does not support it");
            return Err(error.with_fix("unset it"));
        }
        Ok(())
    }

    fn token_part(&self, key: &str) -> Result<String> {
        match self.get(key)? {
            Some(text) if text.bytes().all(|byte| byte.is_ascii_graphic()) => Ok(text),
            Some(_) => Err(self.error(key, "has a character that no token has")),
            None => {
                let variable = variable_for(key);
                let message = format!("{variable} is not set, nor is `{key}` in {}", self.profile_description);
                Err(unavailable(message)
                    .with_fix("run `modal token new`, or set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET"))
            }
        }
    }

    fn servers(&self) -> Result<Vec<Uri>> {
        let list = self.get("server_url")?.unwrap_or_else(|| DEFAULT_SERVER_URLS.into());
        let servers: Option<Vec<Uri>> = list.split(',').map(|url| parse_server(url.trim())).collect();
        servers.ok_or_else(|| {
            self.error("server_url", "is not a list of servers")
                .with_fix("write each as https://HOST[:PORT], with commas between them")
        })
    }

    fn seconds(&self, key: &str) -> Result<Option<Duration>> {
        let Some(text) = self.get(key)? else { return Ok(None) };
        let seconds = text
            .parse()
            .map_err(|_| self.error(key, "is not a whole number of seconds"))?;
        Ok(Some(Duration::from_secs(seconds)))
    }

    fn flag(&self, key: &str) -> Result<bool> {
        let is_true = |text: String| text != "0" && !text.eq_ignore_ascii_case("false");
        Ok(self.get(key)?.is_some_and(is_true))
    }
}

/// Parses `http[s]://HOST[:PORT]`. A path or a user name is refused, since gRPC would drop it.
pub(crate) fn parse_server(url: &str) -> Option<Uri> {
    let uri: Uri = url.parse().ok()?;
    let is_http = matches!(uri.scheme_str(), Some("http" | "https"));
    let has_user = uri.authority()?.as_str().contains('@');
    (is_http && !has_user && uri.path() == "/" && uri.query().is_none()).then_some(uri)
}

fn variable_for(key: &str) -> String {
    format!("MODAL_{}", key.to_ascii_uppercase())
}

fn unavailable(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

/// The tables of the file at `path`. A missing file has none.
fn read_profiles(path: &Path) -> Result<Table> {
    let problem = |text: String| unavailable(format!("cannot read {}: {text}", path.display()));
    let content = match std::fs::read(path) {
        Ok(content) => content,
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(Table::new()),
        Err(cause) => return Err(problem(cause.to_string())),
    };
    let text =
        String::from_utf8(content).map_err(|_| problem("it is not UTF-8".into()).with_fix("save it as UTF-8"))?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    // The parser's full message quotes the line, which may hold a token.
    let profiles: Table = text.parse().map_err(|cause: toml::de::Error| {
        let offset = cause.span().map_or(0, |span| span.start);
        let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        problem(format!("line {line}: {}", cause.message()))
    })?;
    match profiles.iter().find(|(_, value)| !value.is_table()) {
        Some((key, _)) => Err(problem(format!("`{key}` is outside any profile")).with_fix("put it under `[default]`")),
        None => Ok(profiles),
    }
}

/// The profile that is `requested`, or else the active one, or else `default`.
fn choose_profile(profiles: &Table, requested: Option<String>, file: &str) -> Result<String> {
    if let Some(name) = requested {
        if !profiles.contains_key(&name) {
            let message = format!("MODAL_PROFILE names `{name}`, and {file} has no such profile");
            return Err(unavailable(message).with_fix("`modal profile list` lists them"));
        }
        return Ok(name);
    }
    let is_active = |name: &&String| profiles[*name].get("active") == Some(&Value::Boolean(true));
    let active: Vec<_> = profiles.keys().filter(is_active).collect();
    let problem = match active[..] {
        [name] => return Ok(name.clone()),
        [] if profiles.len() <= 1 => return Ok(DEFAULT_PROFILE.into()),
        [] => "several profiles, and none is active",
        _ => "more than one active profile",
    };
    Err(unavailable(format!("{file} has {problem}"))
        .with_fix("run `modal profile activate NAME`, or set MODAL_PROFILE"))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO_PROFILES: &str = "[home]\ntoken_id = 'ak-home'\ntoken_secret = 'as-HIDDEN'\n\
        [work]\ntoken_id = 'ak-work'\ntoken_secret = 'as-HIDDEN'\nactive = true\nenvironment = 'dev'\n";
    const LOGIN: &str = "[default]\ntoken_id = 'ak-1'\ntoken_secret = 'as-HIDDEN'\n";

    fn load(file: impl AsRef<[u8]>, variables: &[(&str, &str)]) -> Result<Profile> {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join(".modal.toml"), file).unwrap();
        let home_variable = (HOME_VARIABLE, home.path().to_str().unwrap());
        Profile::load(&Variables::only(variables.iter().copied().chain([home_variable])))
    }

    #[test]
    fn a_variable_wins_over_the_named_profile_which_wins_over_the_active_one() {
        let active = load(TWO_PROFILES, &[]).unwrap();
        assert_eq!((&*active.token_id, &*active.environment), ("ak-work", "dev"));
        assert_eq!(active.servers.len(), 2);
        let named = load(TWO_PROFILES, &[("MODAL_PROFILE", "home")]).unwrap();
        assert_eq!((&*named.token_id, &*named.environment), ("ak-home", ""));
        let overridden = load(TWO_PROFILES, &[("MODAL_TOKEN_ID", "ak-set")]).unwrap();
        assert_eq!((&*overridden.token_id, &*overridden.environment), ("ak-set", "dev"));
    }

    #[test]
    fn variables_alone_are_enough_and_the_config_path_replaces_the_home() {
        let variables = [
            ("MODAL_TOKEN_ID", "ak-1"),
            ("MODAL_TOKEN_SECRET", "as-1"),
            ("MODAL_CONFIG_PATH", "/no/such/file"),
            ("MODAL_SERVER_URL", "http://127.0.0.1:1, https://localhost/"),
        ];
        let profile = load("not TOML", &variables).unwrap();
        assert_eq!(profile.servers, ["http://127.0.0.1:1/", "https://localhost/"]);
    }

    #[test]
    fn a_file_from_a_windows_editor_is_read() {
        let text = format!("\u{feff}{LOGIN}max_throttle_wait = 5\ndisable_api_proxy = true\n");
        let profile = load(text.replace('\n', "\r\n"), &[]).unwrap();
        assert_eq!(profile.token_secret, "as-HIDDEN");
        assert_eq!(profile.max_throttle_wait, Some(Duration::from_secs(5)));
        assert!(profile.disable_api_proxy);
    }

    #[test]
    fn a_bad_setting_is_named_and_its_value_is_not_shown() {
        let refused = |file: &[u8], variables: &[(&str, &str)], words: &str| {
            let error = load(file, variables).err().expect(words);
            assert_eq!(error.kind(), ErrorKind::Unavailable);
            assert!(error.message().contains(words), "{error}");
            assert!(!format!("{error:?}").contains("HIDDEN"), "{error:?}");
        };
        for (file, words) in [
            (String::new(), "MODAL_TOKEN_ID is not set"),
            (
                "[default]\ntoken_id = 'a'".into(),
                "nor is `token_secret` in the profile `default`",
            ),
            ("[default]\ntoken_secret = as-HIDDEN".into(), "line 2"),
            ("token_secret = 'as-HIDDEN'".into(), "outside any profile"),
            ("[default]\ntoken_id = ['as-HIDDEN']".into(), "of the type array"),
            (TWO_PROFILES.replace("true", "false"), "none is active"),
            (format!("{LOGIN}active = true\n{TWO_PROFILES}"), "more than one active"),
            (format!("{LOGIN}oauth_refresh_token = 'HIDDEN'"), "log in with OAuth"),
            (format!("{LOGIN}oidc_trust_id = 'HIDDEN'"), "log in with OIDC"),
        ] {
            refused(file.as_bytes(), &[], words);
        }
        refused(b"\xff\xfe[\0", &[], "not UTF-8");
        for (variable, value) in [
            ("MODAL_ACCESS_TOKEN", "HIDDEN"),
            ("MODAL_OVERRIDE_HEADERS", "a:HIDDEN"),
            ("MODAL_PROFILE", "absent"),
            ("MODAL_TOKEN_SECRET", "HIDDEN\nX"),
            ("MODAL_SERVER_URL", "localhost:80"),
            ("MODAL_SERVER_URL", "https://user:HIDDEN@localhost"),
            ("MODAL_SERVER_URL", "https://localhost/HIDDEN"),
            ("MODAL_MAX_THROTTLE_WAIT", "soon"),
        ] {
            refused(LOGIN.as_bytes(), &[(variable, value)], variable);
        }
    }
}
