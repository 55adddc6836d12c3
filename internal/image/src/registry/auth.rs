//! Answers a registry's challenge, either with the password or with a bearer token from its token server.

use std::time::Duration;

use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::header::{CONTENT_TYPE, HeaderMap, WWW_AUTHENTICATE};
use reqwest::{Client, RequestBuilder, StatusCode, Url};
use sandkit_core::{Error, ErrorKind, Result};

use super::http::{self, FailedResponse, REACH_FIX};
use crate::credentials::RegistryCredentials;

const ROLE: &str = "the token server";
const TOKEN_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TOKEN_BYTES: u64 = 1 << 20;

/// How a registry wants its client to log in.
pub(super) enum Challenge {
    Basic,
    Bearer(TokenServer),
}

pub(super) struct TokenServer {
    realm: Url,
    service: Option<String>,
    /// The access to ask for, with spaces between its items.
    scope: String,
}

/// What a request to the registry carries.
#[derive(Clone)]
pub(super) enum Authorization {
    Basic { username: String, password: String },
    Bearer(String),
}

impl Authorization {
    pub(super) fn add_to(&self, request: RequestBuilder) -> RequestBuilder {
        match self {
            Self::Basic { username, password } => request.basic_auth(username, Some(password)),
            Self::Bearer(token) => request.bearer_auth(token),
        }
    }
}

impl Challenge {
    /// Reads the `WWW-Authenticate` headers of a refusal to serve `repository`. A token is preferred to a password.
    pub(super) fn find(headers: &HeaderMap, repository: &str) -> Option<Self> {
        let values = headers.get_all(WWW_AUTHENTICATE).iter();
        let texts: Vec<_> = values.filter_map(|value| value.to_str().ok()).collect();
        let mut challenges = texts.iter().flat_map(|text| ChallengeParser::new(text).flatten());
        match challenges.find_map(|challenge| TokenServer::named_by(&challenge, repository)) {
            Some(server) => Some(Self::Bearer(server)),
            None if texts.is_empty() => None,
            // Some registries write a Basic challenge that does not parse.
            None => Some(Self::Basic),
        }
    }

    /// Asks for `repository` whatever the challenge named, for a challenge that came from the registry's root.
    pub(super) fn for_repository(mut self, repository: &str) -> Self {
        if let Self::Bearer(server) = &mut self {
            server.scope = pull_scope(repository);
        }
        self
    }

    /// `None` if `credentials` hold nothing that meets the challenge.
    pub(super) async fn answer(
        &self,
        client: &Client,
        credentials: &RegistryCredentials,
    ) -> Result<Option<Authorization>> {
        Ok(match (self, credentials.clone()) {
            (Self::Bearer(server), _) => Some(Authorization::Bearer(server.fetch_token(client, credentials).await?)),
            (Self::Basic, RegistryCredentials::Password { username, password }) => {
                Some(Authorization::Basic { username, password })
            }
            (Self::Basic, _) => None,
        })
    }
}

fn pull_scope(repository: &str) -> String {
    format!("repository:{repository}:pull")
}

impl TokenServer {
    fn named_by(challenge: &ChallengeRef<'_>, repository: &str) -> Option<Self> {
        if !challenge.scheme.eq_ignore_ascii_case("bearer") {
            return None;
        }
        let parameter = |wanted: &str| {
            let found = challenge
                .params
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(wanted));
            found.map(|(_, value)| value.to_unescaped())
        };
        let scope = parameter("scope").filter(|scope| !scope.is_empty());
        Some(Self {
            realm: parameter("realm")?.parse().ok()?,
            service: parameter("service"),
            scope: scope.unwrap_or_else(|| pull_scope(repository)),
        })
    }

    async fn fetch_token(&self, client: &Client, credentials: &RegistryCredentials) -> Result<String> {
        let server = format!("{ROLE} {}", self.realm.authority());
        let no_answer = |cause| http::no_answer_error(&server, cause);
        let request = self.request(client, credentials).timeout(TOKEN_TIMEOUT);
        let response = http::send(client, request.build().map_err(no_answer)?, ROLE).await?;
        if !response.status().is_success() {
            let failed = FailedResponse::read(response).await;
            let is_oauth_error = failed.json.as_ref().is_some_and(|json| json["error"].is_string());
            // OAuth refuses an expired identity token with a 400.
            let kind = if failed.status == StatusCode::BAD_REQUEST && is_oauth_error {
                ErrorKind::Unauthorized
            } else {
                failed.kind()
            };
            return Err(failed.into_error(kind, &server));
        }
        let body = http::read_body(response, MAX_TOKEN_BYTES).await.map_err(no_answer)?;
        let json: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let mut tokens = ["token", "access_token"]
            .into_iter()
            .filter_map(|name| json[name].as_str());
        let token = tokens.find(|token| !token.is_empty()).map(str::to_owned);
        token.ok_or_else(|| Error::new(ErrorKind::Unreachable, format!("{server} gave no token")).with_fix(REACH_FIX))
    }

    /// An identity token is an OAuth refresh token, which takes a POST. Every token server takes a GET otherwise.
    fn request(&self, client: &Client, credentials: &RegistryCredentials) -> RequestBuilder {
        let mut fields = Vec::from_iter(self.service.as_deref().map(|service| ("service", service)));
        if let RegistryCredentials::IdentityToken(token) = credentials {
            fields.extend([
                ("scope", self.scope.as_str()),
                ("grant_type", "refresh_token"),
                ("client_id", "sandkit"),
                ("refresh_token", token),
            ]);
            let form = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(fields)
                .finish();
            let request = client.post(self.realm.clone());
            return request
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                .body(form);
        }
        fields.extend(self.scope.split(' ').map(|item| ("scope", item)));
        let request = client.get(self.realm.clone()).query(&fields);
        match credentials {
            RegistryCredentials::Password { username, password } => request.basic_auth(username, Some(password)),
            _ => request,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_token_server_that_is_silent_or_down_is_named_and_tried_again() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let silent = listener.local_addr().unwrap().to_string();
        for address in [silent.as_str(), "127.0.0.1:1"] {
            let header = format!(r#"Basic realm="a", Bearer realm="http://{address}/token",service="b""#);
            let headers = HeaderMap::from_iter([(WWW_AUTHENTICATE, header.parse().unwrap())]);
            let challenge = Challenge::find(&headers, "team/app").unwrap();
            let client = http::new_client().unwrap();
            let answer = challenge.answer(&client, &RegistryCredentials::Anonymous).await;
            let error = answer.err().unwrap();
            let expected = format!("the token server {address} does not answer");
            assert!(error.is_retry_safe() && error.message().contains(&expected), "{error}");
        }
    }
}
