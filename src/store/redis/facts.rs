//! What a primary says about how it keeps its data.

use std::{collections::HashMap, time::Duration};

use redis::{InfoDict, RedisError, RedisResult, Value};
use tokio::time::Instant;

use super::{
    connection::Connection,
    error::{is_passing, unreachable, within},
    hazard::Hazard,
    node::PATIENCE,
    script::command,
};

/// For an application's connection to a cluster, the worst of all its primaries.
pub(super) struct Facts {
    pub(super) eviction: Option<Hazard>,
    /// Why a crash would lose writes, unless a replica has them.
    pub(super) volatility: Option<Hazard>,
    /// Those that are online.
    pub(super) replicas: usize,
    pub(super) has_had_replica: bool,
    pub(super) history: Option<History>,
}

/// Which process this is, and where its data came from.
pub(super) struct History {
    seen: Instant,
    process: String,
    uptime: Duration,
    has_log: bool,
    stream: String,
    /// How far into `stream` every replica has come.
    replicated: u64,
    /// The stream that a promoted replica or a loaded snapshot had, and its first missing byte.
    parent: Option<(String, u64)>,
}

pub(super) struct Inspector {
    connection: Connection,
    /// Each refusal is an entry in the server's security log, so one is enough.
    hides_config: bool,
}

impl Inspector {
    pub(super) fn new(connection: Connection) -> Self {
        Self {
            connection,
            hides_config: false,
        }
    }

    /// The inner error is for a server that will not say.
    pub(super) async fn facts(&mut self) -> RedisResult<Result<Facts, Hazard>> {
        match within(PATIENCE, self.ask()).await {
            Err(error) if is_forbidden(&error) => Ok(Err(Hazard::Hidden(error.to_string()))),
            facts => facts.map(Ok),
        }
    }

    async fn ask(&mut self) -> RedisResult<Facts> {
        let nodes = (self.info(&[b"server", b"memory", b"persistence", b"replication"])).await?;
        let any = |field, value| nodes.iter().any(|info| has(info, field, value));
        // While it loads, a server says that it has no append-only file.
        if any("loading", "1") {
            return Err(unreachable("it is LOADING its data"));
        } else if any("role", "slave") {
            return Err(unreachable("the primary has become a replica"));
        }
        let replicas = nodes.iter().map(|info| replica_offsets(info).count());
        let replicas = replicas.max().unwrap_or_default();
        let volatility = if !nodes.iter().all(|info| has(info, "aof_enabled", "1")) {
            Some(Hazard::Volatile("appendonly no".to_owned()))
        } else if replicas == 0 {
            self.lax_sync().await?.map(Hazard::Volatile)
        } else {
            None
        };
        // The backlog outlasts the last replica by an hour. A backup leaves one too, but by `SYNC`.
        let has_had_replica = replicas > 0
            || any("repl_backlog_active", "1")
                && (self.info(&[b"commandstats"]).await?.iter())
                    .any(|info| info.contains_key(&"cmdstat_psync"));
        Ok(Facts {
            eviction: nodes.iter().find_map(eviction),
            volatility,
            replicas,
            has_had_replica,
            history: nodes.first().and_then(History::of),
        })
    }

    async fn info(&self, sections: &[&[u8]]) -> RedisResult<Vec<InfoDict>> {
        let nodes = match (self.connection.send(&command(&[b"INFO"], sections))).await? {
            Value::Map(nodes) => nodes.into_iter().map(|(_, info)| info).collect(),
            info => vec![info],
        };
        Ok(redis::from_redis_value(Value::Array(nodes))?)
    }

    /// The setting under which a write is answered before it is on disk, if the server shows one.
    async fn lax_sync(&mut self) -> RedisResult<Option<String>> {
        const STRICT: [(&str, &str); 2] = [
            ("appendfsync", "always"),
            ("no-appendfsync-on-rewrite", "no"),
        ];
        if self.hides_config {
            return Ok(None);
        }
        let names = STRICT.map(|(name, _)| name.as_bytes());
        let reply = (self.connection.send(&command(&[b"CONFIG", b"GET"], &names))).await;
        if reply.as_ref().is_err_and(is_forbidden) {
            self.hides_config = true;
            return Ok(None);
        }
        let settings: HashMap<String, String> = redis::from_redis_value(reply?)?;
        Ok(STRICT.into_iter().find_map(|(name, strict)| {
            let value = settings.get(name).filter(|value| *value != strict)?;
            Some(format!("{name} {value}"))
        }))
    }
}

impl History {
    fn of(info: &InfoDict) -> Option<Self> {
        let fork = info.get::<i64>("second_repl_offset");
        Some(Self {
            seen: Instant::now(),
            process: info.get("run_id")?,
            uptime: Duration::from_secs(info.get("uptime_in_seconds")?),
            has_log: has(info, "aof_enabled", "1"),
            stream: info.get("master_replid")?,
            replicated: replica_offsets(info).min().unwrap_or_default(),
            parent: (info.get("master_replid2")).zip(fork.and_then(|it| it.try_into().ok())),
        })
    }

    pub(super) fn has_parent(&self) -> bool {
        self.parent.is_some()
    }

    /// Whether this is a new process that came up as the primary with less than `earlier` had.
    pub(super) fn has_forgotten(&self, earlier: &Self) -> bool {
        // An older process may have been a replica, through failovers that nobody here saw.
        let is_new = self.process != earlier.process
            && self.uptime <= earlier.seen.elapsed() + Duration::from_secs(1);
        let continues = (self.parent.as_ref())
            .is_some_and(|(stream, end)| *stream == earlier.stream && *end > earlier.replicated);
        is_new && !self.has_log && !continues
    }
}

/// By an access rule, or because the command was renamed or removed.
fn is_forbidden(error: &RedisError) -> bool {
    matches!(error.code(), Some("NOPERM" | "ERR")) && !is_passing(error)
}

fn has(info: &InfoDict, field: &str, value: &str) -> bool {
    info.get::<String>(field).is_some_and(|it| it == value)
}

fn eviction(info: &InfoDict) -> Option<Hazard> {
    match info.get::<String>("maxmemory_policy") {
        _ if has(info, "maxmemory", "0") => None,
        Some(policy) => (policy != "noeviction").then_some(Hazard::Evicts(policy)),
        None => Some(Hazard::Hidden("it shows no `maxmemory_policy`".to_owned())),
    }
}

/// How far each replica that is online has come. A backup tool is listed too, with no port.
fn replica_offsets(info: &InfoDict) -> impl Iterator<Item = u64> {
    let listed = 0..info.get::<usize>("connected_slaves").unwrap_or_default();
    listed.filter_map(|number| {
        let line: String = info.get(&format!("slave{number}")).unwrap_or_default();
        let field = |name| line.split(',').find_map(|pair| pair.strip_prefix(name));
        // One that the server counts and does not describe is taken to be online.
        let is_online = field("state=").is_none_or(|it| it == "online");
        let offset = field("offset=").and_then(|it| it.parse().ok());
        (is_online && field("port=") != Some("0")).then(|| offset.unwrap_or_default())
    })
}
