//! The encrypted form, which every later version must read. libsodium and Python's `hmac` made the
//! golden bytes, from the description in the manual.

use std::convert::Infallible;

use tower_idempotency::{
    Keyring, MemoryStore, StepError, StoredStep,
    job::{Jobs, StoredResult},
    store::{Caller, Fingerprint, ScopedKey},
};

use crate::{shop::entry, support::Forged};

const KEY_ID: &str = "21e6f448";
const FINGERPRINT: &str = "8121e6f448a1e0e71f854d506adcd988596c49ea522cca5d33213ee81dbf405196";
const RESULT: &str = "0221e6f4486465666768696a6b6c6d6e6f707172737475767778797a7b\
                      f8675eb8147751a0dac12ff1b006fab1d73b4418138116829fb6";
const STEP: &str = "0221e6f4486465666768696a6b6c6d6e6f707172737475767778797a7b\
                    c87778261a201e426b8acb347ade02b614e0";

fn keyring() -> Keyring {
    Keyring::new(std::array::from_fn(|index| index as u8))
}

fn jobs(store: &MemoryStore) -> Jobs {
    Jobs::new(store.clone(), "shipping").encrypt(keyring())
}

fn golden_record() -> Forged {
    let fingerprint = Fingerprint::from_bytes(&hex::decode(FINGERPRINT).unwrap()).unwrap();
    let key = ScopedKey::new("shipping", Caller::Job, "order-7");
    Forged::new(&key, fingerprint)
}

async fn ship(store: &MemoryStore) -> (String, bool) {
    let jobs = jobs(store);
    let ran = jobs.run("order-7", "parcel", async |_| {
        Ok::<_, Infallible>("ran now".to_owned())
    });
    let ran = ran.await.unwrap();
    let replayed = ran.replayed();
    (ran.into_value(), replayed)
}

#[tokio::test]
async fn a_new_record_has_the_golden_fingerprint_and_a_nonce_of_its_own() {
    let mut envelopes = Vec::new();
    for _ in 0..2 {
        let store = MemoryStore::new();
        ship(&store).await;
        let entry = entry(&store, "order-7").await;
        assert_eq!(
            hex::encode(entry.record.fingerprint().as_bytes()),
            FINGERPRINT
        );
        assert_eq!(entry.key_id().unwrap().to_string(), KEY_ID);
        let envelope = hex::encode(entry.record.response().unwrap());
        assert_eq!(
            (&envelope[..10], envelope.len()),
            (&RESULT[..10], RESULT.len())
        );
        envelopes.push(envelope);
    }
    assert_ne!(envelopes[0][10..58], envelopes[1][10..58]);
}

#[tokio::test]
async fn the_golden_result_replays() {
    let result = hex::decode(RESULT).unwrap();
    let store = golden_record().with_response(&result).store().await;
    assert_eq!(ship(&store).await, ("shipped".into(), true));

    let entry = entry(&store, "order-7").await;
    let error = StoredResult::from_entry(&entry).unwrap_err().to_string();
    assert!(entry.lacks_key() && error.contains(KEY_ID), "{error}");
    let stored = StoredResult::from_entry(&entry.with_keyring(&keyring())).unwrap();
    assert!(matches!(stored, Some(StoredResult::Json(json)) if json == "\"shipped\""));
}

#[tokio::test]
async fn the_golden_step_is_skipped() {
    let step = hex::decode(STEP).unwrap();
    let store = golden_record().with_step(b"=label", &step).store().await;
    let seen = entry(&store, "order-7").await.with_keyring(&keyring());
    assert_eq!(
        StoredStep::from_entry(&seen).unwrap()[0].result,
        Some("42".into())
    );

    let jobs = jobs(&store).resumable();
    let ran = jobs.run("order-7", "parcel", async |job| {
        job.steps()
            .run("label", async |_| Ok::<u8, StepError>(0))
            .await
    });
    assert_eq!(ran.await.unwrap().into_value(), 42);
}

#[test]
fn debug_prints_only_the_keys_ids() {
    let printed = format!("{:?}", keyring());
    let expected = format!(
        "Keyring {{ encrypts_with: Some(KeyId({KEY_ID})), decrypts_with: [KeyId({KEY_ID})] }}"
    );
    assert_eq!(printed, expected);
}
