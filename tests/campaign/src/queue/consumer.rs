//! One consumer through all its lives, and the faults that strike it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use rand::rngs::StdRng;
use test_servers::{Folder, Process, wait_until};

use super::note::Note;
use crate::{
    arena::let_it_last,
    plan::{LOCK_TIMEOUT, ProcessFault},
};

/// How many messages a consumer works on at once.
pub(super) const WORKERS: usize = 8;

pub(super) struct Consumer {
    /// `None` only between two lives.
    process: Option<Process>,
    command: Command,
    /// One for each life.
    logs: Vec<PathBuf>,
    folder: Folder,
}

impl Consumer {
    pub(super) fn start(queue: &str, database: &str) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_campaign-consumer"));
        command.args(["--queue", queue, "--database", database]);
        command.args(["--lock-timeout-ms", &LOCK_TIMEOUT.as_millis().to_string()]);
        command.args(["--workers", &WORKERS.to_string()]);
        let mut consumer = Self {
            process: None,
            command,
            logs: Vec::new(),
            folder: Folder::create(),
        };
        consumer.launch();
        consumer
    }

    /// Returns when it works again.
    pub(super) fn suffer(&mut self, fault: ProcessFault, rng: &mut StdRng) {
        let process = self.take();
        match fault {
            ProcessFault::KillApplication => {
                process.kill();
                self.launch();
            }
            ProcessFault::FreezeApplication => {
                process.pause();
                let_it_last(rng);
                process.resume();
                self.process = Some(process);
            }
        }
    }

    /// Lets it drain, and returns the notes of all its lives.
    pub(super) fn stop(mut self) -> Vec<Note> {
        let mut process = self.take();
        process.interrupt();
        wait_until("the consumer has drained", || process.has_ended());
        self.logs.iter().flat_map(|log| notes(log)).collect()
    }

    fn launch(&mut self) {
        let log = self.folder.path().join(self.logs.len().to_string());
        let mut process = Process::spawn(&mut self.command, &log).unwrap();
        process.wait_until_ready(|| notes(&log).contains(&Note::Ready));
        self.process = Some(process);
        self.logs.push(log);
    }

    fn take(&mut self) -> Process {
        let mut process = self.process.take().expect("a launched consumer");
        let log = || fs::read_to_string(self.logs.last().unwrap()).unwrap();
        assert!(!process.has_ended(), "it crashed:\n{}", log());
        process
    }
}

/// The other lines are the library's log.
fn notes(log: &Path) -> Vec<Note> {
    let log = fs::read_to_string(log).unwrap();
    log.lines().flat_map(serde_json::from_str).collect()
}
