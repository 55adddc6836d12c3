//! Finds the token, team and project in the environment, as Vercel's own SDK does.
//!
//! An OIDC token lasts some hours. When it is about to expire, the next of these takes its place: a newer OIDC token in
//! the variable or in its file, `VERCEL_TOKEN`, and the login of Vercel's CLI.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sandkit_core::internal::read_text;
use sandkit_core::{ByteSize, Caveat, CaveatScope, Error, ErrorKind, Result};
use sandkit_remote::settings::Variables;
use sandkit_support::lock;
use serde::Deserialize;

const FIX: &str =
    "set VERCEL_TOKEN, VERCEL_TEAM_ID and VERCEL_PROJECT_ID, or the VERCEL_OIDC_TOKEN of `vercel env pull`";
const RENEW_FIX: &str = "set VERCEL_TOKEN, or run `vercel login`";
/// A token is replaced this long before it expires, which allows for slow requests and for clocks that differ.
const EXPIRY_MARGIN: Duration = Duration::from_secs(60);
const MAX_FILE_SIZE: ByteSize = ByteSize::kib(64);

#[derive(Clone)]
pub(crate) struct Credentials {
    pub(crate) team: String,
    pub(crate) project: String,
    variables: Variables,
    current: Arc<Mutex<Token>>,
}

#[derive(Clone)]
struct Token {
    text: String,
    /// `None` if the token states no end.
    expires_at: Option<SystemTime>,
}

/// What an OIDC token says of itself. Vercel checks the signature.
#[derive(Default, Deserialize)]
struct Claims {
    #[serde(rename = "owner_id")]
    team: Option<String>,
    #[serde(rename = "project_id")]
    project: Option<String>,
    /// In seconds since 1970.
    #[serde(rename = "exp")]
    expiry: Option<u64>,
}

impl Credentials {
    pub(crate) fn read(variables: &Variables) -> Result<Self> {
        let oidc_tokens = oidc_tokens(variables)?;
        let (team, project) = scope(variables, oidc_tokens.first())?;
        let current = if oidc_tokens.is_empty() {
            Token::lasting(variables.require("VERCEL_TOKEN", FIX)?)
        } else {
            let still_valid = oidc_tokens.into_iter().find(|token| token.lasts(Duration::ZERO));
            best_token(variables).or(still_valid).ok_or_else(|| {
                let fix = format!("run `vercel env pull` again, or {RENEW_FIX}");
                Error::new(ErrorKind::Unavailable, "Vercel's OIDC token has expired").with_fix(fix)
            })?
        };
        Ok(Self {
            team,
            project,
            variables: variables.clone(),
            current: Arc::new(Mutex::new(current)),
        })
    }

    /// The token for the next request.
    pub(crate) fn token(&self) -> String {
        let mut current = lock(&self.current);
        if !current.lasts(EXPIRY_MARGIN)
            && let Some(better) = best_token(&self.variables)
        {
            *current = better;
        }
        current.text.clone()
    }

    /// The caveat for a sandbox of this `lifetime`, if the token expires first and nothing is there to replace it.
    pub(crate) fn caveat_for(&self, lifetime: Duration) -> Option<Caveat> {
        let has_replacement =
            self.variables.get("VERCEL_OIDC_TOKEN_FILE").is_some() || lasting_token(&self.variables).is_some();
        if has_replacement || lock(&self.current).lasts(lifetime) {
            return None;
        }
        let message = "VERCEL_OIDC_TOKEN expires within the sandbox's lifetime, and calls and renewals then fail";
        Some(Caveat::new("token_expires", CaveatScope::Always, message, RENEW_FIX))
    }
}

impl Token {
    fn lasting(text: String) -> Self {
        Self { text, expires_at: None }
    }

    fn oidc(text: String) -> Self {
        let expiry = Claims::of(&text).expiry;
        let expires_at = expiry.and_then(|seconds| UNIX_EPOCH.checked_add(Duration::from_secs(seconds)));
        Self { text, expires_at }
    }

    fn lasts(&self, duration: Duration) -> bool {
        self.expires_at.is_none_or(|end| end > SystemTime::now() + duration)
    }
}

