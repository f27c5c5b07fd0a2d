mod instance;
mod ordinary;
mod postgres;
mod private;
mod resumable;
mod versions;

use std::{process::Command, sync::LazyLock};

use test_servers::{Folder, Postgres, Redis};

static POSTGRES: LazyLock<Postgres> = LazyLock::new(Postgres::start_with_quick_logins);

/// An empty store.
struct Site {
    url: String,
    _redis: Option<Redis>,
    _folder: Option<Folder>,
}

impl Site {
    fn redis() -> Self {
        let redis = Redis::start();
        Self {
            url: redis.url(),
            _redis: Some(redis),
            _folder: None,
        }
    }

    fn postgres() -> Self {
        Self {
            url: POSTGRES.create_database(),
            _redis: None,
            _folder: None,
        }
    }

    fn sqlite() -> Self {
        let folder = Folder::create();
        Self {
            url: format!("sqlite:{}/keys.db", folder.path().display()),
            _redis: None,
            _folder: Some(folder),
        }
    }
}

/// Has this checkout's tool resolve `key` with a 201 and `body`.
fn resolve(url: &str, key: &str, body: &str) {
    let mut tool = Command::new(env!("CARGO_BIN_EXE_rolling-tool"));
    tool.args(["resolve", "--store", url, "--key", key]);
    let output = tool.args(["--status", "201", "--body", body]).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Makes a test for each durable store of each function, which gets the store's URL.
macro_rules! on_each_store {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            $crate::deploy::on_each_store!(@ $test: redis postgres sqlite);
        }
    )*};
    (@ $test:ident: $($store:ident)*) => {$(
        #[tokio::test]
        async fn $store() {
            let site = $crate::deploy::Site::$store();
            super::$test(&site.url).await;
        }
    )*};
}
use on_each_store;
