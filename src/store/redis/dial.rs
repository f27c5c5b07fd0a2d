//! Opens connections to the primary, or to the cluster, that a URL describes.

use futures_util::future::select_ok;
use redis::{
    Cmd, ConnectionAddr, ConnectionInfo, Pipeline, RedisError, RedisResult, ServerErrorKind, Value,
    aio::{ConnectionLike, MultiplexedConnection},
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    cluster_routing::{Route, Slot, SlotAddr},
};

use super::{
    error::{unusable, within},
    node::{PATIENCE, connect, is_cluster, node_info, tcp_settings},
    sentinel::Sentinels,
    url::{Deployment, RedisUrl},
};

pub(super) enum Session {
    Primary(MultiplexedConnection, ConnectionAddr),
    Cluster(ClusterConnection),
}

impl Session {
    pub(super) async fn send(&self, command: &Cmd) -> RedisResult<Value> {
        let reply = match self {
            Self::Primary(connection, _) => connection.clone().send_packed_command(command).await,
            Self::Cluster(connection) => connection.clone().req_packed_command(command).await,
        };
        reply?.extract_error()
    }

    /// Sends the commands on one connection: in a cluster, to the primary of `slot`.
    pub(super) async fn send_together(
        &self,
        commands: Pipeline,
        slot: Option<Slot>,
    ) -> RedisResult<Vec<Value>> {
        let count = commands.len();
        match self {
            Self::Primary(connection, _) => {
                (connection.clone().send_packed_commands(&commands, 0, count)).await
            }
            Self::Cluster(connection) => {
                let route = slot.map(|slot| Route::with_slot(slot, SlotAddr::Master));
                let mut connection = connection.clone();
                (connection.route_pipeline(commands, 0, count, route.into())).await
            }
        }
    }

    pub(super) fn is_cluster(&self) -> bool {
        matches!(self, Self::Cluster(_))
    }

    /// Whether only a new session can help. The cluster driver mends its own connections.
    pub(super) fn is_broken_by(&self, error: &RedisError) -> bool {
        !self.is_cluster()
            && (error.is_io_error()
                || error.is_unrecoverable_error()
                || error.kind() == ServerErrorKind::ReadOnly.into())
    }
}

pub(super) struct Dialer {
    url: RedisUrl,
    sentinels: Sentinels,
}

impl Dialer {
    pub(super) fn new(url: RedisUrl) -> Self {
        Self {
            url,
            sentinels: Sentinels::default(),
        }
    }

    pub(super) async fn dial(&self) -> RedisResult<Session> {
        if let Deployment::Sentinel(service) = &self.url.deployment {
            let primary = self.sentinels.primary(&self.url, service).await?;
            let dialed = self.dial_node(&primary).await;
            return dialed.inspect_err(|_| self.sentinels.ask_another());
        }
        let attempts = (self.url.addresses.iter()).map(|node| Box::pin(self.dial_node(node)));
        Ok(select_ok(attempts).await?.0)
    }

    /// Whether the sentinels name another primary than the session's.
    pub(super) async fn is_deposed(&self, session: &Session) -> bool {
        let (Deployment::Sentinel(service), Session::Primary(_, address)) =
            (&self.url.deployment, session)
        else {
            return false;
        };
        (self.sentinels.primary(&self.url, service).await).is_ok_and(|named| named != *address)
    }

    async fn dial_node(&self, address: &ConnectionAddr) -> RedisResult<Session> {
        let node = node_info(address, &self.url.login)?;
        let connection = connect(node.clone(), self.url.tls.as_ref()).await?;
        let session = Session::Primary(connection, address.clone());
        let hello = within(PATIENCE, session.send(&redis::cmd("HELLO"))).await;
        match (is_cluster(hello)?, &self.url.deployment) {
            (true, _) => self.dial_cluster(node).await.map(Session::Cluster),
            (false, Deployment::Cluster) => Err(unusable("this is not a cluster; use redis://")),
            (false, _) => Ok(session),
        }
    }

    async fn dial_cluster(&self, seed: ConnectionInfo) -> RedisResult<ClusterConnection> {
        let builder = ClusterClient::builder([seed])
            .database_id(self.url.login.db())
            .tcp_settings(tcp_settings())
            .connection_timeout(PATIENCE)
            .response_timeout(PATIENCE)
            .overall_response_timeout(None)
            .min_retry_wait(10)
            .max_retry_wait(250);
        let client = match &self.url.tls {
            Some(certificates) => certificates.cluster(builder),
            None => builder.build(),
        };
        client?.get_async_connection().await
    }
}
