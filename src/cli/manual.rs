//! `cuwake completions` and `cuwake man`, both made from the command line's own definition.

use std::path::Path;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use super::args::Arguments;
use super::output;

/// Without the subcommands that cuwake only runs itself, which completions would list although they are hidden.
fn public_command() -> clap::Command {
    let whole = Arguments::command();
    let visible = whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    clap::Command::new("cuwake")
        .version(env!("CARGO_PKG_VERSION"))
        .about(whole.get_about().cloned().unwrap_or_default())
        .after_help(whole.get_after_help().cloned().unwrap_or_default())
        .subcommand_required(true)
        .disable_help_subcommand(true)
        .subcommands(visible)
}

pub fn completions(shell: Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public_command(), "cuwake", &mut script);
    output::line(String::from_utf8(script)?.trim_end())
}

pub fn man(dir: Option<&Path>) -> anyhow::Result<()> {
    let Some(dir) = dir else {
        let mut page = Vec::new();
        clap_mangen::Man::new(public_command()).render(&mut page)?;
        return output::line(String::from_utf8(page)?.trim_end());
    };
    let written = std::fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(public_command(), dir));
    written.with_context(|| format!("cannot write to {}; give a directory of yours", dir.display()))
}
