//! The application's processes, and the faults that strike them.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use rand::{RngExt, rngs::StdRng};
use test_servers::{Folder, Port, Process, wait_until};

use crate::{
    arena::let_it_last,
    plan::{Application, LOCK_TIMEOUT, ProcessFault},
};

const INSTANCES: usize = 3;

/// This instance is frozen but never killed, so no kill can excuse what it loses.
pub(crate) const SURVIVOR: usize = 0;

/// One process, from its start to its end.
pub(crate) struct Life {
    pub(crate) journal: PathBuf,
    pub(crate) was_killed: bool,
}

pub(crate) struct Fleet {
    /// For each port, the process and its index in `lives`.
    running: [Option<(Process, usize)>; INSTANCES],
    ports: [Port; INSTANCES],
    lives: Vec<Life>,
    application: Application,
    database: String,
    flags: Vec<String>,
    folder: Folder,
}

impl Fleet {
    /// `flags` are for this application alone.
    pub(crate) fn start(application: Application, database: String, flags: Vec<String>) -> Self {
        let mut fleet = Self {
            running: Default::default(),
            ports: std::array::from_fn(|_| Port::reserve()),
            lives: Vec::new(),
            application,
            database,
            flags,
            folder: Folder::create(),
        };
        (0..INSTANCES).for_each(|instance| fleet.launch(instance));
        fleet
    }

    pub(crate) fn addresses(&self) -> Vec<SocketAddr> {
        self.ports.iter().map(Port::address).collect()
    }

    pub(crate) fn lives(&self) -> &[Life] {
        &self.lives
    }

    pub(crate) fn suffer(&mut self, fault: ProcessFault, rng: &mut StdRng) {
        match fault {
            ProcessFault::KillApplication => {
                self.kill_and_relaunch(rng.random_range(SURVIVOR + 1..INSTANCES));
            }
            ProcessFault::FreezeApplication => {
                let instance = rng.random_range(0..INSTANCES);
                self.freeze(instance);
                let_it_last(rng);
                self.wake(instance);
            }
        }
    }

    pub(crate) fn kill_and_relaunch(&mut self, instance: usize) {
        let (process, life) = self.take(instance);
        process.kill();
        self.lives[life].was_killed = true;
        self.launch(instance);
    }

    pub(crate) fn freeze(&mut self, instance: usize) {
        self.signal(instance, Process::pause);
    }

    pub(crate) fn wake(&mut self, instance: usize) {
        self.signal(instance, Process::resume);
    }

    /// Lets each process drain, and starts another.
    pub(crate) fn restart_gracefully(&mut self) {
        for instance in 0..INSTANCES {
            let (mut process, _) = self.take(instance);
            process.interrupt();
            wait_until("the application has drained", || process.has_ended());
            self.launch(instance);
        }
    }

    fn signal(&mut self, instance: usize, send: fn(&Process)) {
        let (process, life) = self.take(instance);
        send(&process);
        self.running[instance] = Some((process, life));
    }

    fn take(&mut self, instance: usize) -> (Process, usize) {
        let (mut process, life) = self.running[instance].take().expect("a launched instance");
        assert!(!process.has_ended(), "it crashed:\n{}", self.log(life));
        (process, life)
    }

    /// Tries again while the store is down, as a service manager would.
    fn launch(&mut self, instance: usize) {
        let (address, life) = (self.ports[instance].address(), self.lives.len());
        let journal = self.file(life, "journal");
        let mut command = Command::new(match self.application {
            Application::Journal => env!("CARGO_BIN_EXE_campaign-server"),
            Application::Ledger => env!("CARGO_BIN_EXE_campaign-ledger"),
            Application::Checkout => env!("CARGO_BIN_EXE_campaign-shop"),
        });
        command.args([
            "--listen",
            &address.to_string(),
            "--database",
            &self.database,
        ]);
        command.args(["--lock-timeout-ms", &LOCK_TIMEOUT.as_millis().to_string()]);
        command.args(&self.flags);
        if self.application == Application::Journal {
            command.arg("--journal").arg(&journal);
        }

        let deadline = Instant::now() + Duration::from_secs(90);
        let process = loop {
            let mut process = Process::spawn(&mut command, &self.file(life, "log")).unwrap();
            wait_until("the application listens or gives up", || {
                process.has_ended() || TcpStream::connect(address).is_ok()
            });
            if !process.has_ended() {
                break process;
            }
            assert!(Instant::now() < deadline, "{}", self.log(life));
            std::thread::sleep(Duration::from_millis(100));
        };
        self.running[instance] = Some((process, life));
        self.lives.push(Life {
            journal,
            was_killed: false,
        });
    }

    fn file(&self, life: usize, extension: &str) -> PathBuf {
        self.folder.path().join(format!("{life}.{extension}"))
    }

    fn log(&self, life: usize) -> String {
        fs::read_to_string(self.file(life, "log")).unwrap_or_default()
    }
}
