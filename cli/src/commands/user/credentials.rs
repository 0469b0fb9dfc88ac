//! `tidings user password`, `certificate` and `token`: give a user a credential, and write its
//! context.

use std::io::{self, BufRead, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tidings_client::{Client, Context};

use crate::config::values;
use crate::connection::with_request_timeout;
use crate::failure::{Failure, Outcome};
use crate::local::context_file::write_secret;
use crate::output::{note, print};

/// How long the certificate of `user add --out` lasts.
pub const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

/// Asks for a password at a terminal, or else reads one line of standard input. A password is never
/// an argument, which other users of the machine could see.
pub fn read_password() -> Outcome<String> {
    if io::stdin().is_terminal() {
        let question = dialoguer::Password::new()
            .with_prompt("Password")
            .with_confirmation("Again", "They differ");
        return question.interact().map_err(Failure::failed);
    }
    let line = io::stdin()
        .lock()
        .take(4096)
        .lines()
        .next()
        .transpose()
        .map_err(|error| Failure::invalid(error).at("the password"))?;
    Ok(line.unwrap_or_default().trim_start_matches('\u{feff}').to_owned())
}

/// Refuses to replace a file unless it is empty, or an earlier context of the same user.
pub fn check_replaceable(path: &Path, user: Option<&str>) -> Outcome {
    let problem = match Context::from_file(path) {
        Ok(old) if old.user() != user => "it is another user's context",
        Err(_) if path.metadata().is_ok_and(|old| old.len() > 0) => "it is not a context",
        _ => return Ok(()),
    };
    Err(Failure::invalid(format!("{problem}, and is not replaced")).at(path.display()))
}

/// Writes a user's context, unless that would replace something else.
pub fn write_context(context: &Context, path: &Path) -> Outcome {
    check_replaceable(path, context.user())?;
    write_secret(path, &context.to_toml())?;
    note(format_args!("wrote {}; use it with --context, or TIDINGS_CONTEXT", path.display()));
    Ok(())
}

/// The arguments of `user password`.
#[derive(clap::Args)]
#[command(after_help = "It asks for the password, or reads it from standard input.")]
pub struct Password {
    user: String,
    /// Leave the user with no password
    #[arg(long)]
    remove: bool,
    /// Also write a context that has it
    #[arg(long, value_name = "FILE", conflicts_with = "remove")]
    out: Option<PathBuf>,
}

impl Password {
    pub async fn run(self, client: &Client) -> Outcome {
        let user = &self.user;
        if let Some(out) = &self.out {
            check_replaceable(out, Some(user))?;
        }
        let password = if self.remove { None } else { Some(read_password()?) };
        with_request_timeout(client.set_password(user, password.as_deref())).await?;
        if let (Some(out), Some(password)) = (&self.out, password) {
            write_context(&client.context_for(user).password(user, password), out)?;
        }
        Ok(())
    }
}

/// The arguments of `user certificate`.
#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("place").required(true).multiple(true)))]
pub struct Certificate {
    user: String,
    /// Where to write the context. A running client that uses this file takes up the new certificate
    #[arg(long, group = "place", value_name = "FILE")]
    out: Option<PathBuf>,
    /// A folder for authority.pem, certificate.pem and key.pem, as MQTT and HTTP clients need them
    #[arg(long, group = "place", value_name = "DIR")]
    pem: Option<PathBuf>,
    /// How long it is good for
    #[arg(long, value_name = "DURATION", default_value = "365d", value_parser = values::duration)]
    expires: Duration,
}

impl Certificate {
    pub async fn run(self, client: &Client) -> Outcome {
        let context =
            with_request_timeout(client.issue_certificate(&self.user, self.expires)).await?;
        if let Some(dir) = &self.pem {
            let credential = context.credential();
            for (name, text) in [
                ("authority.pem", &credential.authority),
                ("certificate.pem", &credential.certificate),
                ("key.pem", &credential.key),
            ] {
                write_secret(&dir.join(name), text)?;
            }
            note(format_args!(
                "wrote authority.pem, certificate.pem and key.pem in {}",
                dir.display()
            ));
        }
        if let Some(out) = &self.out {
            write_context(&context, out)?;
        }
        Ok(())
    }
}

/// The arguments of `user token`.
#[derive(clap::Args)]
pub struct Token {
    user: String,
    /// How long it is good for. Connections that used it are closed then
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = values::duration)]
    expires: Duration,
    /// Write a context that has it, rather than print it. A running client that uses this file takes up the new token
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Topics to publish on. With any of these four flags, the token allows only what they name and its user may also do, and cannot administer or monitor
    #[arg(long, value_name = "PATTERN")]
    publish: Vec<String>,
    /// Topics to read
    #[arg(long, value_name = "PATTERN")]
    subscribe: Vec<String>,
    /// A channel to read. NAME:PARAM=VALUE,... allows only those values
    #[arg(long, value_name = "NAME")]
    channel: Vec<String>,
    /// A durable subscription or group to share, which the user owns or may share
    #[arg(long, value_name = "NAME")]
    name: Vec<String>,
}

impl Token {
    pub async fn run(self, client: &Client) -> Outcome {
        let mut rights = tidings_client::Rights::default();
        rights.publish.extend(self.publish);
        rights.subscribe.extend(self.subscribe);
        rights.channels.extend(self.channel);
        rights.names.extend(self.name);
        let token = if rights.is_empty() {
            with_request_timeout(client.issue_token(&self.user, self.expires)).await?
        } else {
            with_request_timeout(client.scoped_token(&self.user, self.expires, rights)).await?
        };
        match self.out {
            Some(out) => write_context(&client.context_for(&self.user).token(token), &out),
            None => Ok(print(token)?),
        }
    }
}
