//! Asks the sentinels for the primary.
//!
//! The driver's own Sentinel client connects to the primary anew for each answer, which is too
//! costly for a question that is asked twice a second.

use futures_util::future::select_ok;
use parking_lot::Mutex;
use redis::{ConnectionAddr, ErrorKind, RedisError, RedisResult, aio::MultiplexedConnection};

use super::{
    error::{unusable, within},
    node::{PATIENCE, connect, node_info},
    url::{RedisUrl, Service},
};

#[derive(Default)]
pub(super) struct Sentinels {
    last_to_answer: Mutex<Option<MultiplexedConnection>>,
}

impl Sentinels {
    pub(super) async fn primary(
        &self,
        url: &RedisUrl,
        service: &Service,
    ) -> RedisResult<ConnectionAddr> {
        let known = self.last_to_answer.lock().clone();
        if let Some(mut sentinel) = known
            && let Ok((host, port)) = ask(&mut sentinel, service).await
        {
            return Ok(url.address(host, port));
        }
        let attempts = url.addresses.iter().map(|address| {
            Box::pin(async {
                let node = node_info(address, &service.login)?;
                let mut sentinel = connect(node, url.tls.as_ref()).await?;
                Ok((ask(&mut sentinel, service).await?, sentinel))
            })
        });
        let (((host, port), sentinel), _) = select_ok(attempts).await.map_err(name_the_option)?;
        *self.last_to_answer.lock() = Some(sentinel);
        Ok(url.address(host, port))
    }

    /// Gives up the sentinel whose answer led nowhere: it may be cut off from the others.
    pub(super) fn ask_another(&self) {
        *self.last_to_answer.lock() = None;
    }
}

async fn ask(
    sentinel: &mut MultiplexedConnection,
    service: &Service,
) -> RedisResult<(String, u16)> {
    let mut question = redis::cmd("SENTINEL");
    question.arg("GET-MASTER-ADDR-BY-NAME").arg(&service.name);
    let answer: Option<_> = within(PATIENCE, question.query_async(sentinel)).await?;
    answer.ok_or_else(|| unusable(format!("no sentinel knows the service {:?}", service.name)))
}

fn name_the_option(error: RedisError) -> RedisError {
    if error.code() == Some("NOAUTH") || error.kind() == ErrorKind::AuthenticationFailed {
        let advice = "the sentinels refuse the login; check `sentinel_password` in the URL's query";
        return (ErrorKind::AuthenticationFailed, advice).into();
    }
    error
}
