//! Applies an operation between a read and a compare-and-swap, again until no writer interferes.

use super::{
    StorageKey, StoreError,
    machine::{self, Micros, Operation, Outcome, Row, Unreadable},
};

pub(super) trait CompareAndSwap: Sync {
    /// What one read gave.
    type Snapshot: Send + Sync;

    fn read(
        &self,
        key: &StorageKey,
    ) -> impl Future<Output = Result<(Self::Snapshot, Micros), StoreError>> + Send;

    /// For a backend whose time does not come with its read, and so depends on what it is for.
    fn read_for(
        &self,
        operation: &Operation,
    ) -> impl Future<Output = Result<(Self::Snapshot, Micros), StoreError>> + Send {
        self.read(operation.key())
    }

    fn decode(snapshot: &Self::Snapshot) -> Result<Row<'_>, Unreadable>;

    /// Writes `row` if the key is still as in `snapshot`, and returns whether it was.
    fn swap(
        &self,
        operation: &Operation,
        snapshot: &Self::Snapshot,
        row: Row<'_>,
    ) -> impl Future<Output = Result<bool, StoreError>> + Send;
}

pub(super) async fn apply<B: CompareAndSwap>(
    backend: &B,
    operation: &Operation,
) -> Result<Outcome, StoreError> {
    let mut owner_at_first_read = None;
    loop {
        let (snapshot, now) = backend.read_for(operation).await?;
        let found = B::decode(&snapshot);
        // A swap that a driver sent twice reports a conflict with itself. Forgetting once more
        // could then delete the record of the key's next request.
        let owner = found.as_ref().ok().and_then(|row| row.record?.owner);
        if *owner_at_first_read.get_or_insert(owner) != owner
            && matches!(operation, Operation::Forget(..))
        {
            return Ok(Outcome::Ignored);
        }
        let (write, outcome) = machine::apply(found, operation, now)?;
        let Some(row) = write else { return Ok(outcome) };
        if backend.swap(operation, &snapshot, row).await? {
            return Ok(outcome);
        }
        // A backend that answers at once must not keep the caller's deadline from firing.
        tokio::task::coop::consume_budget().await;
    }
}
