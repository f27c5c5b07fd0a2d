//! Hears of each point that a shop passes, and holds a checkout at the one that a test names.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use axum::{Json, Router, extract::State, routing::post};
use tokio::{runtime::Handle, sync::oneshot};

use super::{
    Server,
    point::{Arrival, Direction, Point},
};

/// A checkout that waits for its direction.
pub(super) type Held = oneshot::Sender<Direction>;

#[derive(Default)]
struct Script {
    /// By amount.
    stops: HashMap<u64, (Point, oneshot::Sender<Held>)>,
    arrivals: Vec<Arrival>,
}

pub(super) struct Director {
    script: Arc<Mutex<Script>>,
    server: Server,
}

impl Director {
    pub(super) fn start(runtime: &Handle) -> Self {
        let script = Arc::<Mutex<Script>>::default();
        let app = Router::new().route("/", post(direct));
        let server = Server::start(runtime, app.with_state(script.clone()));
        Self { script, server }
    }

    /// What tells a shop where to find it.
    pub(super) fn flags(&self) -> Vec<String> {
        vec!["--director".to_owned(), self.server.url.clone()]
    }

    /// Holds the checkout of `amount` when it first gets to `point`.
    pub(super) fn stop_at(&self, amount: u64, point: Point) -> oneshot::Receiver<Held> {
        let (arrived, arrival) = oneshot::channel();
        let stops = &mut self.script.lock().unwrap().stops;
        stops.insert(amount, (point, arrived));
        arrival
    }

    /// Each attempt that got to `point`.
    pub(super) fn attempts_at(&self, amount: u64, point: Point) -> Vec<u32> {
        let arrivals = &self.script.lock().unwrap().arrivals;
        let here = |it: &&Arrival| (it.amount, it.point) == (amount, point);
        arrivals.iter().filter(here).map(|it| it.attempt).collect()
    }
}

async fn direct(
    State(script): State<Arc<Mutex<Script>>>,
    Json(arrival): Json<Arrival>,
) -> Json<Direction> {
    let (held, direction) = oneshot::channel();
    {
        let Script { stops, arrivals } = &mut *script.lock().unwrap();
        arrivals.push(arrival);
        if (stops.get(&arrival.amount)).is_none_or(|(point, _)| *point != arrival.point) {
            return Json(Direction::GoOn);
        }
        let (_, arrived) = stops.remove(&arrival.amount).unwrap();
        let _ = arrived.send(held);
    }
    Json(direction.await.unwrap_or(Direction::Fail))
}
