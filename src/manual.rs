//! Compiles the Rust examples in the README and in `docs/`, each page with the features it needs.

macro_rules! pages {
    ($($name:ident: $path:literal $(, $feature:literal)*;)*) => {$(
        #[cfg(all(feature = "axum" $(, feature = $feature)*))]
        #[doc = include_str!($path)]
        mod $name {}
    )*};
}

pages! {
    readme: "../README.md";
    custom_stores: "../docs/custom-stores.md", "testkit";
    encryption: "../docs/encryption.md", "encryption";
    erasure: "../docs/erasure.md";
    grpc: "../docs/grpc.md", "grpc";
    jobs: "../docs/jobs.md", "postgres";
    layer_order: "../docs/layer-order.md";
    overload: "../docs/overload.md";
    poolers: "../docs/poolers.md", "postgres";
    postgres: "../docs/postgres.md", "postgres";
    recipes: "../docs/recipes.md";
    redis: "../docs/redis.md", "redis";
    requests: "../docs/requests.md";
    rust_client: "../docs/rust-client.md", "client";
    server: "../docs/server.md";
    sqlite: "../docs/sqlite.md", "sqlite";
    steps: "../docs/steps.md";
    transactions: "../docs/transactions.md", "postgres";
}