impl Claims {
    /// An OIDC token is a JWT, whose second part holds the claims. Any other text has none.
    fn of(token: &str) -> Self {
        let parse = || {
            let encoded = token.split('.').nth(1)?.trim_end_matches('=');
            serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(encoded).ok()?).ok()
        };
        parse().unwrap_or_default()
    }
}

/// The team and the project, from the variables or else from the OIDC token.
fn scope(variables: &Variables, oidc_token: Option<&Token>) -> Result<(String, String)> {
    let claims = oidc_token.map(|token| Claims::of(&token.text)).unwrap_or_default();
    let from_variables = || {
        if oidc_token.is_none() {
            variables.require("VERCEL_TOKEN", FIX)?;
        }
        let team = variables.require("VERCEL_TEAM_ID", FIX)?;
        Ok((team, variables.require("VERCEL_PROJECT_ID", FIX)?))
    };
    from_variables().or_else(|unset| claims.team.zip(claims.project).ok_or(unset))
}

fn best_token(variables: &Variables) -> Option<Token> {
    let mut oidc_tokens = oidc_tokens(variables).unwrap_or_default().into_iter();
    let fresh = oidc_tokens.find(|token| token.lasts(EXPIRY_MARGIN));
    fresh.or_else(|| lasting_token(variables))
}

fn oidc_tokens(variables: &Variables) -> Result<Vec<Token>> {
    let mut texts = Vec::from_iter(variables.get("VERCEL_OIDC_TOKEN"));
    if let Some(path) = variables.get("VERCEL_OIDC_TOKEN_FILE") {
        let text = read_text(path.as_ref(), MAX_FILE_SIZE).map_err(|error| {
            let message = format!("VERCEL_OIDC_TOKEN_FILE: {}", error.message());
            Error::new(ErrorKind::Unavailable, message).with_fix("name a file that holds the token, or unset it")
        })?;
        texts.extend(Some(text.trim().to_owned()).filter(|text| !text.is_empty()));
    }
    Ok(texts.into_iter().map(Token::oidc).collect())
}

fn lasting_token(variables: &Variables) -> Option<Token> {
    variables
        .get("VERCEL_TOKEN")
        .map(Token::lasting)
        .or_else(|| cli_login(variables))
}

/// The token that `vercel login` stored, unless it has expired.
fn cli_login(variables: &Variables) -> Option<Token> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Login {
        token: String,
        /// In seconds since 1970.
        expires_at: Option<u64>,
    }
    let folder = |name| variables.get(name).map(PathBuf::from);
    let data_folder = if cfg!(windows) {
        folder("LOCALAPPDATA")?
    } else if cfg!(target_os = "macos") {
        folder("HOME")?.join("Library/Application Support")
    } else {
        folder("XDG_DATA_HOME").or_else(|| Some(folder("HOME")?.join(".local/share")))?
    };
    let json = read_text(&data_folder.join("com.vercel.cli/auth.json"), MAX_FILE_SIZE).ok()?;
    let login: Login = serde_json::from_str(&json).ok()?;
    let expires_at = login.expires_at.map(Duration::from_secs);
    let token = Token {
        text: login.token,
        expires_at: expires_at.and_then(|since_epoch| UNIX_EPOCH.checked_add(since_epoch)),
    };
    token.lasts(EXPIRY_MARGIN).then_some(token)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_oidc_token_names_its_project_unless_the_variables_do() {
        let token = format!(
            "a.{}.c",
            BASE64_URL_SAFE_NO_PAD.encode(r#"{"owner_id":"team","project_id":"own"}"#)
        );
        let project = |given: &[(&str, &str)]| {
            Credentials::read(&Variables::only(given.iter().copied())).map(|found| found.project)
        };
        let oidc = ("VERCEL_OIDC_TOKEN", token.as_str());
        assert_eq!(project(&[oidc]).unwrap(), "own");
        assert_eq!(
            project(&[oidc, ("VERCEL_TEAM_ID", "t"), ("VERCEL_PROJECT_ID", "other")]).unwrap(),
            "other"
        );
        assert_eq!(
            project(&[("VERCEL_TOKEN", "t")]).unwrap_err().message(),
            "VERCEL_TEAM_ID is not set"
        );
    }
}
