//! No node holds the root key, and what a node does hold stops working when it is removed.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use tempfile::TempDir;
use tidings_auth::{CertificateIssuer, Credential, UserKey, UserTokens};
use tidings_node::runtime::{Identity, ROOT_KEY_FILE};
use tidings_protocol::access::ADMINISTRATOR;

use super::openssl::Pki;
use super::tls_client::publish_by_https;
use super::*;
use crate::rig::{Process, tidings_command, wait_for};

const HOUR: Duration = Duration::from_secs(3600);
const MONTH: Duration = HOUR.saturating_mul(30 * 24);

/// Asserts that no file under `path` has the private key that `pem` begins with, as text or as bytes.
fn assert_lacks_key(path: &Path, pem: &str) {
    if path.is_dir() {
        for entry in path.read_dir().unwrap() {
            assert_lacks_key(&entry.unwrap().path(), pem);
        }
        return;
    }
    // In PKCS#8, the secret of a P-256 key is the 32 bytes from offset 36, which span the first two lines.
    let der = rcgen::KeyPair::from_pem(pem).unwrap().serialize_der();
    let bytes = fs::read(path).unwrap();
    for part in [&der[36..68], pem.lines().nth(2).unwrap().as_bytes()] {
        assert!(!bytes.windows(part.len()).any(|window| window == part), "{}", path.display());
    }
}

#[test]
fn init_hands_the_root_key_to_the_operator_and_no_node_keeps_it() {
    let mut cluster = ManualCluster { running: BTreeMap::new(), home: TempDir::new().unwrap() };
    let flags = ["init", "--dir", &cluster.path("n1"), "--listen", &free_address().to_string()];
    let init = Process::start(tidings_command(cluster.home.path(), &flags)).wait();
    let file = cluster.home.path().join("n1").join(ROOT_KEY_FILE);
    assert!(init.status == 0 && format!("{init:?}").contains(ROOT_KEY_FILE), "{init:?}");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    cluster.serve("n1", &[]).wait_for_stderr(ROOT_KEY_FILE);
    let root = fs::read_to_string(&file).unwrap();
    fs::remove_file(file).unwrap();

    cluster.start("n1", &[]);
    cluster.join("n2", &[]);
    cluster.status_once_healthy();
    cluster.run_line("user add ann --publish probe");
    let ann = certify(&cluster, "ann");
    assert!(root.contains(ann.authority().trim()), "the file has the root that clients trust");
    publish_natively(&ann).unwrap();
    cluster.run_line(&format!("backup {}", cluster.path("backup")));
    for (name, node) in std::mem::take(&mut cluster.running) {
        node.signal(rustix::process::Signal::INT);
        fs::write(cluster.path(&format!("{name}.log")), node.wait().stderr).unwrap();
    }
    fs::write(cluster.path("init.log"), init.stdout + &init.stderr).unwrap();
    assert_lacks_key(cluster.home.path(), &root);
}

#[test]
fn no_node_keeps_the_key_of_an_operators_root() {
    let pki = Pki::new();
    let mut cluster = ManualCluster::new(&as_strs(&pki.founding_flags()));
    cluster.join("n2", &[]);
    cluster.status_once_healthy();
    cluster.running.clear();
    assert_lacks_key(cluster.home.path(), &fs::read_to_string(pki.path("root.key")).unwrap());
}

/// Makes credentials with nothing but the keys in a copy of a node's directory.
struct DirectoryCopy {
    identity: Identity,
    /// Where the credentials are to be used.
    place: Context,
}

impl DirectoryCopy {
    fn certificate(&self, user: (&str, u64)) -> Context {
        let issuer = CertificateIssuer::current(&self.identity.map.authorities, None);
        let signer = (self.identity.cluster_identity.cluster, &self.identity.key);
        let key = UserKey::generate();
        let expires = (SystemTime::now() + MONTH).into();
        let certificate = issuer.unwrap().unwrap().certify(signer, user, &key.public_der, expires);
        let credential = Credential {
            authority: self.place.authority().to_owned(),
            certificate: certificate.unwrap(),
            key: key.private_pem,
        };
        Context::new(self.place.addresses().to_vec(), credential)
    }

