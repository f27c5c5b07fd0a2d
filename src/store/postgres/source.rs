//! The database as a route's transactions reach it, since a route can be set up before its store is open.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use super::{database::Database, steps};
use crate::store::{Claim, StepEntry, StoreError, transaction::StepTransactions};

#[async_trait]
pub(super) trait Source: Send + Sync {
    async fn database(&self) -> Result<&Database, StoreError>;

    fn if_open(&self) -> Option<&Database>;
}

#[async_trait]
impl StepTransactions for Arc<dyn Source> {
    /// A step follows a claim, so the store is open.
    fn sql(&self) -> &str {
        self.if_open().map_or("", |database| &database.steps.commit)
    }

    fn parameter(&self, claim: &Claim, step: &StepEntry) -> String {
        steps::parameter(claim, step)
    }

    async fn committed(&self, claim: &Claim, name: &[u8]) -> Result<Option<Bytes>, StoreError> {
        self.database().await?.step(claim.storage_key(), name).await
    }
}
