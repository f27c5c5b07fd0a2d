//! Takes the first release's source from the repository's history.

use std::{env, error::Error, fs, path::Path, process::Command};

const COMMIT: &str = "843d68baf94b45b5132a58a2cf91db98e371b878";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(release_is_missing)");
    let out = env::var("OUT_DIR").expect("Cargo names a folder");

    // Failing here would stop the whole workspace from building, so the test fails instead.
    if let Err(error) = extract(Path::new(&out)) {
        let cause = error.to_string().replace('\n', " ");
        println!("cargo::rustc-cfg=release_is_missing");
        println!("cargo::rustc-env=WHY_MISSING=cannot read commit {COMMIT}: {cause}");
        // No such file exists, so the next build tries again.
        println!("cargo::rerun-if-changed={out}/never");
    }
}

fn extract(out: &Path) -> Result<(), Box<dyn Error>> {
    let archive = out.join("release.tar");
    let options = ["-C", "../..", "archive", COMMIT, "src", "--output"];
    run(Command::new("git").args(options).arg(&archive))?;
    run(Command::new("tar").arg("-xf").arg(archive).current_dir(out))?;

    // `include!` takes items only, and not the crate's own documentation and attributes.
    let root = fs::read_to_string(out.join("src/lib.rs"))?;
    let is_item = |line: &&str| !line.starts_with("//!") && !line.starts_with("#![");
    let items = Vec::from_iter(root.lines().filter(is_item)).join("\n");
    Ok(fs::write(out.join("src/items.rs"), items)?)
}

fn run(command: &mut Command) -> Result<(), String> {
    let program = command.get_program().display().to_string();
    let cause = match command.output() {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).into_owned(),
        Err(error) => error.to_string(),
    };
    Err(format!("{program}: {}", cause.trim()))
}
