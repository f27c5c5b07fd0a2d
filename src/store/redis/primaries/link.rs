//! The second connection to a primary, and what has been learnt over it.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::RwLock;
use redis::{ConnectionAddr, RedisResult, aio::MultiplexedConnection};
use tokio::sync::{Mutex, Notify};

use super::super::{
    connection::{Connection, HEARTBEAT},
    dial::Dialer,
    error::{unreachable, within},
    facts::{Facts, History, Inspector},
    hazard::{self, Hazard},
    node::PATIENCE,
    sentinel::Count,
};
use crate::store::StoreError;

/// What the links of one store have in common.
pub(super) struct Shared {
    pub(super) dialer: Arc<Dialer>,
    pub(super) least_replicas: AtomicUsize,
    /// Whether any primary has had one. A cluster may redirect any write to that primary.
    pub(super) has_replicas: AtomicBool,
    /// A sign that a cluster's slots have moved.
    pub(super) moved: Notify,
}

pub(super) struct Link {
    pub(super) shared: Arc<Shared>,
    /// In a cluster, its node. Otherwise it leads to whichever server is the primary.
    node: Option<ConnectionAddr>,
    /// The node's replicas that the cluster counts as up.
    pub(super) cluster_replicas: AtomicUsize,
    /// Only tasks lock this, since a caller may stop polling.
    pub(super) state: Mutex<State>,
    verdict: RwLock<Option<Verdict>>,
}

#[derive(Default)]
pub(super) struct State {
    line: Option<Line>,
    has_had_replica: bool,
    /// The last that had lost nothing.
    history: Option<History>,
}

/// A connection whose server has been looked at.
struct Line {
    connection: MultiplexedConnection,
    address: ConnectionAddr,
    inspector: Inspector,
    /// How many replicas are online, and how many could be promoted.
    online: Option<usize>,
    promotable: usize,
}

/// What can lose a write that waits for the replicas, and one that does not.
#[derive(Default)]
struct Verdict {
    awaited: Option<Hazard>,
    unawaited: Option<Hazard>,
}

impl Shared {
    pub(super) fn new(dialer: Arc<Dialer>) -> Self {
        Self {
            dialer,
            least_replicas: AtomicUsize::new(0),
            has_replicas: AtomicBool::new(false),
            moved: Notify::new(),
        }
    }
}

impl State {
    pub(super) fn hang_up(&mut self) {
        self.line = None;
    }
}

impl Link {
    pub(super) fn start(
        shared: &Arc<Shared>,
        node: Option<ConnectionAddr>,
        replicas: usize,
    ) -> Arc<Self> {
        let accepts_loss = shared.dialer.url().accepts_loss;
        let link = Arc::new(Self {
            shared: Arc::clone(shared),
            node,
            cluster_replicas: replicas.into(),
            state: Mutex::default(),
            verdict: RwLock::new(accepts_loss.then(Verdict::default)),
        });
        tokio::spawn(keep_looking(Arc::downgrade(&link)));
        link
    }

    pub(super) fn is_in_cluster(&self) -> bool {
        self.node.is_some()
    }

    pub(super) async fn first_look(&self) -> RedisResult<Option<Hazard>> {
        self.open(&mut *self.state.lock().await).await?;
        Ok((self.verdict.read().as_ref()).and_then(|verdict| verdict.awaited.clone()))
    }

    pub(super) fn refusal(&self, is_awaited: bool) -> Option<StoreError> {
        match &*self.verdict.read() {
            Some(verdict) if is_awaited => verdict.awaited.as_ref().map(Hazard::to_refusal),
            Some(verdict) => verdict.unawaited.as_ref().map(Hazard::to_refusal),
            // The write will open the link, and so look first.
            None if is_awaited => None,
            None => Some(StoreError::refused("a Redis primary is not yet checked")),
        }
    }

    /// A connection to the primary, and how many replicas a write on it must wait for.
    pub(super) async fn open(
        &self,
        state: &mut State,
    ) -> RedisResult<(MultiplexedConnection, usize)> {
        let line = match state.line.take() {
            Some(line) if self.counted_replicas(&line.address).is_ok() => line,
            _ => self.look(state, self.dial().await?).await?,
        };
        let line = state.line.insert(line);
        let least = self.shared.least_replicas.load(Relaxed);
        Ok((line.connection.clone(), line.promotable.max(least)))
    }

