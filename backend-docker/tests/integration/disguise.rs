//! A proxy that makes the real engine answer as another kind of engine would.

use std::io;
use std::sync::{Arc, Mutex};

use sandkit_core::{Backend, Result};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::common::{docker, open};

/// Changes the body of a request to create a container, or refuses it with a status and a message.
type CreateHook = dyn Fn(&mut Value) -> Result<(), (u16, String)> + Send + Sync;

pub(crate) struct Disguise {
    /// Fields that replace those of `/version`.
    pub(crate) version: Value,
    /// Fields that replace those of `/info`.
    pub(crate) info: Value,
    pub(crate) on_create: Box<CreateHook>,
}

impl Default for Disguise {
    fn default() -> Self {
        Self {
            version: json!({}),
            info: json!({}),
            on_create: Box::new(|_| Ok(())),
        }
    }
}

pub(crate) struct DisguisedEngine {
    disguise: Disguise,
    real_socket: String,
    /// The API version in which requests go on to the real engine, which may be older than its disguise.
    real_version: String,
    /// The last request to create a container, as the client sent it.
    pub(crate) last_create: Mutex<Value>,
    folder: TempDir,
}

impl Disguise {
    pub(crate) fn start(self) -> Arc<DisguisedEngine> {
        let engine = Arc::new(DisguisedEngine {
            disguise: self,
            real_socket: docker("context inspect -f {{.Endpoints.docker.Host}}").replace("unix://", ""),
            real_version: docker("version -f {{.Server.APIVersion}}"),
            last_create: Mutex::default(),
            folder: tempfile::tempdir().unwrap(),
        });
        let listener = UnixListener::bind(engine.folder.path().join("engine.sock")).unwrap();
        let served = Arc::clone(&engine);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(Arc::clone(&served).answer(BufReader::new(client)));
            }
        });
        engine
    }
}

impl DisguisedEngine {
    pub(crate) async fn open(&self, settings: &str) -> Result<Backend> {
        let folder = self.folder.path().display();
        open(&format!("host=unix://{folder}/engine.sock&{settings}")).await
    }

    /// Answers one request, and closes the connection.
    async fn answer(self: Arc<Self>, mut client: BufReader<UnixStream>) -> io::Result<()> {
        let mut head = String::new();
        while client.read_line(&mut head).await? > "\r\n".len() {}
        let mut words = head.split(' ');
        let method = words.next().unwrap_or_default();
        let target = words.next().unwrap_or_default();
        let path = match target.strip_prefix("/v1.") {
            Some(rest) => rest.trim_start_matches(char::is_numeric),
            None => target,
        };
        let request_line = format!("{method} /v{}{path}", self.real_version);

        let (status, reply) = match path.split('?').next().unwrap_or_default() {
            "/version" => self.ask_and_replace(&request_line, &self.disguise.version).await?,
            "/info" => self.ask_and_replace(&request_line, &self.disguise.info).await?,
            "/containers/create" => {
                let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
                let mut body = vec![0; length.unwrap().parse().unwrap()];
                client.read_exact(&mut body).await?;
                self.create(&request_line, serde_json::from_slice(&body)?).await?
            }
            _ => return self.pass_on(&request_line, &head, client).await,
        };
        let reply = reply.to_string();
        let length = reply.len();
        let response = format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{reply}");
        client.write_all(response.as_bytes()).await
    }

    async fn create(&self, request_line: &str, mut body: Value) -> io::Result<(u16, Value)> {
        *self.last_create.lock().unwrap() = body.clone();
        match (self.disguise.on_create)(&mut body) {
            Ok(()) => self.ask(request_line, &body.to_string()).await,
            Err((status, message)) => Ok((status, json!({ "message": message }))),
        }
    }

    async fn ask_and_replace(&self, request_line: &str, fields: &Value) -> io::Result<(u16, Value)> {
        let (status, mut reply) = self.ask(request_line, "").await?;
        reply
            .as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        Ok((status, reply))
    }

    /// In HTTP/1.0, the reply is not chunked and ends with the connection.
    async fn ask(&self, request_line: &str, body: &str) -> io::Result<(u16, Value)> {
        let mut engine = UnixStream::connect(&self.real_socket).await?;
        let headers = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
        let request = format!("{request_line} HTTP/1.0\r\n{headers}\r\n\r\n{body}");
        engine.write_all(request.as_bytes()).await?;
        let mut response = String::new();
        engine.read_to_string(&mut response).await?;
        let status = response.split(' ').nth(1).unwrap().parse().unwrap();
        let (_, reply) = response.split_once("\r\n\r\n").unwrap();
        Ok((status, serde_json::from_str(reply)?))
    }

    async fn pass_on(&self, request_line: &str, head: &str, mut client: BufReader<UnixStream>) -> io::Result<()> {
        let (_, headers) = head.split_once("\r\n").unwrap_or_default();
        let close = if headers.contains("upgrade") {
            ""
        } else {
            "Connection: close\r\n"
        };
        let mut engine = UnixStream::connect(&self.real_socket).await?;
        let head = format!("{request_line} HTTP/1.1\r\n{close}{headers}");
        engine.write_all(head.as_bytes()).await?;
        tokio::io::copy_bidirectional(&mut client, &mut engine).await.map(drop)
    }
}
