//! Asks the sentinels for the primary, and believes only their majority.
//!
//! The driver's own Sentinel client takes the first answer, which may be from a sentinel that is cut
//! off from the others and still names a deposed primary.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::RwLock;
use redis::{
    ConnectionAddr, ErrorKind, RedisError, RedisResult, Value, aio::MultiplexedConnection,
};
use tokio::{sync::Mutex, time::timeout};

use super::{
    error::{unreachable, unusable, within},
    node::{PATIENCE, connect, node_info},
    url::{RedisUrl, Service},
};

/// How long a slow sentinel is waited for, if the others or its last answer make a majority.
const GRACE: Duration = Duration::from_millis(100);

pub(super) struct Sentinels {
    url: Arc<RedisUrl>,
    service: Service,
    /// One for each of the URL's addresses, locked while that sentinel is being asked.
    connections: Vec<Arc<Mutex<Option<MultiplexedConnection>>>>,
    poll: RwLock<Poll>,
}

struct Poll {
    answers: Vec<RedisResult<Answer>>,
    majority: RedisResult<Named>,
    last_majority: Option<Named>,
}

/// A primary, and how many replicas the sentinels know it to have.
#[derive(Clone)]
pub(super) struct Named {
    pub(super) primary: ConnectionAddr,
    pub(super) replicas: Count,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    pub(super) known: usize,
    pub(super) up: usize,
}

struct Answer {
    id: String,
    named: Named,
    other_sentinels: Count,
}

impl Sentinels {
    pub(super) fn new(url: Arc<RedisUrl>, service: Service) -> Arc<Self> {
        let silence = || unreachable("a sentinel has not answered");
        Arc::new(Self {
            connections: url.addresses.iter().map(|_| Arc::default()).collect(),
            poll: RwLock::new(Poll {
                answers: url.addresses.iter().map(|_| Err(silence())).collect(),
                majority: Err(silence()),
                last_majority: None,
            }),
            url,
            service,
        })
    }

    /// Asks them all. Without a majority it gives the last one's primary, where work that has
    /// started can still finish.
    pub(super) async fn primary(self: &Arc<Self>) -> RedisResult<ConnectionAddr> {
        let ask = |index| tokio::spawn(Arc::clone(self).hear(index));
        let mut asked: FuturesUnordered<_> = (0..self.connections.len()).map(ask).collect();
        let _ = timeout(GRACE, asked.by_ref().count()).await;
        while self.discord().is_some() && asked.next().await.is_some() {}
        let poll = self.poll.read();
        let named = (poll.last_majority.clone()).map_or_else(|| poll.majority.clone(), Ok);
        Ok(named?.primary)
    }

    pub(super) fn last_majority(&self) -> Option<Named> {
        self.poll.read().last_majority.clone()
    }

    /// Why their latest answers make no majority.
    pub(super) fn discord(&self) -> Option<RedisError> {
        self.poll.read().majority.as_ref().err().cloned()
    }

    async fn hear(self: Arc<Self>, index: usize) {
        let Ok(mut connection) = Arc::clone(&self.connections[index]).try_lock_owned() else {
            return;
        };
        let answer = self.ask(&self.url.addresses[index], &mut connection).await;
        let mut poll = self.poll.write();
        poll.answers[index] = answer.map_err(name_the_option);
        poll.majority = majority(&poll.answers);
        if let Ok(named) = &poll.majority {
            poll.last_majority = Some(named.clone());
        }
    }

    async fn ask(
        &self,
        address: &ConnectionAddr,
        kept: &mut Option<MultiplexedConnection>,
    ) -> RedisResult<Answer> {
        let mut sentinel = match kept.take() {
            Some(sentinel) => sentinel,
            None => {
                let node = node_info(address, &self.service.login)?;
                connect(node, self.url.tls.as_ref()).await?
            }
        };
        let (name, mut questions) = (&self.service.name, redis::pipe());
        for question in ["GET-MASTER-ADDR-BY-NAME", "REPLICAS", "SENTINELS"] {
            questions.cmd("SENTINEL").arg(question).arg(name);
        }
        questions.cmd("SENTINEL").arg("MYID");
        let replies = sentinel.send_packed_commands(&questions, 0, questions.len());
        let replies = within(PATIENCE, replies).await?;
        *kept = Some(sentinel);
        if replies.first() == Some(&Value::Nil) {
            return Err(unusable(format!("no sentinel knows the service {name:?}")));
        }
        let ((host, port), replicas, sentinels, id): ((String, u16), Vec<_>, Vec<_>, _) =
            redis::from_redis_value(Value::Array(replies).extract_error()?)?;
        Ok(Answer {
            id,
            named: Named {
                primary: self.url.address(host, port),
                replicas: Count::of(&replicas),
            },
            other_sentinels: Count::of(&sentinels),
        })
    }
}

impl Count {
    fn of(servers: &[HashMap<String, String>]) -> Self {
        let flags = servers.iter().filter_map(|server| server.get("flags"));
        let down = flags.filter(|it| it.contains("s_down") || it.contains("disconnected"));
        Self {
            known: servers.len(),
            up: servers.len() - down.count(),
        }
    }
}

fn majority(answers: &[RedisResult<Answer>]) -> RedisResult<Named> {
    let voters: HashMap<_, _> = answers.iter().flatten().map(|it| (&it.id, it)).collect();
    let known = voters.values().map(|it| 1 + it.other_sentinels.known);
    // A URL can list one sentinel under two names.
    let listed = answers.len() - (answers.iter().flatten().count() - voters.len());
    let all = known.fold(listed, usize::max);
    // Where the URL leaves sentinels out, one that is in touch with most of them speaks for those.
    let speaks_for_most = |it: &Answer| listed < all && 1 + it.other_sentinels.up > all / 2;
    for candidate in voters.values() {
        let (with, against): (Vec<&Answer>, Vec<_>) =
            (voters.values()).partition(|it| it.named.primary == candidate.named.primary);
        if with.len() > all / 2
            || speaks_for_most(candidate) && !against.into_iter().any(speaks_for_most)
        {
            let most_wary =
                (with.into_iter()).max_by_key(|it| (it.named.replicas.up, it.named.replicas.known));
            return Ok(most_wary.unwrap_or(candidate).named.clone());
        }
    }
    let errors = answers.iter().filter_map(|answer| answer.as_ref().err());
    // A refusal says more than silence does.
    match errors.min_by_key(|error| error.is_io_error()) {
        Some(error) if voters.is_empty() => Err(error.clone()),
        error => Err(unreachable(format!(
            "no majority of the {all} sentinels names one primary{}",
            error.map(|it| format!(": {it}")).unwrap_or_default()
        ))),
    }
}

fn name_the_option(error: RedisError) -> RedisError {
    if error.code() == Some("NOAUTH") || error.kind() == ErrorKind::AuthenticationFailed {
        let advice = "the sentinels refuse the login; check `sentinel_password` in the URL's query";
        return (ErrorKind::AuthenticationFailed, advice).into();
    }
    error
}
