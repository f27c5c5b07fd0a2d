//! A job's record: its stored form, which every later version must read, and the operator's side.

use sha2::{Digest, Sha256};
use tower_idempotency::{
    Scope, StoredResponse,
    job::{self, Job, StoredResult},
    store::Caller,
};

use crate::{
    support::{App, SECOND, payment},
    *,
};

#[tokio::test]
async fn each_kind_of_record_has_its_golden_bytes() {
    for (length, golden) in [
        (2, &b"\x01\x04\"xx\""[..]),
        (99, b"\x01\x05"),
        (0, b"\x01\x03"),
    ] {
        let store = FaultyStore::default();
        let jobs = store.jobs().max_response_body(9);
        let job =
            async move |_| Ok::<_, ()>("x".repeat(std::num::NonZero::new(length).unwrap().get()));
        let _ = tokio::spawn(async move { jobs.run("k", "pay", job).await }).await;

        let entry = store.only_entry().await;
        let (key, fingerprint) = (
            entry.key.storage_key(),
            entry.record.fingerprint().as_bytes(),
        );
        assert_eq!(entry.key.as_bytes(), b"6:orders3:job0:1:k");
        assert_eq!(fingerprint, [&[1], &Sha256::digest("pay")[..]].concat());
        let checksum = crc32fast::hash(&[key.as_bytes(), fingerprint, golden].concat());
        assert_eq!(
            entry.record.response().unwrap(),
            &[golden, &checksum.to_be_bytes()].concat()
        );
        assert!(StoredResult::from_entry(&entry).unwrap().is_some());
    }
}

#[tokio::test]
async fn an_operator_sees_the_downstream_key_that_the_job_got() {
    let store = FaultyStore::default();
    let (key, _) = value(
        store
            .jobs()
            .run("k", "", async |job: Job| Ok(job.downstream_key()))
            .await,
    );
    assert_eq!(store.only_entry().await.downstream_key(), key);
}

#[tokio::test]
async fn a_job_and_a_request_with_one_key_and_namespace_are_two_records() {
    let (store, starts) = (FaultyStore::default(), Starts::default());
    value(starts.deliver(&store.jobs()).await);
    for scope in [Scope::global(), Scope::user(|_| Some("job".into()))] {
        let app = App::charging(store.layer().namespace("orders").scope(scope));
        app.send(payment()).await.assert_fresh("charge 1");
    }
    assert_eq!(value(starts.deliver(&store.jobs()).await), (1, true));
    for entry in store
        .memory
        .list(&Filter::new(), None)
        .await
        .unwrap()
        .entries
    {
        let is_job = entry.key.caller() == Caller::Job;
        assert_eq!(StoredResult::from_entry(&entry).is_ok(), is_job);
        assert_eq!(StoredResponse::from_entry(&entry).is_ok(), !is_job);
    }
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_job_is_resolved_with_a_result_and_not_with_a_response() {
    let (store, starts) = (FaultyStore::default(), Starts::default());
    let jobs = store.jobs().max_run_time(SECOND);
    assert!(
        starts
            .begin(&jobs, 2 * SECOND)
            .await
            .await
            .unwrap()
            .is_err()
    );
    let entry = store.only_entry().await;
    let response = http::Response::new("7");
    assert!(
        tower_idempotency::resolve(&store.memory, &entry, response)
            .await
            .is_err()
    );
    assert!(job::resolve(&store.memory, &entry, &7).await.unwrap());
    assert_eq!(value(starts.deliver(&jobs).await), (7, true));
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_request_is_not_resolved_with_a_result() {
    let store = FaultyStore::default();
    App::slow(store.layer().max_run_time(SECOND), 2 * SECOND)
        .send(payment())
        .await;
    assert!(
        job::resolve(&store.memory, &store.only_entry().await, &7)
            .await
            .is_err()
    );
}
