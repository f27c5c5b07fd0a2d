//! A process's end of a step's transaction. The network commits it as PostgreSQL does: the order
//! together with the step, only for the key's owner, and only if the record has no such step.

use std::io;

use tokio::time::timeout;
use tower_idempotency::store::{
    Bytes, Claim, Ownership, StepEntry, StoreError, async_trait, transaction::StepTransactions,
};

use super::shop::Order;
use crate::{
    link::{Link, Operation, Outcome},
    plan::{LOCK_TIMEOUT, ms},
};

#[async_trait]
impl StepTransactions for Link {
    fn sql(&self) -> &str {
        "COMMIT STEP $1"
    }

    fn parameter(&self, claim: &Claim, step: &StepEntry) -> String {
        let mut statements = self.statements.lock();
        statements.push((claim.clone(), step.clone()));
        (statements.len() - 1).to_string()
    }

    async fn committed(&self, claim: &Claim, name: &[u8]) -> Result<Option<Bytes>, StoreError> {
        let read = Operation::ReadStep(Bytes::copy_from_slice(name));
        match self.send(claim, read).await? {
            Outcome::StepRead(step) => Ok(step.map(|step| step.value)),
            other => unreachable!("{other:?}"),
        }
    }
}

impl Link {
    /// The handler's own driver. After an error the commit may have happened, or may yet.
    pub(crate) async fn commit_order(&self, order: Order, parameter: &str) -> io::Result<()> {
        let (claim, step) = self.statements.lock()[parameter.parse::<usize>().unwrap()].clone();
        let commit = self.write(&claim, Operation::CommitStep(step, order));
        match timeout(ms(LOCK_TIMEOUT), commit).await {
            Ok(Ok(Ownership::Held)) => Ok(()),
            _ => Err(io::ErrorKind::Other.into()),
        }
    }
}
