//! A real registry on loopback whose login is a bearer token, and the small HTTP servers that stand around it.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use serde_json::json;

use super::registry::{PASSWORD, Registry};
use super::{Machine, host};

pub(crate) const IDENTITY_TOKEN: &str = "refresh/me+please";
/// Anyone may pull this repository.
pub(crate) const PUBLIC: &str = "public/app";
/// Pulling this repository takes a login.
pub(crate) const PRIVATE: &str = "team/app";
const SERVICE: &str = "test-registry";

/// An HTTP request.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    /// The request line and the header lines.
    pub(crate) head: Vec<String>,
    body: String,
}

impl Request {
    fn read(stream: &TcpStream) -> Option<Self> {
        let mut reader = BufReader::new(stream);
        // Anything else is a TLS greeting.
        if !reader.fill_buf().ok()?.first()?.is_ascii_uppercase() {
            return None;
        }
        let lines = (&mut reader).lines().map_while(Result::ok);
        let mut request = Self {
            head: lines.take_while(|line| !line.is_empty()).collect(),
            body: String::new(),
        };
        let length = request.header("content-length").map_or(0, |text| text.parse().unwrap());
        reader.take(length).read_to_string(&mut request.body).ok()?;
        Some(request)
    }

    pub(crate) fn target(&self) -> &str {
        self.head[0].split(' ').nth(1).unwrap()
    }

    pub(crate) fn header(&self, wanted: &str) -> Option<&str> {
        let mut headers = self.head.iter().filter_map(|line| line.split_once(": "));
        let found = headers.find(|(name, _)| name.eq_ignore_ascii_case(wanted));
        found.map(|(_, value)| value)
    }

    pub(crate) fn without_login(&self) -> Self {
        let mut request = self.clone();
        request
            .head
            .retain(|line| !line.to_lowercase().starts_with("authorization:"));
        request
    }

    /// The response of the server at `address`.
    pub(crate) fn forward_to(&self, address: &str) -> Vec<u8> {
        let mut server = TcpStream::connect(address).unwrap();
        let head = self.head.join("\r\n");
        write!(server, "{head}\r\nConnection: close\r\n\r\n{}", self.body).unwrap();
        let mut response = Vec::new();
        server.read_to_end(&mut response).unwrap();
        response
    }
}

/// `head` is the status, and any header lines after it.
pub(crate) fn response(head: &str, body: &str) -> Vec<u8> {
    let length = body.len();
    format!("HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}").into_bytes()
}

/// An HTTP server on loopback, which lasts as long as the test.
pub(crate) struct Server {
    pub(crate) address: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub(crate) fn start(mut answer: impl FnMut(&Request) -> Vec<u8> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let requests = Arc::new(Mutex::new(Vec::new()));
        let received = Arc::clone(&requests);
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                if let Some(request) = Request::read(&client) {
                    received.lock().unwrap().push(request.clone());
                    client.write_all(&answer(&request)).ok();
                }
            }
        });
        Self { address, requests }
    }

    /// The requests since the last call.
    pub(crate) fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

/// A registry that has one image of busybox, as `PUBLIC:1` and `PRIVATE:1`.
pub(crate) struct TokenRegistry {
    pub(crate) registry: Registry,
    pub(crate) token_server: Server,
    /// A token that may pull and push both repositories.
    pub(crate) user_token: String,
    faults: Arc<Mutex<VecDeque<Vec<u8>>>>,
}

