//! What tells the layer that a request is a resumer's. It is an extension of a private type, so nothing
//! from the network can pose as one.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use http::Extensions;

use super::keep::{Keep, KeptRequest};
use crate::{
    engine::Identity,
    record::{Origin, Route},
    server::rejection::Rejection,
    store::ScopedKey,
};

#[derive(Clone)]
pub(in crate::server) struct Resumption(Arc<Inner>);

struct Inner {
    key: ScopedKey,
    route: Option<Route>,
    request: KeptRequest,
    has_met_layer: AtomicBool,
    was_overdue: Arc<AtomicBool>,
}

impl Resumption {
    pub(in crate::server) fn new(
        key: ScopedKey,
        route: Option<Route>,
        request: KeptRequest,
    ) -> Self {
        let (has_met_layer, was_overdue) = Default::default();
        Self(Arc::new(Inner {
            key,
            route,
            request,
            has_met_layer,
            was_overdue,
        }))
    }

    /// The record that the request is for, if a route with these options may resume it. It gives the
    /// request its kept extensions back.
    pub(in crate::server) fn admit(
        &self,
        namespace: &str,
        keep: Option<&Keep>,
        extensions: &mut Extensions,
    ) -> Result<Identity, Rejection> {
        let Inner {
            key,
            route,
            request,
            ..
        } = &*self.0;
        self.0.has_met_layer.store(true, Relaxed);
        let (Some(keep), Some(fingerprints)) = (
            keep.filter(|_| key.namespace() == namespace),
            request.fingerprints(),
        ) else {
            return Err(Rejection::misconfigured(
                "cannot resume a request whose route no longer has `keep_request`, or has another namespace",
            ));
        };
        keep.restore(request, extensions)?;
        Ok(Identity {
            key: key.clone(),
            fingerprints,
            route: route.clone(),
            origin: Origin::Resumer(Arc::clone(&self.0.was_overdue)),
        })
    }

    pub(in crate::server) fn has_met_layer(&self) -> bool {
        self.0.has_met_layer.load(Relaxed)
    }

    pub(in crate::server) fn was_overdue(&self) -> bool {
        self.0.was_overdue.load(Relaxed)
    }
}