    async fn look_again(&self) -> RedisResult<()> {
        let mut state = self.state.lock().await;
        match state.line.take() {
            Some(line) => state.line = Some(self.look(&mut state, line).await?),
            None => drop(self.open(&mut state).await?),
        }
        Ok(())
    }

    async fn dial(&self) -> RedisResult<Line> {
        let address = (self.node.clone()).unwrap_or_else(|| self.shared.dialer.primary());
        let connection = self.shared.dialer.connect(&address).await?;
        Ok(Line {
            inspector: Inspector::new(Connection::borrow(connection.clone())),
            connection,
            address,
            online: None,
            promotable: 0,
        })
    }

    /// By those who would promote one. It fails if they have deposed this primary.
    fn counted_replicas(&self, address: &ConnectionAddr) -> RedisResult<Count> {
        match (self.shared.dialer.sentinels()).and_then(|it| it.last_majority()) {
            Some(named) if named.primary == *address => Ok(named.replicas),
            Some(_) => Err(unreachable("the sentinels have named another primary")),
            None => {
                let up = self.cluster_replicas.load(Relaxed);
                Ok(Count { known: up, up })
            }
        }
    }

    async fn look(&self, state: &mut State, mut line: Line) -> RedisResult<Line> {
        let facts = line.inspector.facts().await?;
        let online = match (&facts, line.online) {
            (Ok(facts), _) => facts.replicas,
            (Err(_), Some(online)) => online,
            (Err(_), None) => call_the_roll(&mut line.connection).await,
        };
        let counted = self.counted_replicas(&line.address)?;
        let has_had_replica = |facts: &Facts| {
            // A cluster lists no replica for one that it has just promoted.
            let was_promoted = facts.history.as_ref().is_some_and(History::has_parent);
            facts.has_had_replica || self.is_in_cluster() && was_promoted
        };
        state.has_had_replica |=
            online > 0 || counted.known > 0 || facts.as_ref().is_ok_and(has_had_replica);
        self.shared
            .has_replicas
            .fetch_or(state.has_had_replica, Relaxed);
        line.online = Some(online);
        line.promotable = online.max(counted.up).max(state.has_had_replica.into());
        if !self.shared.dialer.url().accepts_loss {
            let verdict = judge(state, facts);
            let mut known = self.verdict.write();
            if let Some(known) = &*known {
                hazard::log_change(known.awaited.as_ref(), verdict.awaited.as_ref());
            }
            *known = Some(verdict);
        }
        Ok(line)
    }
}

fn judge(state: &mut State, facts: Result<Facts, Hazard>) -> Verdict {
    let (hazard, when_alone) = match facts {
        Ok(facts) => {
            let has_forgotten = (facts.history.as_ref().zip(state.history.as_ref()))
                .is_some_and(|(now, earlier)| now.has_forgotten(earlier));
            if !has_forgotten {
                state.history = facts.history;
            }
            let hazard = facts.eviction.or(has_forgotten.then_some(Hazard::Forgot));
            (hazard, facts.volatility.filter(|_| facts.replicas == 0))
        }
        Err(hidden) => (Some(hidden), None),
    };
    let unawaited = hazard.clone().or(when_alone);
    Verdict {
        awaited: if state.has_had_replica {
            hazard
        } else {
            unawaited.clone()
        },
        unawaited,
    }
}

/// How many replicas answer, for a server that forbids `INFO`.
async fn call_the_roll(connection: &mut MultiplexedConnection) -> usize {
    let mut everyone = redis::cmd("WAIT");
    everyone.arg(u16::MAX).arg(100);
    (within(PATIENCE, everyone.query_async(connection)).await).unwrap_or_default()
}

async fn keep_looking(link: Weak<Link>) {
    while let Some(link) = link.upgrade() {
        if let Err(error) = link.look_again().await {
            tracing::debug!(%error, "cannot check a Redis primary");
        }
        drop(link);
        tokio::time::sleep(HEARTBEAT).await;
    }
}
