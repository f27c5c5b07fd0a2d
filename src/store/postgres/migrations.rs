//! The numbered migrations of the schema.
//!
//! A user may copy them into their own, so no table says which are applied. Each makes a table of
//! its own, and is applied if that exists.

use sqlx::PgConnection;

use crate::store::sql::Table;

pub(super) struct Migration {
    pub(super) number: u8,
    pub(super) sql: &'static str,
    /// As the `.sql` files spell it.
    makes: &'static str,
}

pub(super) const MIGRATIONS: [Migration; 3] = [
    Migration {
        number: 1,
        sql: include_str!("sql/schema-v1.sql"),
        makes: r#""idempotency_records""#,
    },
    Migration {
        number: 2,
        sql: include_str!("sql/schema-v2.sql"),
        makes: r#""idempotency_records_steps""#,
    },
    Migration {
        number: 3,
        sql: include_str!("sql/schema-v3.sql"),
        makes: r#""idempotency_records_entries""#,
    },
];

impl Migration {
    pub(super) async fn is_applied(
        &self,
        table: &Table,
        connection: &mut PgConnection,
    ) -> sqlx::Result<bool> {
        let exists = sqlx::query_scalar("SELECT to_regclass($1) IS NOT NULL");
        let exists = exists.bind(table.rename(self.makes));
        exists.fetch_one(connection).await
    }
}
