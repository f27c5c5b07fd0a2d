//! Reports a write only once the replicas have it.
//!
//! `WAIT` speaks for its own connection alone, and holds up everything behind it. So writes go over
//! a second connection, where one `WAIT` follows each batch, and replays stay on the first.

mod primaries;
mod primary;

use std::sync::Arc;

use tokio::sync::OnceCell;

use self::primaries::Primaries;
use super::{connection::Managed, operations::Records, script};
use crate::store::{
    StoreError,
    machine::{Operation, Outcome},
};

pub(super) struct Replicas {
    connection: Arc<Managed>,
    count: usize,
    /// Found at the first write, since the option can be set outside a runtime.
    primaries: OnceCell<Primaries>,
}

impl Replicas {
    pub(super) fn new(connection: Arc<Managed>, count: usize) -> Self {
        Self {
            connection,
            count,
            primaries: OnceCell::new(),
        }
    }

    pub(super) async fn apply(
        &self,
        records: &Records,
        operation: &Operation,
    ) -> Result<Outcome, StoreError> {
        let is_claim = match operation {
            Operation::Claim(_) => true,
            // If a release were lost, a key that never ran would be left abandoned.
            Operation::Complete(..)
            | Operation::RecordStep(..)
            | Operation::Release(_)
            | Operation::Suspend(_) => false,
            _ => return records.apply(operation).await,
        };
        if is_claim && let Some(outcome) = records.answer_without_writing(operation).await? {
            return Ok(outcome);
        }
        let find = || Primaries::find(&self.connection, self.count);
        let primaries = self.primaries.get_or_try_init(find).await?;
        let primary = primaries.of(&records.name(operation.key()))?;
        match primary.trouble() {
            // A claim that was sent would need a release, and those would pile up.
            Some(trouble) if is_claim => Err(StoreError::refused(trouble.into_cause())),
            // The primary should know how the attempt ended, even while its replicas cannot.
            Some(trouble) => records.apply(operation).await.and(Err(trouble)),
            None => {
                let awaited = Records {
                    connection: primary.connection(),
                    prefix: Arc::clone(&records.prefix),
                    // A repeat finds its first copy and writes nothing, yet must wait for that copy.
                    read: &script::TOUCH_AND_READ,
                };
                awaited.apply(operation).await
            }
        }
    }
}
