use std::sync::Arc;

use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

/// The name that the `.sql` files use, so that they run as they are.
pub(crate) const DEFAULT_TABLE: &str = "idempotency_records";

/// PostgreSQL cuts names at 63 bytes, and those of the related tables must still differ.
const MAX_NAME: usize = 56;

/// A table name that is safe to put in a statement.
#[derive(Clone, Debug)]
pub(crate) struct Table {
    /// Quoted, but for the last quote: the names of related objects go on from here.
    opening: String,
}

#[derive(Debug, thiserror::Error)]
#[error("the name {0:?} must be 1 to {MAX_NAME} lowercase letters, digits and underscores")]
pub(crate) struct InvalidName(String);

impl Table {
    pub(crate) fn new(schema: Option<&str>, name: &str) -> Result<Self, InvalidName> {
        let mut quoted = Vec::new();
        for part in schema.into_iter().chain([name]) {
            let plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
            if !(1..=MAX_NAME).contains(&part.len()) || !part.bytes().all(plain) {
                return Err(InvalidName(part.to_owned()));
            }
            quoted.push(format!("\"{part}"));
        }
        let opening = quoted.join("\".");
        Ok(Self { opening })
    }

    /// The same table, whatever the search path. `schema` is as the server quoted it.
    #[cfg(feature = "postgres")]
    pub(crate) fn in_schema(&self, schema: &str) -> Self {
        let name = self.opening.rsplit('.').next().unwrap_or_default();
        let opening = format!("{schema}.{name}");
        Self { opening }
    }

    /// `sql` with this table in place of the default one.
    pub(crate) fn rename(&self, sql: &str) -> String {
        sql.replace(&format!("\"{DEFAULT_TABLE}"), &self.opening)
    }

    /// [`rename`](Self::rename), as a statement that is cheap to clone.
    pub(crate) fn statement(&self, sql: &str) -> SqlStr {
        AssertSqlSafe(Arc::<str>::from(self.rename(sql))).into_sql_str()
    }
}
