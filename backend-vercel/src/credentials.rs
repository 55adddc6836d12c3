//! Who calls, found as Vercel's own SDK finds it.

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

#[derive(Deserialize)]
struct Claims {
    owner_id: String,
    project_id: String,
}

impl Credentials {
    pub(crate) fn read(variables: &Variables) -> Result<Self> {
        let oidc = variables.get("VERCEL_OIDC_TOKEN");
        let claims = oidc.as_deref().and_then(|token| {
            let payload = BASE64_URL_SAFE_NO_PAD
                .decode(token.split('.').nth(1)?.trim_end_matches('='))
                .ok()?;
            serde_json::from_slice::<Claims>(&payload).ok()
        });
        let token = oidc.map_or_else(|| variables.require("VERCEL_TOKEN", FIX), Ok)?;
        let named = || {
            Result::<_>::Ok((
                variables.require("VERCEL_TEAM_ID", FIX)?,
                variables.require("VERCEL_PROJECT_ID", FIX)?,
            ))
        };
        let (team, project) =
            named().or_else(|unset| claims.map(|claims| (claims.owner_id, claims.project_id)).ok_or(unset))?;
        Ok(Self { token, team, project })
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
