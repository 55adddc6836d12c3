//! The certificate authority (CA) that one sandbox trusts, so that the proxy can intercept its TLS.

use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::ServerConfig;
use rustls::pki_types::PrivatePkcs8KeyDer;
use sandkit_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

/// A CA certificate and its private key, both as PEM.
///
/// Only one sandbox trusts this CA, so the key gives no access to any secret.
#[derive(Clone, Serialize, Deserialize)]
pub struct CertificateAuthority {
    key: String,
    certificate: String,
}

impl CertificateAuthority {
    /// Generates a key and a self-signed certificate.
    pub fn generate() -> Result<Self> {
        let key = KeyPair::generate().map_err(certificate_error)?;
        Ok(Self {
            certificate: ca_params().self_signed(&key).map_err(certificate_error)?.pem(),
            key: key.serialize_pem(),
        })
    }

    /// The CA certificate, as PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// Issues a certificate for `host`, and returns a TLS configuration that presents it.
    pub(crate) fn server_config(&self, host: &str) -> Result<Arc<ServerConfig>> {
        let issuer = Issuer::new(ca_params(), KeyPair::from_pem(&self.key).map_err(certificate_error)?);
        let key = KeyPair::generate().map_err(certificate_error)?;
        let mut params = CertificateParams::new([host.to_owned()]).map_err(certificate_error)?;
        params.distinguished_name.push(DnType::CommonName, "sandkit proxy");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 rejects a certificate without this extension.
        params.use_authority_key_identifier_extension = true;
        let chain = vec![params.signed_by(&key, &issuer).map_err(certificate_error)?.into()];
        let mut config = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(certificate_error)?
            .with_no_client_auth()
            .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())
            .map_err(certificate_error)?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(config.into())
    }
}

/// The common name must never change: issued certificates must match the CA certificate of a detached sandbox.
fn ca_params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params
        .distinguished_name
        .push(DnType::CommonName, "sandkit sandbox authority");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
    params
}

fn certificate_error(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Other, format!("cannot make a certificate: {cause}"))
}

impl std::fmt::Debug for CertificateAuthority {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CertificateAuthority").finish_non_exhaustive()
    }
}
