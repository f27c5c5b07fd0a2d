//! The calls that can share a statement, and how each kind fills its statement's arrays.

use bytes::Bytes;
use sqlx::SqlStr;

use super::statements::{Statement, Statements, format_of};
use crate::store::{Claim, StorageKey, machine::steps::pack};

pub(super) trait Batched: Clone + Send + Sync + 'static {
    fn key(&self) -> &StorageKey;

    /// About how much it adds to its statement, if that can be much.
    fn bytes(&self) -> usize {
        0
    }

    /// The statement for calls with distinct keys. It returns at most one row for each, with its
    /// `storage_key`.
    fn statement(sql: &Statements, calls: &[&Self], sharing: Sharing) -> Statement<'static>;
}

#[derive(Clone, Copy)]
pub(super) enum Sharing {
    /// Others may be waiting, so the statement waits for a row's lock briefly at most, and returns
    /// no record with a larger response.
    Batch {
        largest_response: i32,
    },
    Alone,
}

impl Sharing {
    fn largest_response(self) -> Option<i32> {
        match self {
            Self::Batch { largest_response } => Some(largest_response),
            Self::Alone => None,
        }
    }
}

#[derive(Clone)]
pub(super) struct NewClaim(pub(super) Claim);

#[derive(Clone)]
pub(super) struct Renewal(pub(super) Claim);

#[derive(Clone)]
pub(super) struct Completion(pub(super) Claim, pub(super) Bytes);

#[derive(Clone)]
pub(super) struct Read(pub(super) StorageKey);

fn array<'a, Call, T>(calls: &[&'a Call], field: impl Fn(&'a Call) -> T) -> Vec<T> {
    calls.iter().copied().map(field).collect()
}

/// Binds the four arrays that every write starts with.
fn as_owners(sql: &SqlStr, claims: &[&Claim]) -> Statement<'static> {
    sqlx::query(sql.clone())
        .bind(array(claims, |claim| *claim.storage_key().as_bytes()))
        .bind(array(claims, |claim| *claim.owner().as_bytes()))
        .bind(array(claims, format_of))
        .bind(array(claims, Claim::ttl))
}

impl Batched for NewClaim {
    fn key(&self) -> &StorageKey {
        self.0.storage_key()
    }

    fn bytes(&self) -> usize {
        self.0.key().as_bytes().len()
    }

    fn statement(sql: &Statements, calls: &[&Self], sharing: Sharing) -> Statement<'static> {
        let claims = array(calls, |call| &call.0);
        let sql = if claims.iter().any(|claim| claim.is_resumable()) {
            &sql.claim_resumable
        } else {
            &sql.claim
        };
        let scoped_key = |claim: &Claim| {
            pack(claim.key().as_bytes(), claim.is_resumable().then_some(&[])).into_owned()
        };
        as_owners(sql, &claims)
            .bind(array(&claims, Claim::lease))
            .bind(array(&claims, |claim| claim.fingerprint().as_bytes()))
            .bind(array(&claims, scoped_key))
            .bind(sharing.largest_response())
    }
}

impl Batched for Renewal {
    fn key(&self) -> &StorageKey {
        self.0.storage_key()
    }

    fn statement(sql: &Statements, calls: &[&Self], _: Sharing) -> Statement<'static> {
        let claims = array(calls, |call| &call.0);
        as_owners(&sql.renew, &claims).bind(array(&claims, Claim::lease))
    }
}

impl Batched for Completion {
    fn key(&self) -> &StorageKey {
        self.0.storage_key()
    }

    fn bytes(&self) -> usize {
        self.1.len()
    }

    fn statement(sql: &Statements, calls: &[&Self], _: Sharing) -> Statement<'static> {
        let claims = array(calls, |call| &call.0);
        as_owners(&sql.complete, &claims).bind(array(calls, |call| &call.1[..]))
    }
}

impl Batched for Read {
    fn key(&self) -> &StorageKey {
        &self.0
    }

    fn statement(sql: &Statements, calls: &[&Self], sharing: Sharing) -> Statement<'static> {
        sqlx::query(sql.read.clone())
            .bind(array(calls, |call| *call.0.as_bytes()))
            .bind(sharing.largest_response())
    }
}

impl Read {
    /// The statement for this key alone, which leaves nothing out and so always returns a row.
    pub(super) fn alone(&self, sql: &Statements) -> Statement<'static> {
        Self::statement(sql, &[self], Sharing::Alone)
    }
}
