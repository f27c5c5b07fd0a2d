//! Opens connections to the primary, or to the cluster, that a URL describes.

use std::sync::Arc;

use futures_util::future::select_ok;
use redis::{
    Cmd, ConnectionAddr, RedisError, RedisResult, ServerErrorKind, Value,
    aio::{ConnectionLike, MultiplexedConnection},
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    cluster_routing::SingleNodeRoutingInfo,
};

use super::{
    error::{unreachable, unusable, within},
    node::{IS_REPLICA, PATIENCE, connect, is_cluster, node_info, tcp_settings},
    pipelines::Pipelines,
    sentinel::Sentinels,
    shards,
    url::{Deployment, RedisUrl},
};

pub(super) enum Session {
    Primary(Pipelines, ConnectionAddr),
    Cluster(ClusterConnection),
}

impl Session {
    pub(super) async fn send(&self, command: &Cmd) -> RedisResult<Value> {
        let reply = match self {
            Self::Primary(pipelines, _) => pipelines.send(command).await,
            Self::Cluster(connection) => match connection.clone().req_packed_command(command).await
            {
                Err(error) => Box::pin(send_asking(connection.clone(), command, error)).await,
                reply => reply,
            },
        };
        reply?.extract_error()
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

/// Follows a redirect that the driver has given up on. It sends `ASKING` a round trip ahead of the
/// command, so on a busy connection other commands use it up.
async fn send_asking(
    mut connection: ClusterConnection,
    command: &Cmd,
    error: RedisError,
) -> RedisResult<Value> {
    let Some((host, port)) = shards::redirect(&error).filter(|(host, _)| !host.is_empty()) else {
        return Err(error);
    };
    let mut together = redis::pipe();
    together.cmd("ASKING").add_command(command.clone());
    let node = SingleNodeRoutingInfo::ByAddress { host, port };
    let mut replies = connection.route_pipeline(together, 0, 2, node).await?;
    replies.pop().ok_or(error)
}

pub(super) struct Dialer {
    url: Arc<RedisUrl>,
    sentinels: Option<Arc<Sentinels>>,
}

impl Dialer {
    pub(super) fn new(url: RedisUrl) -> Self {
        let url = Arc::new(url);
        let sentinels = match &url.deployment {
            Deployment::Sentinel(service) => {
                Some(Sentinels::new(Arc::clone(&url), service.clone()))
            }
            _ => None,
        };
        Self { url, sentinels }
    }

    pub(super) fn url(&self) -> &RedisUrl {
        &self.url
    }

    pub(super) fn sentinels(&self) -> Option<&Sentinels> {
        self.sentinels.as_deref()
    }

    pub(super) async fn dial(&self) -> RedisResult<Session> {
        if let Some(sentinels) = &self.sentinels {
            let dialed = self.dial_node(&sentinels.primary().await?).await;
            return dialed.map_err(|error| match error.detail() {
                Some(IS_REPLICA) => unreachable("the sentinels name a replica, as in a failover"),
                _ => error,
            });
        }
        let attempts = (self.url.addresses.iter()).map(|node| Box::pin(self.dial_node(node)));
        Ok(select_ok(attempts).await?.0)
    }

    /// The primary's address, outside a cluster.
    pub(super) fn primary(&self) -> ConnectionAddr {
        let named = self.sentinels().and_then(Sentinels::last_majority);
        named.map_or_else(|| self.url.addresses[0].clone(), |named| named.primary)
    }

    /// Asks the sentinels whether they name another primary than the session's.
    pub(super) async fn is_deposed(&self, session: &Session) -> bool {
        let (Some(sentinels), Session::Primary(_, address)) = (&self.sentinels, session) else {
            return false;
        };
        (sentinels.primary().await).is_ok_and(|named| named != *address)
    }

    /// A connection to that one server, whatever it is.
    pub(super) async fn connect(
        &self,
        address: &ConnectionAddr,
    ) -> RedisResult<MultiplexedConnection> {
        connect(node_info(address, &self.url.login)?, self.url.tls.as_ref()).await
    }

    async fn dial_node(&self, address: &ConnectionAddr) -> RedisResult<Session> {
        let session = Session::Primary(
            Pipelines::new(self.connect(address).await?),
            address.clone(),
        );
        let hello = within(PATIENCE, session.send(&redis::cmd("HELLO"))).await;
        match (is_cluster(hello)?, &self.url.deployment) {
            (true, _) => self.dial_cluster(address).await.map(Session::Cluster),
            (false, Deployment::Cluster) => Err(unusable("this is not a cluster; use redis://")),
            (false, _) => Ok(session),
        }
    }

    async fn dial_cluster(&self, seed: &ConnectionAddr) -> RedisResult<ClusterConnection> {
        let builder = ClusterClient::builder([node_info(seed, &self.url.login)?])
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
