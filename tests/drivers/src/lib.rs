#![doc = include_str!("../../../docs/transactions.md")]
