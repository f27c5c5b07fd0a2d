//! The job. Each thing that can be ordered goes wrong in its own way.

use std::time::Duration;

use redis::{AsyncTypedCommands, Client, RedisResult, aio::MultiplexedConnection};
use tower::BoxError;

use crate::queue::Message;

const PARCELS: &str = "warehouse:parcels";
const TEAPOT_REQUESTS: &str = "warehouse:teapot-requests";

/// It keeps its books in Redis, so that they outlive a consumer.
pub(crate) struct Warehouse(MultiplexedConnection);

impl Warehouse {
    pub(crate) async fn connect(url: &str) -> RedisResult<Self> {
        let client = Client::open(url)?;
        client.get_multiplexed_async_connection().await.map(Self)
    }

    /// Nothing here stops an order from being shipped twice.
    pub(crate) async fn ship(&mut self, order: &Message) -> Result<String, BoxError> {
        // An `Err` frees the key, so it is only for a failure before the effect.
        match &order.payload[..] {
            b"a teapot" if self.0.incr(TEAPOT_REQUESTS, 1).await? == 1 => Err("out of stock")?,
            b"a unicorn" => Err("out of stock")?,
            b"a vase" => panic!("it has broken"),
            _ => {}
        }
        let Ok(parcel) = self.0.rpush(PARCELS, &order.event_id).await else {
            return Ok("perhaps a parcel: the warehouse did not answer".to_owned());
        };
        if order.payload == b"a piano" {
            println!("has shipped the piano, and is stuck in the paperwork");
            tokio::time::sleep(Duration::from_secs(60)).await;
        }
        Ok(format!("parcel {parcel}"))
    }

    /// The order of each parcel that has left.
    pub(crate) async fn parcels(&mut self) -> RedisResult<Vec<String>> {
        self.0.lrange(PARCELS, 0, -1).await
    }
}
