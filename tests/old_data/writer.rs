//! Writes a fixture, by putting every case through the layer, `Jobs` and `StoreAdmin`.

use std::{collections::HashMap, fs, path::Path, thread, time::Duration};

use tokio::runtime::Runtime;
use tower_idempotency::{
    OnAbandoned,
    store::{Filter, Forget, StoreAdmin},
};

use crate::{
    cases::{Case, Ending, Event, cases},
    handler::Start,
    notes::{Listed, Note, Opened, list, unlocked},
    shop::{CENTURY, Call, Shop, storage_key},
    sites::Site,
};

const BRIEF: Duration = Duration::from_secs(1);

/// `site` is empty. Its data goes to `file`, and the notes beside that.
pub(crate) fn write(site: &dyn Site, format: u8, file: &Path) {
    assert!(!file.exists(), "a fixture is never replaced: {file:?}");
    let cases = cases(format, site.postgres_url().is_some());
    let mut starts = HashMap::<_, Vec<_>>::new();

    // Every history ends in the last process, so no later one purges what has expired.
    let longest = cases.iter().map(|case| case.history.len()).max().unwrap();
    for from_the_end in (0..longest).rev() {
        as_a_process(async {
            let shop = Shop::open(site).await;
            for case in &cases {
                if let Some(event) = case.history.iter().rev().nth(from_the_end) {
                    let started = play(&shop, *case, *event).await;
                    starts.entry(case.key).or_default().extend(started);
                }
            }
        });
        thread::sleep(BRIEF * 3);
    }

    let mut entries =
        as_a_process(async { list(&Shop::open(site).await.store, Filter::new()).await });
    let notes = cases.iter().map(|case| {
        let entry = entries.remove(case.key);
        let note = Note {
            key: case.key.to_owned(),
            starts: starts[case.key].clone(),
            listed: entry.as_ref().map(Listed::of),
            opened: entry.map(|entry| Opened::of(&unlocked(entry)).unwrap()),
        };
        serde_json::to_string(&note).unwrap() + "\n"
    });
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file.with_extension("notes"), String::from_iter(notes)).unwrap();
    fs::write(file, as_a_process(site.dump())).unwrap();
}

/// Whatever is still running at the end dies with the runtime.
fn as_a_process<T>(work: impl Future<Output = T>) -> T {
    Runtime::new().unwrap().block_on(work)
}

async fn play(shop: &Shop, case: Case, event: Event) -> Vec<Start> {
    let key = storage_key(&case);
    let applied = match event {
        Event::Attempt(ending) => return attempt(shop, case, None, ending).await,
        Event::InStep(step, ending) => return attempt(shop, case, Some(step), ending).await,
        Event::Resolved => (shop.resolve(&shop.store.get(&key).await.unwrap().unwrap())).await,
        Event::Erased => shop.store.erase(&key).await,
        Event::Forgotten => shop.store.forget(&key, Forget::Always).await,
    };
    assert!(applied.unwrap(), "{}", case.key);
    Vec::new()
}

async fn attempt(
    shop: &Shop,
    case: Case,
    ends_in: Option<&'static str>,
    ending: Ending,
) -> Vec<Start> {
    let call = Call {
        ending,
        ends_in,
        on_abandoned: OnAbandoned::Rerun,
        lease: if ending == Ending::Hangs {
            CENTURY
        } else {
            BRIEF
        },
        ttl: if case.has_expired() { BRIEF } else { CENTURY },
        ..Call::retry(case)
    };
    let (answer, starts) = shop.send(call).await;
    assert_eq!(starts.len(), 1, "{}: {answer:?}", case.key);
    starts
}
