use http::{HeaderName, Method};
use ipnet::IpNet;

use super::IdempotencyLayer;
use crate::{
    fingerprint::FingerprintRules,
    server::{address::TrustedProxies, key_source::KeySource, scope::Scope},
};

/// Which requests have a key, and when two are the same.
impl IdempotencyLayer {
    /// Whose keys are kept apart. Replaces the scope given to [`new`](Self::new).
    pub fn scope(self, scope: Scope) -> Self {
        self.with(move |options| options.scope = scope.clone())
    }

    /// Names a separate set of keys in the same store. The default is the empty name.
    ///
    /// Give each service its own from the start: a new name makes live keys new.
    pub fn namespace(self, namespace: &str) -> Self {
        let namespace = namespace.to_owned();
        self.with(move |options| {
            (options.namespace, options.has_named_namespace) = (namespace.clone(), true)
        })
    }

    /// The peers whose `X-Forwarded-For` is believed when the scope needs the client's address. The
    /// client is the rightmost address outside these networks. By default no peer is believed.
    pub fn trusted_proxies(self, networks: impl IntoIterator<Item = IpNet>) -> Self {
        let proxies = TrustedProxies::from_iter(networks);
        self.with(move |options| options.trusted_proxies = proxies.clone())
    }

    /// The header that carries the key. The default is `idempotency-key`.
    pub fn header(self, name: HeaderName) -> Self {
        self.key_from(KeySource::header(name))
    }

    /// Makes `source` the first place to look for the key, in place of the header.
    ///
    /// Use it when the key is in a form or a body. A browser or a proxy may add an
    /// `Idempotency-Key` header of its own, new for each try, and that must not win.
    pub fn key_from(self, source: KeySource) -> Self {
        self.with(move |options| options.key_sources[0] = source.clone())
    }

    /// Adds a place to look for the key when the earlier ones have none.
    ///
    /// A body that could hold the key has to be read, so it is subject to
    /// [`max_request_body`](Self::max_request_body) even if it turns out to hold none.
    pub fn or_key_from(self, source: KeySource) -> Self {
        self.with(move |options| options.key_sources.push(source.clone()))
    }

    /// Whether a request without a key gets 400. By default it passes through.
    pub fn require_key(self, require: bool) -> Self {
        self.with(move |options| options.require_key = require)
    }

    /// The methods to protect; others pass through untouched, and the first key on one logs a warning.
    ///
    /// The default is POST, PUT, PATCH and DELETE. A DELETE without a key passes even under
    /// [`require_key`](Self::require_key), unless this names DELETE.
    pub fn methods(self, methods: impl IntoIterator<Item = Method>) -> Self {
        let methods = Vec::from_iter(methods);
        self.with(move |options| options.methods = Some(methods.clone()))
    }

    /// What counts when a retry is compared with the first request.
    ///
    /// The headers of an earlier call go on counting, and its `ignore_host` stays. What it ignored in
    /// the body is replaced.
    pub fn fingerprint(self, rules: FingerprintRules) -> Self {
        self.with(move |options| options.fingerprint = rules.clone().after(&options.fingerprint))
    }
}
