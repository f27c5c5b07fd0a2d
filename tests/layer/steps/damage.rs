//! Whatever happens to a row's bytes, its retry gets the right answer or 503, and no step runs again.

use prost::Message;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tower_idempotency::{
    OnAbandoned, Scope, Store, StoredResponse, StoredStep,
    store::{Bytes, StoreErrorKind},
};

use super::*;
use crate::support::forged::{Fields, alterations, seal_old_value};

const CHECKOUT: &str = "1 Done(2)";

#[derive(Clone, Copy, Debug)]
enum State {
    Abandoned,
    Completed,
    Suspended,
    CompletedWithSteps,
    Erased,
}

/// A record that the layer wrote.
struct Sample {
    state: State,
    entry: Entry,
    head: Vec<u8>,
    entries: Vec<Bytes>,
}

impl Sample {
    async fn all() -> Vec<Self> {
        use State::*;
        let states = [Abandoned, Completed, Suspended, CompletedWithSteps, Erased];
        futures_util::future::join_all(states.map(Self::new)).await
    }

    async fn new(state: State) -> Self {
        let (store, started) = (MemoryStore::new(), Started::default());
        let layer = IdempotencyLayer::new(store.clone(), Scope::global());
        let app = match state {
            State::Abandoned => App::slow(layer.max_run_time(SECOND), 2 * SECOND),
            State::Completed | State::Erased => App::charging(layer),
            State::CompletedWithSteps => started.checkout(layer),
            State::Suspended => started.app(layer, async |_, steps, started| {
                started.run(&steps, "charge").await?;
                started.once(&steps, "receipt").await?.known()?;
                Err::<(), _>(Failure::Provider)
            }),
        };
        app.send(payment()).await;
        if let State::Erased = state {
            store.erase_all(&Filter::new()).await.unwrap();
        }
        let entry = only_entry(&store).await;
        let (row, entries) = store.read(&entry.key.storage_key()).await.unwrap().unwrap();
        let head = row.head.to_vec();
        Self {
            state,
            entry,
            head,
            entries,
        }
    }

    fn forged(&self) -> Forged {
        let steps = self.entry.steps.iter().flatten();
        let forged = steps.fold(Forged::like(&self.entry), |forged, step| {
            forged.with_step(&step.name, &step.value)
        });
        (self.entry.record.response().into_iter())
            .fold(forged, |forged, it| forged.with_response(it))
    }

    /// Shows these bytes to an operator and to a retry. Returns the retry's answer, and how many
    /// handlers or, on a resumable route, steps it started.
    async fn retry(&self, head: Vec<u8>, entries: Vec<Bytes>) -> (Answer, usize) {
        let store = Forged::like(&self.entry).store_as(head, entries).await;
        match store.get(&self.entry.key.storage_key()).await {
            Ok(entry) => entry.iter().for_each(|entry| {
                drop((
                    StoredResponse::from_entry(entry),
                    StoredStep::from_entry(entry),
                ));
            }),
            Err(error) => assert_eq!(error.kind(), StoreErrorKind::Unreadable),
        }
        store.list(&Filter::new(), None).await.unwrap();

        let layer = IdempotencyLayer::new(store, Scope::global());
        let layer = layer.run_unprotected_when_store_is_down(true);
        if let State::Suspended | State::CompletedWithSteps = self.state {
            let started = Started::default();
            let answer = started.checkout(layer).send(payment()).await;
            return (answer, started.names().len());
        }
        let app = App::charging(layer);
        (app.send(payment()).await, app.starts())
    }

    /// Returns whether the retry was refused for damage.
    async fn assert_is_safe(&self, head: Vec<u8>, entries: Vec<Bytes>) -> bool {
        let row = format!("{:?}: {} {entries:?}", self.state, hex::encode(&head));
        let (answer, starts) = self.retry(head, entries).await;
        let has_code =
            |code| (answer.headers.get("idempotency-error")).is_some_and(|it| it == code);
        let is_right = match self.state {
            State::Abandoned => has_code("outcome_unknown"),
            State::Completed => {
                answer.is_replay() && answer.status == 201 && answer.body == "charge 1"
            }
            State::Suspended => answer.body == CHECKOUT,
            State::CompletedWithSteps => {
                answer.is_replay() && answer.status == 200 && answer.body == CHECKOUT
            }
            State::Erased => has_code("response_erased"),
        };
        let is_refused = has_code("store_unavailable");
        assert!(
            starts == 0 && (is_right || is_refused),
            "{row} started {starts}: {answer:?}"
        );
        is_refused
    }
}

/// `bytes` with a run of them replaced by others, of any length.
fn splice(bytes: &[u8], rng: &mut Xoshiro256PlusPlus) -> Vec<u8> {
    let start = rng.random_range(0..=bytes.len());
    let end = bytes.len().min(start + rng.random_range(0..10));
    [&bytes[..start], &noise(rng), &bytes[end..]].concat()
}

