use crate::{Port, Redis, RedisConfig, wait_until};

const SLOT_RANGES: [[&str; 2]; 3] = [["0", "5460"], ["5461", "10922"], ["10923", "16383"]];

/// A Redis Cluster of three primaries.
#[derive(Debug)]
pub struct RedisCluster {
    /// The three first primaries, then their replicas, if any, in the same order.
    pub nodes: Vec<Redis>,
    _bus_ports: Vec<Port>,
}

impl RedisCluster {
    /// Starts three primaries with the default configuration.
    pub fn start() -> Self {
        Self::start_with(&RedisConfig::new())
    }

    /// Starts three primaries.
    pub fn start_with(config: &RedisConfig) -> Self {
        Self::create(config, 3)
    }

    /// Starts three primaries with a replica each, which takes over after about two seconds.
    pub fn start_with_replicas(config: &RedisConfig) -> Self {
        let config = (config.clone().line("cluster-node-timeout 1000"))
            .line("cluster-replica-validity-factor 0")
            .line("cluster-allow-replica-migration no");
        let cluster = Self::create(&config, 6);
        let (primaries, replicas) = cluster.nodes.split_at(3);
        for (primary, replica) in primaries.iter().zip(replicas) {
            let id = primary.cli(&["CLUSTER", "MYID"]);
            wait_until("the replica knows its primary", || {
                replica.cli(&["CLUSTER", "REPLICATE", &id]) == "OK"
            });
        }
        cluster.wait_until_healthy();
        for primary in primaries {
            primary.cli(&["FLUSHDB"]);
            primary.wait_for_replicas(1);
        }
        cluster
    }

    /// A `redis+cluster://` URL with every node.
    pub fn url(&self) -> String {
        self.nodes[0].url_of("+cluster", &self.nodes)
    }

    /// Waits until every node knows all the others, suspects none, and agrees on their roles.
    pub fn wait_until_healthy(&self) {
        let replicas = self.nodes.len() - SLOT_RANGES.len();
        wait_until("the cluster is healthy", || {
            self.nodes.iter().all(|node| {
                let view = node.cli(&["CLUSTER", "NODES"]);
                view.matches(" connected").count() == self.nodes.len()
                    && view.matches("slave").count() == replicas
                    && !view.contains("fail")
                    && !view.contains("handshake")
                    && node.cli(&["CLUSTER", "INFO"]).contains("cluster_state:ok")
                    && (node.is_primary() || node.is_synced_replica())
            })
        });
    }

    fn create(config: &RedisConfig, size: usize) -> Self {
        let bus_ports: Vec<_> = (0..size).map(|_| Port::reserve()).collect();
        let start = |bus: &Port| {
            let config = config.clone().line("cluster-enabled yes");
            Redis::start_with(config.line(format!("cluster-port {}", bus.number())))
        };
        let nodes: Vec<_> = bus_ports.iter().map(start).collect();
        for (node, [first, last]) in nodes.iter().zip(SLOT_RANGES) {
            assert_eq!(node.cli(&["CLUSTER", "ADDSLOTSRANGE", first, last]), "OK");
        }
        for (index, (node, bus)) in nodes.iter().zip(&bus_ports).enumerate() {
            node.cli(&["CLUSTER", "SET-CONFIG-EPOCH", &(index + 1).to_string()]);
            let (port, bus) = (node.port().to_string(), bus.number().to_string());
            for earlier in &nodes[..index] {
                earlier.cli(&["CLUSTER", "MEET", "127.0.0.1", &port, &bus]);
            }
        }
        wait_until("the cluster has formed", || {
            (nodes.iter()).all(|node| node.cli(&["CLUSTER", "INFO"]).contains("cluster_state:ok"))
        });
        Self {
            nodes,
            _bus_ports: bus_ports,
        }
    }
}
