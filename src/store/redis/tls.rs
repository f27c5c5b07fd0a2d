//! Uses whichever TLS the `redis` crate was built with: rustls, native-tls or none.
//!
//! The application can make that choice in its own manifest, and `cfg` cannot see another crate's
//! features. So each item that the driver has only with TLS has a stand-in here, which Rust
//! resolves to only where the real one is missing.

use redis::{
    Client, ConnectionInfo, IntoConnectionInfo, RedisResult,
    cluster::{ClusterClient, ClusterClientBuilder},
};

#[allow(unused_imports, reason = "the driver's features decide which are used")]
use self::stand_in::{ClientTlsConfig, TlsCertificates, WithoutRustls, WithoutTls};
use crate::store::tls::install_provider;

const NO_TLS: &str = "the URL asks for TLS, which is not compiled in; enable tower-idempotency's \
    feature `tls-rustls-aws-lc-rs` or `tls-rustls-ring`";

/// The contents of the PEM files that a URL names.
#[derive(Clone)]
pub(super) struct Certificates {
    pub(super) authority: Option<Vec<u8>>,
    /// The client's certificate and its key.
    pub(super) identity: Option<(Vec<u8>, Vec<u8>)>,
}

pub(super) fn check_available() -> Result<(), &'static str> {
    // The driver parses this scheme only if it has TLS.
    let parsed = "rediss://host".into_connection_info();
    parsed.map(drop).map_err(|_| NO_TLS)
}

#[allow(clippy::useless_conversion, reason = "only the stand-ins need none")]
impl Certificates {
    pub(super) fn client(&self, node: ConnectionInfo) -> RedisResult<Client> {
        install_provider();
        Client::build_with_tls(node, self.clone().into())
    }

    pub(super) fn cluster(&self, builder: ClusterClientBuilder) -> RedisResult<ClusterClient> {
        install_provider();
        builder.certs(self.clone().into()).build()
    }
}

const _: () = {
    // A block's imports hide the module's stand-ins of the same names.
    #[allow(unused_imports, reason = "without TLS it has neither name")]
    use redis::*;

    impl From<Certificates> for TlsCertificates {
        fn from(certificates: Certificates) -> Self {
            let identity = |(client_cert, client_key)| ClientTlsConfig {
                client_cert,
                client_key,
            };
            Self {
                client_tls: certificates.identity.map(identity),
                root_cert: certificates.authority,
            }
        }
    }
};

/// What takes the place of the driver's items in a build that lacks them.
#[allow(dead_code, reason = "the driver's features decide which are used")]
mod stand_in {
    use redis::{
        Client, ConnectionInfo, ErrorKind, RedisResult,
        cluster::{ClusterClient, ClusterClientBuilder},
    };

    use super::{Certificates, NO_TLS};

    const NO_FILES: &str = "with native-tls a cluster takes no `ca_file`, `cert_file` or \
        `key_file`; enable `tls-rustls-aws-lc-rs` or `tls-rustls-ring` in its place";

    pub(super) struct TlsCertificates {
        pub(super) client_tls: Option<ClientTlsConfig>,
        pub(super) root_cert: Option<Vec<u8>>,
    }

    pub(super) struct ClientTlsConfig {
        pub(super) client_cert: Vec<u8>,
        pub(super) client_key: Vec<u8>,
    }

    pub(super) trait WithoutTls {
        fn build_with_tls(_: ConnectionInfo, _: Certificates) -> RedisResult<Client> {
            Err((ErrorKind::InvalidClientConfig, NO_TLS).into())
        }
    }

    impl WithoutTls for Client {}

    pub(super) trait WithoutRustls {
        fn certs(self, certificates: Certificates) -> Builder;
    }

    impl WithoutRustls for ClusterClientBuilder {
        fn certs(self, certificates: Certificates) -> Builder {
            Builder(self, certificates)
        }
    }

    pub(super) struct Builder(ClusterClientBuilder, Certificates);

    impl Builder {
        pub(super) fn build(self) -> RedisResult<ClusterClient> {
            let Self(builder, certificates) = self;
            if certificates.authority.is_some() || certificates.identity.is_some() {
                return Err((ErrorKind::InvalidClientConfig, NO_FILES).into());
            }
            builder.build()
        }
    }
}
