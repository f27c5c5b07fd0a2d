//! Scaffolding: a mock payment provider that treats keys as Stripe does, and a mail service that
//! takes none.

use std::{
    collections::{HashMap, HashSet},
    future, io,
    sync::{Arc, Mutex},
};

use axum::{
    Json, Router,
    extract::State,
    http::{HeaderMap, HeaderValue, StatusCode},
    routing::post,
};
use serde::Deserialize;
use tokio::{net::TcpListener, sync::Notify};

use crate::say;

#[derive(Default)]
pub(crate) struct Provider {
    /// By key: the parameters that it was first sent with, and the charge's id.
    charges: Mutex<HashMap<HeaderValue, (Charge, String)>>,
    /// The references that may have no charge.
    voided: Mutex<HashSet<String>>,
    receipts: Mutex<Vec<i64>>,
    pub(crate) first_charge: Notify,
}

#[derive(Clone, PartialEq, Deserialize)]
struct Charge {
    reference: String,
    card: String,
    cents: i64,
}

impl Provider {
    /// Returns its URL too.
    pub(crate) async fn start() -> io::Result<(Arc<Self>, String)> {
        let provider = Arc::new(Self::default());
        let app = Router::new()
            .route("/charges", post(charge))
            .route("/voids", post(void))
            .route("/receipts", post(receipt))
            .with_state(provider.clone());
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}", listener.local_addr()?);
        tokio::spawn(axum::serve(listener, app).into_future());
        Ok((provider, url))
    }

    /// Those that stand.
    pub(crate) fn count_charges(&self) -> usize {
        self.charges.lock().unwrap().len()
    }

    pub(crate) fn count_receipts(&self) -> usize {
        self.receipts.lock().unwrap().len()
    }
}

async fn charge(
    State(provider): State<Arc<Provider>>,
    headers: HeaderMap,
    Json(asked): Json<Charge>,
) -> Result<String, StatusCode> {
    let key = (headers.get("idempotency-key")).ok_or(StatusCode::BAD_REQUEST)?;
    let (id, is_first) = {
        let mut charges = provider.charges.lock().unwrap();
        if asked.card == "empty" || provider.voided.lock().unwrap().contains(&asked.reference) {
            say("provider", "declines the card");
            return Err(StatusCode::PAYMENT_REQUIRED);
        }
        if let Some((first, id)) = charges.get(key) {
            if *first != asked {
                say("provider", "refuses: that key had other parameters");
                return Err(StatusCode::BAD_REQUEST);
            }
            say("provider", format!("knows that key, and replays {id}"));
            return Ok(id.clone());
        }
        let id = format!("ch_{}", charges.len() + 1);
        charges.insert(key.clone(), (asked.clone(), id.clone()));
        (id, charges.len() == 1)
    };
    say("provider", format!("charges {} cents: {id}", asked.cents));
    if is_first {
        // This answer never leaves, so the kill always falls between the charge and its record.
        provider.first_charge.notify_one();
        future::pending::<()>().await;
    }
    if asked.card == "unlucky" {
        say("provider", "loses its answer");
        return Err(StatusCode::GATEWAY_TIMEOUT);
    }
    Ok(id)
}

async fn void(State(provider): State<Arc<Provider>>, Json(reference): Json<String>) {
    let mut charges = provider.charges.lock().unwrap();
    for (_, (_, id)) in charges.extract_if(|_, (charge, _)| charge.reference == reference) {
        say("provider", format!("voids {id}"));
    }
    provider.voided.lock().unwrap().insert(reference);
}

async fn receipt(State(provider): State<Arc<Provider>>, Json(order): Json<i64>) {
    provider.receipts.lock().unwrap().push(order);
    say("mail", format!("sends the receipt for order {order}"));
}
