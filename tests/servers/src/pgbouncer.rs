use std::{env, fs, net::TcpStream, process::Command};

use crate::{
    Folder, Port, Postgres, Process,
    postgres::{hand_over, locate, unprivileged_command},
    process,
};

const POOL_MODE: &str = "TEST_POOL_MODE";

/// For how long a client of PgBouncer keeps a server connection.
#[derive(Clone, Copy, Debug)]
pub enum PoolMode {
    /// Until it disconnects.
    Session,
    /// For one transaction.
    Transaction,
    /// For one statement.
    Statement,
}

impl PoolMode {
    /// The mode that [`rerun`](Self::rerun) has asked this process to test, if any.
    pub fn of_this_run() -> Option<Self> {
        let name = env::var(POOL_MODE).ok()?;
        let mut modes = [Self::Session, Self::Transaction].into_iter();
        Some(modes.find(|mode| mode.name() == name).expect("a pool mode"))
    }

    /// Runs the tests of this executable that match `filters` again, in a process for which this is
    /// [the mode](Self::of_this_run). They must all pass.
    pub fn rerun(self, filters: &[&str]) {
        let mut tests = Command::new(env::current_exe().expect("this executable"));
        // Most of them only wait.
        tests.arg("--test-threads=6").args(filters);
        let output = tests.env(POOL_MODE, self.name()).output().expect("a run");
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success(), "{report}");
        for filter in filters {
            assert!(report.contains(filter), "no test matches {filter}");
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Session => "session",
            Self::Transaction => "transaction",
            Self::Statement => "statement",
        }
    }
}

/// PgBouncer in front of every database of a server.
#[derive(Debug)]
pub struct PgBouncer {
    _process: Process,
    upstream: u16,
    port: Port,
    _folder: Folder,
}

impl PgBouncer {
    /// Starts one that has the default configuration, but for its mode and the number of server
    /// connections to each database.
    pub fn start(server: &Postgres, mode: PoolMode, pool_size: u32) -> Self {
        Self::start_with(server, mode, pool_size, &[])
    }

    /// Starts one with extra settings, each as `name=value`.
    pub fn start_with(
        server: &Postgres,
        mode: PoolMode,
        pool_size: u32,
        settings: &[&str],
    ) -> Self {
        let (upstream, port, folder) = (server.port(), Port::reserve(), Folder::create());
        let config = format!(
            "[databases]\n* = host=127.0.0.1 port={upstream}\n\
             [pgbouncer]\nlisten_addr=127.0.0.1\nlisten_port={}\nunix_socket_dir=\n\
             auth_file=users\npool_mode={}\ndefault_pool_size={pool_size}\n{}\n",
            port.number(),
            mode.name(),
            settings.join("\n"),
        );
        let users = format!("\"postgres\" \"{}\"\n", Postgres::PASSWORD);
        hand_over(folder.path());
        for (name, text) in [("config", config), ("users", users)] {
            fs::write(folder.path().join(name), text).expect("PgBouncer's files");
            hand_over(&folder.path().join(name));
        }

        let program = locate("pgbouncer").unwrap_or("pgbouncer".into());
        let mut command = unprivileged_command(&program, folder.path());
        let mut process = Process::spawn(command.arg("config"), &folder.path().join("log"))
            .unwrap_or_else(|error| process::missing(&command, "pgbouncer", &error));
        process.wait_until_ready(|| TcpStream::connect(port.address()).is_ok());
        Self {
            _process: process,
            upstream,
            port,
            _folder: folder,
        }
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// The server's `url`, changed to go through PgBouncer.
    pub fn reroute(&self, url: &str) -> String {
        self.port.in_place_of(self.upstream, url)
    }
}
