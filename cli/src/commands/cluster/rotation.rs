//! `tidings cluster rotate-authority`: moves a running cluster to a new root.

use std::path::PathBuf;
use std::time::SystemTime;

use tidings_auth::Root;
use tidings_client::vitals::ClientInfo;
use tidings_client::{Client, Rotation};

use crate::config::read_root;
use crate::connection::with_request_timeout;
use crate::failure::{Failure, Outcome, Status};
use crate::local::root_key::{root_key_advice, write_root_key};
use crate::output::{escape, note, or_dash, print, print_json, print_table};

/// The flags of `cluster rotate-authority`, which choose one step of a rotation.
#[derive(clap::Args)]
#[command(
    group(clap::ArgGroup::new("step").required(true)),
    after_help = "A rotation begins with --root-key or --authority-certificate, and clients are then told to trust both roots. \
                  Next, give users new certificates with `user certificate`, run `context update` on the other contexts, and give \
                  MQTT and HTTP clients the new authority.pem. --status shows who is left, and --finish drops the old root."
)]
pub struct RotateAuthority {
    /// Begin under a new root, and write its key to this file, for you to take away. No file is replaced
    #[arg(long, group = "step", value_name = "FILE")]
    root_key: Option<PathBuf>,
    /// Begin under your own authority, in PEM
    #[arg(long, group = "step", value_name = "FILE", requires = "authority_key")]
    authority_certificate: Option<PathBuf>,
    /// That authority's key, in unencrypted PKCS#8. It does not leave this machine
    #[arg(long, value_name = "FILE", conflicts_with_all = ["root_key", "status", "finish", "cancel"])]
    authority_key: Option<PathBuf>,
    /// Show the authorities, and who still depends on the old one
    #[arg(long, group = "step")]
    status: bool,
    /// Drop the old authority. This is refused while a user still depends on it
    #[arg(long, group = "step")]
    finish: bool,
    /// With --finish, shut those users out
    #[arg(long, conflicts_with_all = ["root_key", "authority_certificate", "status", "cancel"])]
    force: bool,
    /// Drop the new authority, with the certificates that it has issued
    #[arg(long, group = "step")]
    cancel: bool,
    /// With --status, print one JSON object
    #[arg(long, conflicts_with_all = ["root_key", "authority_certificate", "finish", "cancel"])]
    json: bool,
}

impl RotateAuthority {
    pub async fn run(self, client: &Client) -> Outcome {
        let rotation = with_request_timeout(client.rotation()).await?;
        if self.status {
            return if self.json { Ok(print_json(&rotation)?) } else { show(&rotation) };
        }
        if rotation.current.is_none() {
            return Err(refusal(
                "the cluster has no authority of its own to rotate; replace the files of --node-certificate and --node-authority instead",
            ));
        }
        if !self.finish && !self.cancel {
            return self.begin(client, &rotation).await;
        }
        let Some(next) = &rotation.next else {
            return Err(refusal("no rotation is under way"));
        };
        if self.cancel {
            with_request_timeout(client.cancel_rotation()).await?;
            note(format_args!("the rotation is cancelled, and what {next} has issued is void"));
            return Ok(());
        }
        let dependants = rotation.to_reissue.join(", ");
        if !dependants.is_empty() && !self.force {
            return Err(refusal(&format!(
                "these users still depend on the old authority: {dependants}; give each a new certificate with `tidings user certificate`, or pass --force to shut them out"
            )));
        }
        with_request_timeout(client.finish_rotation()).await?;
        note(format_args!("the rotation is finished, and {next} is the cluster's only authority"));
        if !dependants.is_empty() {
            note(format_args!("warning: these users need a new credential: {dependants}"));
        }
        Ok(())
    }

    /// Has the new root certify an issuing key, and sends the cluster only that.
    async fn begin(&self, client: &Client, rotation: &Rotation) -> Outcome {
        if rotation.next.is_some() {
            return Err(refusal("a rotation is under way already; --finish or --cancel it first"));
        }
        let cluster = client.cluster_id();
        let now = SystemTime::now().into();
        let root = match self.authority_certificate.as_ref().zip(self.authority_key.as_ref()) {
            Some((certificate, key)) => read_root(certificate, key)?,
            None => Root::generate(cluster, now),
        };
        // The key is on disk first, so that the cluster never has a root whose key was lost in a crash.
        if let Some(path) = &self.root_key {
            write_root_key(&root, path)?;
        }
        let authority = root.certify_issuing_key(cluster, now);
        let id = authority.id();
        with_request_timeout(client.begin_rotation(authority)).await?;
        note(format_args!(
            "the rotation to {id} has begun; reissue certificates with `tidings user certificate`, run `tidings context update` on the other contexts, and then pass --finish"
        ));
        if let Some(path) = &self.root_key {
            note(root_key_advice(path));
        }
        Ok(())
    }
}

fn refusal(problem: &str) -> Failure {
    Failure::new(Status::Refused, problem)
}

/// Prints the authorities, and during a rotation what is left to do.
fn show(rotation: &Rotation) -> Outcome {
    let Some(current) = &rotation.current else {
        return Ok(print(
            "the cluster has no authority of its own; each node is given its certificate",
        )?);
    };
    let kind = if rotation.is_from_format_1 {
        ", from format 1, whose root key is on every node"
    } else if rotation.is_operators {
        ", under your own root"
    } else {
        ""
    };
    print(format_args!("current authority: {current}{kind}"))?;
    let Some(next) = &rotation.next else { return Ok(print("no rotation is under way")?) };
    print(format_args!("next authority: {next}"))?;
    let users = Some(rotation.to_reissue.join(", ")).filter(|names| !names.is_empty());
    print(escape(&format!("users who need a new certificate: {}", or_dash(users))))?;
    print(format_args!(
        "connections by password or token, whose clients must trust the new root: {}",
        rotation.connected_by_secret
    ))?;
    if !rotation.connected_by_old.is_empty() {
        print("\nconnected by a credential of the old authority:")?;
        let row = |one: &ClientInfo| {
            [
                one.id.clone(),
                one.user.clone(),
                one.protocol.to_string(),
                one.broker.clone(),
                one.address.to_string(),
            ]
        };
        let header = ["CLIENT", "USER", "PROTOCOL", "BROKER", "FROM"];
        print_table(header, rotation.connected_by_old.iter().map(row))?;
    }
    Ok(())
}
