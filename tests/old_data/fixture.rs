//! A fixture that is loaded into a store, with its writer's notes.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use tower_idempotency::store::{Entry, StoreAdmin};

use crate::{
    cases::{Case, Retry, STEPS, cases},
    notes::{Listed, Note, Opened, unlocked},
    shop::{Answer, Call, Shop, storage_key},
    sites::Site,
};

pub(crate) fn path(format: u8, file: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/old_data/fixtures");
    folder.join(format!("v{format}/{file}"))
}

pub(crate) struct Fixture {
    pub(crate) site: Box<dyn Site>,
    pub(crate) shop: Shop,
    pub(crate) cases: Vec<Case>,
    notes: BTreeMap<String, Note>,
}

impl Fixture {
    pub(crate) async fn load(site: impl Site + 'static, format: u8, file: &str) -> Self {
        let path = path(format, file);
        site.load(&fs::read(&path).unwrap()).await;
        let notes = fs::read_to_string(path.with_extension("notes")).unwrap();
        let notes = notes
            .lines()
            .map(|line| serde_json::from_str(line).unwrap());
        let notes = BTreeMap::from_iter(notes.map(|note: Note| (note.key.clone(), note)));
        let cases = cases(format, site.postgres_url().is_some());
        assert_eq!(cases.len(), notes.len());
        Self {
            shop: Shop::open(&site).await,
            site: Box::new(site),
            cases,
            notes,
        }
    }

    pub(crate) fn note(&self, case: &Case) -> &Note {
        &self.notes[case.key]
    }

    /// The cases that have a record, each with what its writer listed.
    pub(crate) fn records(&self) -> impl Iterator<Item = (Case, Listed)> {
        (self.cases.iter()).filter_map(|case| Some((*case, self.note(case).listed.clone()?)))
    }

    /// Those that this build can decrypt, if they are encrypted.
    pub(crate) fn readable_records(&self) -> impl Iterator<Item = (Case, Listed)> {
        self.records().filter(|(case, _)| is_readable(case))
    }

    pub(crate) async fn entry(&self, case: &Case) -> Option<Entry> {
        self.shop.store.get(&storage_key(case)).await.unwrap()
    }

    pub(crate) async fn listed(&self, case: &Case) -> Listed {
        Listed::of(&self.entry(case).await.expect(case.key))
    }

    pub(crate) async fn opened(&self, case: &Case) -> Opened {
        Opened::of(&unlocked(self.entry(case).await.expect(case.key))).expect(case.key)
    }

    /// Checks the answer and the handler's starts. A run must have the keys that the writer's had.
    pub(crate) async fn expect(&self, call: Call, expected: Retry) {
        let (key, (answer, starts)) = (call.case.key, self.shop.send(call).await);
        match (expected, &answer) {
            (Retry::Replays(body), _) => assert_eq!(answer, Answer::Replayed(body.into()), "{key}"),
            (Retry::Runs(_, body), _) => assert_eq!(answer, Answer::Fresh(body.into()), "{key}"),
            (Retry::Refused(code), Answer::Refused(got, _)) if *got == code => {}
            (Retry::Refused(code), _) => panic!("{key}: {answer:?} in place of {code}"),
        }
        let Retry::Runs(attempt, body) = expected else {
            return assert_eq!(starts, [], "{key}");
        };
        let [start] = &starts[..] else {
            panic!("{key}: {starts:?}")
        };
        let earlier = &self.note(&call.case).starts;
        assert_eq!(start.attempt, attempt, "{key}");
        // Once its row has gone, a key gets today's derivation.
        let is_kept = start.downstream_key == earlier[0].downstream_key;
        assert!(
            is_kept || call.case.has_expired() || key.starts_with("forgotten"),
            "{key}"
        );

        let is_new = |name: &&str| body.contains(&format!("{name} in {attempt}"));
        let ran = Vec::from_iter(start.steps.iter().map(|(name, _)| name));
        assert_eq!(
            ran,
            Vec::from_iter(STEPS.into_iter().filter(is_new)),
            "{key}"
        );
        for (name, old_key) in earlier.iter().flat_map(|start| &start.steps) {
            for (_, new_key) in start.steps.iter().filter(|(ran, _)| ran == name) {
                assert_eq!(new_key, old_key, "{key}: {name}");
            }
        }
    }
}

pub(crate) fn is_readable(case: &Case) -> bool {
    cfg!(feature = "encryption") || !case.is_encrypted()
}
