use crate::{Redis, RedisConfig, wait_until};

/// Each server logs in to the others under its own name, so that they can shut it out.
const PEERS: [&str; 5] = ["node0", "node1", "sentinel0", "sentinel1", "sentinel2"];

/// A primary and a replica, watched by three sentinels that fail over after about a second.
#[derive(Debug)]
pub struct RedisSentinel {
    /// The first primary, then its replica.
    pub nodes: Vec<Redis>,
    /// The sentinels. They share the nodes' TLS and password.
    pub sentinels: Vec<Redis>,
}

impl RedisSentinel {
    /// The name under which the sentinels know the primary.
    pub const SERVICE: &str = "main";

    /// Starts the servers with the default configuration.
    pub fn start() -> Self {
        Self::start_with(&RedisConfig::new())
    }

    /// Starts the servers. Extra lines in `config` apply to the two nodes.
    pub fn start_with(config: &RedisConfig) -> Self {
        let node = |index| {
            let login = format!("masteruser node{index}\nmasterauth any");
            with_peers(config.clone()).line(login)
        };
        let primary = Redis::start_with(node(0));
        let (name, port) = (Self::SERVICE, primary.port());
        let replica = Redis::start_with(node(1).line(format!("replicaof 127.0.0.1 {port}")));
        // A sentinel that misses the replica at first looks again only after ten seconds.
        primary.wait_for_replicas(1);

        let mut watching = with_peers(RedisConfig::new().in_memory())
            .line(format!("sentinel monitor {name} 127.0.0.1 {port} 2"))
            .line(format!("sentinel down-after-milliseconds {name} 1000"))
            .line(format!("sentinel failover-timeout {name} 3000"))
            .line(format!(
                "sentinel auth-pass {name} any\nsentinel sentinel-pass any"
            ));
        watching.password = config.password.clone();
        watching.certificates = config.certificates.clone();
        let start = |index| {
            let config = (watching.clone())
                .line(format!("sentinel auth-user {name} sentinel{index}"))
                .line(format!("sentinel sentinel-user sentinel{index}"));
            Redis::start_with_flags(config, &["--sentinel"])
        };
        Self {
            sentinels: (0..3).map(start).collect(),
            nodes: vec![primary, replica],
        }
    }

    /// Cuts this node and the last sentinel off from the other three servers. Clients still reach all.
    pub fn partition(&self, node: usize) {
        let is_cut_off = |peer: &str| peer == PEERS[node] || peer == "sentinel2";
        for (server, name) in self.servers() {
            for peer in PEERS
                .iter()
                .filter(|peer| is_cut_off(peer) != is_cut_off(name))
            {
                assert_eq!(server.cli(&["ACL", "SETUSER", peer, "-@all"]), "OK");
                server.cli(&["CLIENT", "KILL", "USER", peer]);
            }
        }
    }

    /// Undoes [`partition`](Self::partition).
    pub fn mend(&self) {
        for (server, _) in self.servers() {
            for peer in PEERS {
                assert_eq!(server.cli(&["ACL", "SETUSER", peer, "+@all"]), "OK");
            }
        }
    }

    fn servers(&self) -> impl Iterator<Item = (&Redis, &str)> {
        self.nodes.iter().chain(&self.sentinels).zip(PEERS)
    }

    /// A `redis+sentinel://` URL with every sentinel.
    pub fn url(&self) -> String {
        let base = self.nodes[0].url_of("+sentinel", &self.sentinels);
        let password = self.sentinels[0].escaped_password();
        let query = password.map(|password| format!("?sentinel_password={password}"));
        format!("{base}/{}{}", Self::SERVICE, query.unwrap_or_default())
    }

    /// The index in [`nodes`](Self::nodes) of the primary, as the first running sentinel sees it.
    pub fn primary(&self) -> usize {
        let sentinel = self.sentinels.iter().find(|server| server.is_running());
        self.primary_seen_by(sentinel.expect("a running sentinel"))
    }

    /// Waits until the sentinels agree and could fail over.
    pub fn wait_until_healthy(&self) {
        wait_until("the sentinels are ready for a failover", || {
            let primary = self.primary();
            let ready = |sentinel: &Redis| {
                let ask = |question| sentinel.cli(&["SENTINEL", question, Self::SERVICE]);
                let replicas = ask("REPLICAS");
                self.primary_seen_by(sentinel) == primary
                    && ask("CKQUORUM").starts_with("OK 3")
                    && replicas.contains("flags\nslave\n")
                    && replicas.contains("role-reported\nslave\n")
            };
            self.sentinels.iter().all(ready)
                && self.nodes[primary].is_primary()
                && self.nodes[1 - primary].is_synced_replica()
        });
    }

    fn primary_seen_by(&self, sentinel: &Redis) -> usize {
        let address = sentinel.cli(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", Self::SERVICE]);
        (self.nodes.iter())
            .position(|node| address.ends_with(&format!("\n{}", node.port())))
            .unwrap_or_else(|| panic!("the sentinel names an unknown primary: {address}"))
    }
}

fn with_peers(config: RedisConfig) -> RedisConfig {
    let users = PEERS.map(|peer| format!("user {peer} on nopass ~* &* +@all"));
    config.line(users.join("\n"))
}