/// Mostly the bytes that tags, lengths and extreme numbers are made of.
fn noise(rng: &mut Xoshiro256PlusPlus) -> Vec<u8> {
    let length = rng.random_range(0..12);
    let byte = |_| match rng.random_range(0..4) {
        0 => 0xff,
        1 => rng.random_range(0..6),
        2 => rng.random_range(1..16) << 3,
        _ => rng.random(),
    };
    (0..length).map(byte).collect()
}

#[tokio::test(start_paused = true)]
async fn any_change_to_a_head_gives_503() {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
    for sample in Sample::all().await {
        let (sound, entries) = (&sample.head, || sample.entries.clone());
        assert!(!sample.assert_is_safe(sound.clone(), entries()).await);
        let spliced = (0..200).map(|_| splice(sound, &mut rng));
        for head in alterations(sound)
            .chain(spliced)
            .filter(|head| head != sound)
        {
            assert!(sample.assert_is_safe(head, entries()).await);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn no_change_to_an_entry_makes_a_step_run_again() {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(2);
    for sample in Sample::all().await {
        for (index, sound) in sample.entries.iter().enumerate() {
            let spliced = (0..100).map(|_| splice(sound, &mut rng));
            for entry in alterations(sound).chain(spliced) {
                let mut entries = sample.entries.clone();
                entries[index] = entry.into();
                sample.assert_is_safe(sample.head.clone(), entries).await;
            }
        }
        for _ in 0..100 {
            let entries = [&sample.entries[..], &[noise(&mut rng).into()]].concat();
            sample.assert_is_safe(sample.head.clone(), entries).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_runs_on_a_store_that_has_lost_a_step() {
    let sample = Sample::new(State::Suspended).await;
    for lost in [0..1, 1..2, 2..3, 3..4, 0..4] {
        let mut entries = sample.entries.clone();
        entries.drain(lost);
        assert!(sample.assert_is_safe(sample.head.clone(), entries).await);
    }
}

#[tokio::test(start_paused = true)]
async fn no_change_to_an_old_value_makes_anything_run_again() {
    for sample in Sample::all().await {
        if let State::Erased = sample.state {
            continue;
        }
        let sound = sample.forged().old_value();
        assert!(!sample.assert_is_safe(sound.clone(), Vec::new()).await);
        // No checksum covers the time of the first claim, and a key that is too old does not resume.
        for value in alterations(&sound)
            .filter(|value| value.get(22..30).is_none_or(|it| *it == sound[22..30]))
        {
            sample.assert_is_safe(value, Vec::new()).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_newer_versions_record_replays_but_is_not_rewritten() {
    let newer = |sample: &Sample, change: fn(&mut Fields)| {
        let mut fields = Fields::in_head(&sample.head);
        change(&mut fields);
        // The field 100, which holds 1.
        let unknown_field = vec![0xa0, 0x06, 1];
        (sample.forged()).head(&[fields.encode_to_vec(), unknown_field].concat())
    };
    let cases: [(_, fn(&mut Fields), _); _] = [
        (State::Suspended, |_| (), false),
        (State::Suspended, |fields| fields.least_reader += 1, true),
        (
            State::CompletedWithSteps,
            |fields| fields.least_reader += 1,
            false,
        ),
        (State::Completed, |fields| fields.state = 99, true),
    ];
    for (state, change, is_refused) in cases {
        let sample = Sample::new(state).await;
        let (head, entries) = (newer(&sample, change), sample.entries.clone());
        assert_eq!(sample.assert_is_safe(head, entries).await, is_refused);
    }

    let sample = Sample::new(State::Abandoned).await;
    let head = newer(&sample, |fields| fields.least_reader += 1);
    let store = sample.forged().store_as(head, Vec::new()).await;
    let layer = IdempotencyLayer::new(store, Scope::global()).on_abandoned(OnAbandoned::Rerun);
    let app = App::charging(layer.run_unprotected_when_store_is_down(true));
    (app.send(payment()).await).assert_error(503, "store_unavailable");
}

/// These bytes may be another record altogether, and old columns have no checksum. So any answer of
/// the layer's is right, but no replay of a response that was not stored.
#[tokio::test(start_paused = true)]
async fn nothing_behind_a_correct_checksum_causes_a_panic_or_a_wrong_replay() {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(3);
    for sample in Sample::all().await {
        let forged = sample.forged();
        for _ in 0..300 {
            for (head, entries) in [
                (forged.head(&noise(&mut rng)), forged.entries()),
                (
                    seal_old_value(splice(&forged.old_value(), &mut rng)),
                    Vec::new(),
                ),
                (splice(&forged.old_columns(), &mut rng), Vec::new()),
            ] {
                let (answer, _) = sample.retry(head, entries).await;
                let is_stored = answer.body == "charge 1" || answer.body == CHECKOUT;
                assert!(is_stored || !answer.is_replay(), "{answer:?}");
            }
        }
    }
}
