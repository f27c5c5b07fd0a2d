//! A resumable handler that writes an order, charges a card and sends a receipt.

pub(crate) mod handler;
pub(crate) mod script;
pub(crate) mod shop;
