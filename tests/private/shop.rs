//! A checkout whose request, steps and response all hold a secret.

use std::{collections::HashMap, sync::Arc};

use axum::{extract::Request, response::IntoResponse};
use http::StatusCode;
use parking_lot::Mutex;
use tower_idempotency::{
    IdempotencyLayer, Keyring, Scope, StepError, Steps, Store,
    store::{Caller, Entry, Filter, StoreAdmin},
};

use crate::support::*;

pub(crate) const SECRET: &str = "4242-4242-s3cret";
pub(crate) const ANN: Caller<'_> = Caller::User("ann");
pub(crate) const OLD: [u8; 32] = [0xa1; 32];
pub(crate) const NEW: [u8; 32] = [0xb2; 32];

pub(crate) fn layer_with(store: impl Store, keyring: Option<Keyring>) -> IdempotencyLayer {
    let user = Scope::user(|request| Some(request.headers.get("user")?.to_str().ok()?.to_owned()));
    let layer = IdempotencyLayer::new(store, user).store_timeout(60 * SECOND);
    keyring.into_iter().fold(layer, IdempotencyLayer::encrypt)
}

pub(crate) fn order_of(user: &str, key: &str) -> Request {
    keyed(key).header("user", user).with(SECRET)
}

pub(crate) fn order(key: &str) -> Request {
    order_of("ann", key)
}

/// The same, for an attempt that fails after its steps.
pub(crate) fn failing_order(key: &str) -> Request {
    let mut request = order(key);
    request.headers_mut().insert("fail", 1.into());
    request
}

/// For each client's key, the keys of the steps that started in any instance.
#[derive(Clone, Default)]
pub(crate) struct Charges(pub(crate) Arc<Mutex<HashMap<String, Vec<String>>>>);

impl Charges {
    pub(crate) fn of(&self, key: &str) -> Vec<String> {
        self.0.lock().get(key).cloned().unwrap_or_default()
    }

    pub(crate) fn checkout(&self, layer: IdempotencyLayer) -> App {
        let charges = self.clone();
        App::new(layer.resumable(), move |_, mut request: Request| {
            let charges = charges.clone();
            async move {
                let steps: Steps = request.extensions_mut().remove().unwrap();
                let key = request.headers()["idempotency-key"]
                    .to_str()
                    .unwrap()
                    .to_owned();
                let charge = steps.run("charge", async |step| {
                    let mut charges = charges.0.lock();
                    charges.entry(key).or_default().push(step.key().to_owned());
                    Ok::<_, StepError>(SECRET.to_owned())
                });
                let card = charge.await?;
                let _ = (steps.once("receipt", async |_| Ok::<_, StepError>(card.clone()))).await?;
                Ok::<_, StepError>(match request.headers().get("fail") {
                    Some(_) => StatusCode::BAD_GATEWAY.into_response(),
                    None => card.into_response(),
                })
            }
        })
    }
}

/// An ordinary route that answers with the secret, in a header too.
pub(crate) fn echo(layer: IdempotencyLayer) -> App {
    App::new(layer, async |_, _| ([("card", SECRET)], SECRET))
}

pub(crate) async fn entry(store: &impl StoreAdmin, key: &str) -> Entry {
    let (filter, mut cursor) = (Filter::new().with_key(key), None);
    loop {
        let mut page = store.list(&filter, cursor.as_ref()).await.unwrap();
        if let Some(entry) = page.entries.pop() {
            return entry;
        }
        cursor = Some(page.next.expect("a record with that key"));
    }
}