    fn token(&self, user: (&str, u64), lifetime: Duration, is_recorded: bool) -> Context {
        let cluster = self.identity.cluster_identity.cluster;
        let tokens = UserTokens::new(cluster, self.identity.key.clone(), None);
        let expires = (SystemTime::now() + lifetime).into();
        self.place.clone().token(tokens.issue(user, None, expires, is_recorded))
    }
}

/// The serial of the user that a token of the cluster's stands for.
fn serial_in(token: &str) -> u64 {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1).unwrap()).unwrap();
    let claims: Value = serde_json::from_slice(&claims).unwrap();
    u64::from_str_radix(claims["serial"].as_str().unwrap(), 16).unwrap()
}

#[test]
fn a_copy_of_a_removed_nodes_directory_can_neither_link_administer_nor_make_a_credential() {
    // While n1 is alone, it is sure to be the issuer.
    let mut cluster = ManualCluster::new(&[]);
    cluster.run_line("user add ann --publish probe");
    let certificate = certify(&cluster, "ann");
    let [short_token, long_token] = ["1h", "30d"]
        .map(|lifetime| cluster.run_line(&format!("user token ann --expires {lifetime}")));
    let https = free_address();
    cluster.join("n2", &["--https", &https.to_string()]);
    cluster.join("n3", &[]);
    cluster.status_once_healthy();
    cluster.copy_directory("n1", "copy");

    let place = read_context(&cluster, "n3/context.toml").without_credential();
    let identity = Identity::read(cluster.path("copy").as_ref()).unwrap().unwrap();
    let copy = DirectoryCopy { identity, place: place.clone() };
    // No revocation reaches the highest serial, so only the removal can end these.
    let (administrator, ann) = ((ADMINISTRATOR, u64::MAX), ("ann", serial_in(&long_token)));
    let recorded = [with_certificate_of(&place, &certificate), place.clone().token(long_token)];
    let signed_by_n1 = [
        with_certificate_of(&place, &read_context(&cluster, "copy/context.toml")),
        place.clone().token(short_token),
        copy.certificate(administrator),
        copy.token(administrator, HOUR, false),
        copy.token(administrator, MONTH, false),
        copy.token(ann, HOUR, false),
    ];
    let assert_all_work = |contexts: &[Context]| {
        for (index, context) in contexts.iter().enumerate() {
            publish_natively(context).unwrap();
            assert_eq!(publish_by_https(https, context), Some(200), "credential {index}");
        }
    };
    let assert_all_denied = |contexts: &[Context], cause| {
        for (index, context) in contexts.iter().enumerate() {
            assert_denied(context, cause);
            assert_eq!(publish_by_https(https, context), Some(401), "credential {index}");
        }
    };
    assert_all_work(&signed_by_n1);
    let watch = ["sub", "t", "--broker", "n2", "--context", &cluster.path("copy/context.toml")];
    let mut watcher =
        Process::start(tidings_command(cluster.home.path(), &watch)).wait_for_stderr("subscribed");

    cluster.run_line("cluster remove n1 --yes");
    cluster.running.remove("n1").unwrap().wait().succeeded();
    wait_for("the open connection to be closed", || watcher.child.try_wait().unwrap().is_some());
    watcher.wait().exited_with(4, "no longer a member");
    assert_all_denied(&signed_by_n1, "no longer a member");
    assert_all_denied(&[copy.token(ann, MONTH, false)], "");
    assert_all_denied(&[copy.certificate(ann), copy.token(ann, MONTH, true)], "no record");
    assert_all_work(&recorded);

    let mut revived = cluster.serve("copy", &[]);
    wait_for("the copy to stop", || revived.child.try_wait().unwrap().is_some());
    let output = revived.wait();
    assert!(output.stderr.contains("has been removed"), "{output:?}");
    assert_eq!(column(&cluster.status_once_healthy()["nodes"], "name"), ["n2", "n3"]);
}