impl TokenRegistry {
    pub(crate) fn start() -> Self {
        let files = Machine::new();
        host(
            &files,
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tokens -keyout key.pem -out certificate.pem",
        );
        let anonymous_token = signed_token(&files, &[PUBLIC], &["pull"]);
        let user_token = signed_token(&files, &[PUBLIC, PRIVATE], &["pull", "push"]);
        let faults = Arc::new(Mutex::new(VecDeque::new()));
        let token_server = Server::start({
            let faults = Arc::clone(&faults);
            let user_token = user_token.clone();
            move |request| {
                let fault = faults.lock().unwrap().pop_front();
                fault.unwrap_or_else(|| issue_token(request, &anonymous_token, &user_token))
            }
        });
        let auth = json!({ "token": {
            "realm": format!("http://{}/token", token_server.address),
            "service": SERVICE,
            "issuer": SERVICE,
            "rootcertbundle": files.path("certificate.pem"),
        } });
        let registry = Registry::start_with_auth(files, auth);
        push_busybox(&registry);
        token_server.take_requests();
        Self {
            registry,
            token_server,
            user_token,
            faults,
        }
    }

    pub(crate) fn image(&self, repository: &str) -> String {
        format!("{}/{repository}:1", self.registry.address)
    }

    /// Makes the token server give `responses` to its next requests, in place of any earlier faults.
    pub(crate) fn fail_tokens_with(&self, responses: impl IntoIterator<Item = Vec<u8>>) {
        *self.faults.lock().unwrap() = responses.into_iter().collect();
    }
}

/// Answers a GET with a password or with no login, and the POST that exchanges an identity token.
fn issue_token(request: &Request, anonymous_token: &str, user_token: &str) -> Vec<u8> {
    let answer = |status, body: serde_json::Value| {
        response(
            &format!("{status}\r\nContent-Type: application/json"),
            &body.to_string(),
        )
    };
    if request.head[0].starts_with("POST") {
        let has_field = |field: &str| request.body.split('&').any(|sent| sent == field);
        let is_valid = has_field("grant_type=refresh_token")
            && has_field("refresh_token=refresh%2Fme%2Bplease")
            && has_field(&format!("service={SERVICE}"))
            && request.body.contains("client_id=")
            && request.body.contains("scope=repository%3A");
        return if is_valid {
            answer("200 OK", json!({ "access_token": user_token }))
        } else {
            answer("400 Bad Request", json!({ "error": "invalid_grant" }))
        };
    }
    let login = format!("Basic {}", BASE64_STANDARD.encode(format!("tester:{PASSWORD}")));
    match request.header("authorization") {
        None => answer("200 OK", json!({ "token": anonymous_token })),
        Some(sent) if sent == login => answer("200 OK", json!({ "token": user_token, "access_token": user_token })),
        Some(_) => answer(
            "401 Unauthorized",
            json!({ "details": "incorrect username or password" }),
        ),
    }
}

/// A JSON Web Token that grants `actions` on `repositories`, signed with the key in `files`.
fn signed_token(files: &Machine, repositories: &[&str], actions: &[&str]) -> String {
    let pem = files.read("certificate.pem");
    let certificate: String = pem.lines().filter(|line| !line.starts_with('-')).collect();
    let header = json!({ "typ": "JWT", "alg": "RS256", "x5c": [certificate] });
    let grant = |name| json!({ "type": "repository", "name": name, "actions": actions });
    let access: Vec<_> = repositories.iter().map(grant).collect();
    let claims = json!({ "iss": SERVICE, "aud": SERVICE, "exp": u32::MAX, "access": access });
    let parts = [header, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string()));
    let payload = parts.join(".");
    files.write("payload", &payload);
    host(files, "openssl dgst -sha256 -sign key.pem -out signature payload");
    let signature = std::fs::read(files.path("signature")).unwrap();
    format!("{payload}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
}

/// The image also holds the registry's address, so that the engine shares it with no other test.
fn push_busybox(registry: &Registry) {
    let address = &registry.address;
    host(
        &registry.files,
        &format!(
            "mkdir image; cp /bin/busybox image; echo {address} >image/origin
            $SANDKIT images tag --backend bubblewrap ./image app:1
            $SANDKIT images save --backend bubblewrap app:1 app.tar
            for repository in {PUBLIC} {PRIVATE}; do
                skopeo --insecure-policy copy -q --dest-tls-verify=false --dest-creds tester:{PASSWORD} \
                    docker-archive:app.tar docker://{address}/$repository:1
            done"
        ),
    );
}
