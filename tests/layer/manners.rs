//! What Tower and Rust users expect of any service and any error.

use std::{error::Error, io};

use tower::Layer;
use tower_idempotency::{
    MemoryStore,
    job::Jobs,
    store::{ConnectError, ConnectErrorKind, StoreError},
};

use crate::support::layer;

macro_rules! assert_gives_its_inner_service {
    ($layer:expr) => {
        let mut service = $layer.layer(1);
        *service.get_mut() += *service.get_ref();
        assert_eq!(service.into_inner(), 2);
    };
}

#[test]
fn every_service_gives_its_inner_one() {
    assert_gives_its_inner_service!(layer());
    assert_gives_its_inner_service!(Jobs::new(MemoryStore::new(), "").layer(|_: &()| ("key", "")));
    #[cfg(feature = "client")]
    assert_gives_its_inner_service!(tower_idempotency::client::IdempotentRetryLayer::new());
}

#[test]
fn a_stores_error_prints_its_cause_and_does_not_also_return_it() {
    let cause = || io::Error::other("no route");
    let failed = StoreError::unavailable(cause());
    assert_eq!(failed.to_string(), "the store is unavailable: no route");
    assert!(failed.source().is_none() && failed.get_ref().is::<io::Error>());

    let unopened = ConnectError::new(ConnectErrorKind::Unreachable, "etcd at a:2379", cause());
    assert_eq!(
        unopened.to_string(),
        "cannot use etcd at a:2379: it cannot be reached: no route"
    );
    assert!(unopened.source().is_none() && unopened.get_ref().is::<io::Error>());
}
