//! What a fixture's writer saw of each key, in its handlers and through `StoreAdmin`.

use std::{collections::BTreeMap, num::NonZeroUsize, time::SystemTime};

use serde::{Deserialize, Serialize};
use tower_idempotency::{
    StoredResponse, StoredStep,
    job::StoredResult,
    store::{Caller, Entry, Filter, StoreAdmin, StoreError},
};

use crate::{handler::Start, sites::SharedStore};

/// One line of a file of notes.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Note {
    pub(crate) key: String,
    pub(crate) starts: Vec<Start>,
    pub(crate) listed: Option<Listed>,
    pub(crate) opened: Option<Opened>,
}

/// What an entry shows with no keyring.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub(crate) scope: String,
    pub(crate) state: String,
    pub(crate) attempt: u32,
    pub(crate) is_erased: bool,
    pub(crate) route: Option<String>,
    /// In microseconds since the Unix epoch, as is the next.
    pub(crate) claimed_at: u64,
    pub(crate) expires_at: u64,
    /// The names of its steps' entries, if it is resumable.
    pub(crate) entries: Option<Vec<String>>,
}

/// What it shows once it is decoded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Opened {
    pub(crate) response: Option<String>,
    /// Each one's name, key and result.
    pub(crate) steps: Vec<(String, String, Option<String>)>,
}

impl Listed {
    pub(crate) fn of(entry: &Entry) -> Self {
        let micros = |time: SystemTime| {
            let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap();
            since_epoch.as_micros() as u64
        };
        let (namespace, caller) = (entry.key.namespace(), entry.key.caller());
        Self {
            scope: format!("{namespace}/{}/{}", caller.kind(), caller.value()),
            state: format!("{:?}", entry.record.state()),
            attempt: entry.record.attempt(),
            is_erased: entry.record.is_erased(),
            route: entry.route.clone(),
            claimed_at: micros(entry.claimed_at),
            expires_at: micros(entry.expires_at),
            entries: (entry.steps.as_ref())
                .map(|steps| steps.iter().map(|step| text(&step.name)).collect()),
        }
    }
}

impl Opened {
    pub(crate) fn of(entry: &Entry) -> Result<Self, StoreError> {
        let response = if entry.key.caller() == Caller::Job {
            StoredResult::from_entry(entry)?.map(describe_result)
        } else {
            StoredResponse::from_entry(entry)?.map(describe_response)
        };
        let steps = StoredStep::from_entry(entry)?.into_iter();
        let steps = steps.map(|step| (step.name, step.key, step.result.as_deref().map(text)));
        let steps = steps.collect();
        Ok(Self { response, steps })
    }
}

fn describe_response(response: StoredResponse) -> String {
    match response {
        StoredResponse::Whole {
            status,
            headers,
            body,
            ..
        } => format!(
            "{} {} {}",
            status.as_u16(),
            text(headers["location"].as_bytes()),
            text(&body)
        ),
        other => format!("{other:?}"),
    }
}

fn describe_result(result: StoredResult) -> String {
    match result {
        StoredResult::Json(json) => text(&json),
        other => format!("{other:?}"),
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8(bytes.to_vec()).unwrap()
}

/// The entry with the keyring, if this build has one.
pub(crate) fn unlocked(entry: Entry) -> Entry {
    #[cfg(feature = "encryption")]
    let entry = entry.with_keyring(&crate::shop::keyring());
    entry
}

/// Every page, by the client's key. No row may be unreadable.
pub(crate) async fn list(store: &SharedStore, filter: Filter) -> BTreeMap<String, Entry> {
    let filter = filter.with_page_size(NonZeroUsize::new(4).unwrap());
    let (mut entries, mut cursor) = (BTreeMap::new(), None);
    loop {
        let page = store.list(&filter, cursor.as_ref()).await.unwrap();
        assert_eq!(page.unreadable, []);
        entries.extend((page.entries.into_iter()).map(|it| (it.key.key().to_owned(), it)));
        cursor = page.next;
        if cursor.is_none() {
            return entries;
        }
    }
}
