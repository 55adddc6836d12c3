//! Finds the token, team and project in the environment, as Vercel's own SDK does.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use sandkit_core::Result;
use sandkit_remote::settings::Variables;
use serde::Deserialize;

const FIX: &str =
    "set VERCEL_TOKEN, VERCEL_TEAM_ID and VERCEL_PROJECT_ID, or the VERCEL_OIDC_TOKEN of `vercel env pull`";

#[derive(Clone)]
pub(crate) struct Credentials {
    pub(crate) token: String,
    pub(crate) team: String,
    pub(crate) project: String,
}

impl Credentials {
    pub(crate) fn read(variables: &Variables) -> Result<Self> {
        let oidc_token = variables.get("VERCEL_OIDC_TOKEN");
        let token_scope = oidc_token.as_deref().and_then(Scope::from_oidc_token);
        let token = match oidc_token {
            Some(token) => token,
            None => variables.require("VERCEL_TOKEN", FIX)?,
        };
        let Scope { team, project } = match Scope::from_variables(variables) {
            Ok(scope) => scope,
            Err(unset) => token_scope.ok_or(unset)?,
        };
        Ok(Self { token, team, project })
    }
}

/// The team and project that own the sandboxes. The serialised names are those of an OIDC token's claims.
#[derive(Deserialize)]
struct Scope {
    #[serde(rename = "owner_id")]
    team: String,
    #[serde(rename = "project_id")]
    project: String,
}

impl Scope {
    fn from_variables(variables: &Variables) -> Result<Self> {
        Ok(Self {
            team: variables.require("VERCEL_TEAM_ID", FIX)?,
            project: variables.require("VERCEL_PROJECT_ID", FIX)?,
        })
    }

    /// The token is a JWT, whose second part holds the claims. Vercel checks the signature.
    fn from_oidc_token(token: &str) -> Option<Self> {
        let claims = token.split('.').nth(1)?.trim_end_matches('=');
        let json = BASE64_URL_SAFE_NO_PAD.decode(claims).ok()?;
        serde_json::from_slice(&json).ok()
    }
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
