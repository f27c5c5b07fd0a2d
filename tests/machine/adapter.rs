use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, SystemTime},
};

use tokio::time::{Instant, sleep};
use tower_idempotency::{
    ErrorCode, OnAbandoned, Store,
    job::Jobs,
    store::{
        Adapter, Bytes, Caller, Claim, ClaimOutcome, Filter, Fingerprint, Forget, KeyState,
        ScopedKey, StorageKey, StoreAdmin, StoreError, StoreErrorKind, VersionedBackend,
        async_trait, testkit,
    },
};

use crate::map::Map;

const HOUR: Duration = Duration::from_hours(1);

fn claim() -> Claim {
    let key = ScopedKey::new("shop", Caller::User("ann"), "order");
    Claim::new(key, Fingerprint::new(1, [0xfe; 32]), HOUR, HOUR)
}

/// A map whose clock stands still, and whose next write can be made to go wrong.
#[derive(Default)]
struct Rigged {
    map: Map,
    /// The write lands, another request claims the key, and a resent copy reports a conflict.
    resends: AtomicBool,
}

#[async_trait]
impl VersionedBackend for Rigged {
    type Version = u64;

    async fn read(&self, key: &StorageKey) -> Result<Option<(Bytes, u64)>, StoreError> {
        self.map.read(key).await
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<&u64>,
        value: Bytes,
        expires_at: SystemTime,
    ) -> Result<bool, StoreError> {
        let written = self.map.write(key, expected, value, expires_at).await?;
        if self.resends.swap(false, SeqCst) {
            Adapter::new(self.map.clone()).claim(&claim()).await?;
            return Ok(false);
        }
        Ok(written)
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        Ok(SystemTime::UNIX_EPOCH + Duration::from_secs(1))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_adapter_keeps_every_rule() {
    let store = Adapter::new(Map::default());
    assert!(store.keeps_steps());
    testkit::check_store(store.clone()).await.unwrap();
    testkit::check_admin(store.clone()).await.unwrap();
    testkit::check_erase(store.clone()).await.unwrap();
    testkit::check_resolve(store).await.unwrap();
}

#[tokio::test]
async fn no_flipped_or_missing_byte_is_read_or_written_over() {
    let (map, key) = (Map::default(), *claim().storage_key());
    let store = Adapter::new(map.clone());
    store.claim(&claim()).await.unwrap();
    let intact = map.0.lock()[&key].0.to_vec();
    for index in 0..intact.len() {
        let mut flipped = intact.clone();
        flipped[index] ^= 1;
        for damaged in [flipped, intact[..index].to_vec()] {
            map.0.lock().insert(key, (damaged.clone().into(), 0));
            let retry = claim().with_on_abandoned(OnAbandoned::Rerun);
            let error = store.claim(&retry).await.unwrap_err();
            assert_eq!(error.kind(), StoreErrorKind::Unreadable);
            assert_eq!(map.0.lock()[&key].0, damaged);
        }
    }
    assert!(store.forget(&key, Forget::Always).await.unwrap());
    assert_eq!(
        store.claim(&claim()).await.unwrap(),
        ClaimOutcome::acquired(1)
    );
}

/// These bytes are released. A change to them needs a new version that still reads this one.
#[tokio::test]
async fn a_value_is_the_row_its_expiry_by_the_backends_clock_and_a_checksum() {
    let (backend, owner) = (Rigged::default(), claim());
    let map = backend.map.clone();
    let response = Bytes::from_static(b"the response");
    Adapter::new(backend)
        .complete(&owner, response)
        .await
        .unwrap();
    let covered = [
        &b"\x01C"[..],
        owner.owner().as_bytes(),
        b"\0\0\0\x01\0\0\0\0\0\0\x03\xe8\xfc\xe5\x68\xc2\x01",
        &[0xfe; 32],
        b"\0\0\0\0\0\0\0\x0c\0\0\0\x184:shop4:user3:ann5:orderthe response",
        &3_601_000_000_i64.to_be_bytes(),
    ]
    .concat();
    let expected = [&covered[..], &crc32fast::hash(&covered).to_be_bytes()].concat();
    assert_eq!(map.0.lock()[owner.storage_key()].0, expected);
}

#[tokio::test]
async fn a_resent_forget_spares_the_next_requests_claim() {
    let (backend, key) = (Rigged::default(), *claim().storage_key());
    Adapter::new(backend.map.clone())
        .claim(&claim())
        .await
        .unwrap();
    backend.resends.store(true, SeqCst);
    let store = Adapter::new(backend);
    store.forget(&key, Forget::Always).await.unwrap();
    let entry = store.get(&key).await.unwrap().unwrap();
    assert_eq!(entry.record.state(), KeyState::Running);
}

#[tokio::test]
async fn listing_a_backend_without_keys_names_what_it_lacks() {
    let listing = Adapter::new(Rigged::default())
        .list(&Filter::new(), None)
        .await;
    assert!(
        listing
            .unwrap_err()
            .to_string()
            .contains("VersionedBackend::keys")
    );
}

/// A map on Tokio's clock, whose next read can be held up on its way there.
#[derive(Clone)]
struct Distant {
    map: Map,
    started: Instant,
    next_delay: Arc<parking_lot::Mutex<Duration>>,
}

#[async_trait]
impl VersionedBackend for Distant {
    type Version = u64;

    async fn read(&self, key: &StorageKey) -> Result<Option<(Bytes, u64)>, StoreError> {
        let delay = std::mem::take(&mut *self.next_delay.lock());
        sleep(delay).await;
        self.map.read(key).await
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<&u64>,
        value: Bytes,
        expires_at: SystemTime,
    ) -> Result<bool, StoreError> {
        self.map.write(key, expected, value, expires_at).await
    }

    async fn now(&self) -> Result<SystemTime, StoreError> {
        Ok(SystemTime::UNIX_EPOCH + self.started.elapsed())
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_renewal_does_not_undo_the_renewals_that_overtook_it() {
    let ms = Duration::from_millis;
    let backend = Distant {
        map: Map::default(),
        started: Instant::now(),
        next_delay: Arc::default(),
    };
    let deliver = async |after| {
        sleep(after).await;
        let jobs = Jobs::new(Adapter::new(backend.clone()), "shop")
            .lock_timeout(ms(2_000))
            .on_abandoned(OnAbandoned::Rerun);
        let job = async |job: tower_idempotency::job::Job| {
            assert_eq!(job.attempt(), 1, "the job ran again");
            sleep(ms(6_000)).await;
            Ok::<_, Infallible>(())
        };
        jobs.run("order", "", job).await
    };
    // Renewals are 400 ms apart. The one that is sent at 1,200 ms lands at 4,300 ms.
    let delay = async {
        sleep(ms(1_000)).await;
        *backend.next_delay.lock() = ms(3_100);
    };
    let (first, second, ()) = tokio::join!(deliver(ms(0)), deliver(ms(4_350)), delay);
    assert!(!first.unwrap().replayed());
    assert_eq!(
        second.unwrap_err().code(),
        Some(ErrorCode::RequestInProgress)
    );
}
