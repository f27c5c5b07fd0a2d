//! Makes a `Store` and a `StoreAdmin` of anything that can apply an operation atomically.

use hashbrown::{HashMap, hash_map};

use super::{
    Claim, Cursor, Entry, Filter, Page, StorageKey, StoreError, StoreErrorKind,
    machine::{Operation, Outcome},
    route_names::RouteNames,
};

pub(super) trait Backend: Sync {
    fn apply(
        &self,
        operation: Operation,
    ) -> impl Future<Output = Result<Outcome, StoreError>> + Send;

    /// The same, for a caller that has no deadline of its own.
    fn apply_for_operator(
        &self,
        operation: Operation,
    ) -> impl Future<Output = Result<Outcome, StoreError>> + Send {
        self.apply(operation)
    }

    /// [`StoreAdmin::get`](super::StoreAdmin::get), without the route.
    fn entry(
        &self,
        key: &StorageKey,
    ) -> impl Future<Output = Result<Option<Entry>, StoreError>> + Send;

    /// [`StoreAdmin::list`](super::StoreAdmin::list), without the routes.
    fn page(
        &self,
        filter: &Filter,
        cursor: Option<&Cursor>,
    ) -> impl Future<Output = Result<Page, StoreError>> + Send;

    fn route_names(&self) -> &RouteNames;

    fn has_steps(&self) -> bool {
        true
    }
}

/// Call it when a lease has started. Only operators read a route, so a failure is ignored. The write
/// does count against the caller's deadline.
pub(super) async fn keep_route(backend: &impl Backend, claim: &Claim) {
    if let Some(write) = backend.route_names().write_for(claim)
        && let Err(error) = Box::pin(backend.apply(write)).await
    {
        tracing::debug!(%error, "could not store the name of a route");
        backend.route_names().write_failed(claim);
    }
}

pub(super) async fn add_routes(
    backend: &impl Backend,
    entries: &mut [Entry],
) -> Result<(), StoreError> {
    let mut texts = HashMap::new();
    for entry in entries {
        let Some(tag) = entry.record.route_tag() else {
            continue;
        };
        let text = match texts.entry(tag.storage_key()) {
            hash_map::Entry::Occupied(known) => known.into_mut(),
            hash_map::Entry::Vacant(new) => {
                let found = backend.apply_for_operator(Operation::ReadText(*new.key()));
                new.insert(match found.await {
                    Ok(Outcome::Text(text)) => Some(text),
                    Err(error) if error.kind() != StoreErrorKind::Unreadable => return Err(error),
                    _ => None,
                })
            }
        };
        entry.route.clone_from(text);
    }
    Ok(())
}

/// Implements `Store` and `StoreAdmin` for a [`Backend`]. Any further methods of `Store` go in the
/// braces. A blanket implementation would keep other crates from writing their own.
macro_rules! store_on_backend {
    (impl$(<$generic:ident: $bound:path>)? for $store:ty { $($more:item)* }) => {
        const _: () = {
            use $crate::store::{
                self, Bytes, Claim, ClaimOutcome, Cursor, Entry, Filter, Forget, Ownership, Page,
                Record, StepEntry, StorageKey, StoreError,
                backend::{Backend, add_routes, keep_route},
                machine::{Operation, Outcome, Resolution},
            };

            #[store::async_trait]
            impl$(<$generic: $bound>)? store::Store for $store {
                async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
                    let outcome = self.apply(Operation::Claim(claim.clone())).await?;
                    if let Outcome::Acquired(..) = outcome {
                        keep_route(self, claim).await;
                    }
                    Ok(outcome.into())
                }

                async fn renew(&self, claim: &Claim) -> Result<Ownership, StoreError> {
                    let outcome = self.apply(Operation::Renew(claim.clone())).await?;
                    keep_route(self, claim).await;
                    Ok(outcome.into())
                }

                async fn complete(&self, claim: &Claim, response: Bytes) -> Result<Ownership, StoreError> {
                    Ok(self.apply(Operation::Complete(claim.clone(), response)).await?.into())
                }

                async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
                    self.apply(Operation::Release(claim.clone())).await.map(drop)
                }

                fn keeps_steps(&self) -> bool {
                    self.has_steps()
                }

                async fn record_step(&self, claim: &Claim, step: StepEntry) -> Result<Ownership, StoreError> {
                    Ok(self.apply(Operation::RecordStep(claim.clone(), Box::new(step))).await?.into())
                }

                async fn suspend(&self, claim: &Claim) -> Result<Option<Record>, StoreError> {
                    Ok(self.apply(Operation::Suspend(claim.clone())).await?.into_record())
                }

                $($more)*
            }

            #[store::async_trait]
            impl$(<$generic: $bound>)? store::StoreAdmin for $store {
                async fn list(&self, filter: &Filter, cursor: Option<&Cursor>) -> Result<Page, StoreError> {
                    let mut page = self.page(filter, cursor).await?;
                    add_routes(self, &mut page.entries).await.map(|()| page)
                }

                async fn get(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
                    let mut entry = self.entry(key).await?;
                    add_routes(self, entry.as_mut_slice()).await.map(|()| entry)
                }

                async fn forget(&self, key: &StorageKey, when: Forget) -> Result<bool, StoreError> {
                    Ok(self.apply_for_operator(Operation::Forget(*key, when)).await?.is_applied())
                }

                async fn erase(&self, key: &StorageKey) -> Result<bool, StoreError> {
                    Ok(self.apply_for_operator(Operation::Erase(*key)).await?.is_applied())
                }

                async fn complete_abandoned(&self, seen: &Entry, response: Bytes) -> Result<bool, StoreError> {
                    let resolve = Operation::Resolve(Box::new(Resolution::new(seen, response)));
                    Ok(self.apply_for_operator(resolve).await?.is_applied())
                }
            }
        };
    };
}
pub(super) use store_on_backend;
