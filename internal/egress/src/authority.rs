//! The certificate authority that one sandbox trusts, so that the proxy can edit its requests.

use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use sandkit_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

/// Only its own sandbox trusts it, so its key gives no access to a secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct Authority {
    key: String,
    certificate: String,
}

impl Authority {
    /// A new one.
    pub fn generate() -> Result<Self> {
        let key = KeyPair::generate().map_err(failed)?;
        Ok(Self {
            certificate: own_params().self_signed(&key).map_err(failed)?.pem(),
            key: key.serialize_pem(),
        })
    }

    /// Its certificate, as PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// Settings with which to answer as `host`.
    pub(crate) fn server_for(&self, host: &str) -> Result<Arc<ServerConfig>> {
        let issuer = Issuer::new(own_params(), KeyPair::from_pem(&self.key).map_err(failed)?);
        let (key, mut params) = (
            KeyPair::generate().map_err(failed)?,
            CertificateParams::new([host.to_owned()]).map_err(failed)?,
        );
        params.distinguished_name.push(DnType::CommonName, "sandkit proxy");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 insists on it.
        params.use_authority_key_identifier_extension = true;
        let chain = vec![params.signed_by(&key, &issuer).map_err(failed)?.into()];
        let mut config = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|config| {
                config
                    .with_no_client_auth()
                    .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())
            })
            .map_err(failed)?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(config.into())
    }
}

/// The name is part of what a detached sandbox has stored.
fn own_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::CommonName, "sandkit sandbox authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    params
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Other, format!("cannot make a certificate: {cause}"))
}

impl std::fmt::Debug for Authority {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Authority").finish_non_exhaustive()
    }
}
