//! `tls-rustls-ring`, in an application where another crate adds aws-lc-rs and none is installed.

mod support;

use support::*;

#[tokio::test]
async fn redis_installs_the_chosen_provider() {
    assert_redis_has_tls().await;
    assert_eq!(own_provider(), "Ring");
}
