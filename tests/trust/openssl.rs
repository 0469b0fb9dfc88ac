//! An operator's own certificates, made by the `openssl` command.

use std::fs;
use std::process::Command;

use tempfile::TempDir;

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
const AUTHORITY: &str = "-addext basicConstraints=critical,CA:TRUE -addext keyUsage=keyCertSign";

/// A folder that has `NAME.pem` and `NAME.key` for each certificate.
pub struct Pki(TempDir);

impl Pki {
    /// Starts with the authorities `root` and `root-intermediate`. Nodes are to trust `root`.
    pub fn new() -> Self {
        let pki = Self(TempDir::new().unwrap());
        pki.add_authority("root");
        pki.trust(&["root"]);
        pki
    }

    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).to_str().unwrap().to_owned()
    }

    /// The certificate `name`, in PEM.
    pub fn certificate(&self, name: &str) -> String {
        fs::read_to_string(self.path(&format!("{name}.pem"))).unwrap()
    }

    fn make_certificate(&self, name: &str, flags: &str) {
        let line = format!("req -x509 -config /dev/null -subj /CN={name} -out {name}.pem {flags}");
        let output = Command::new("openssl").args(line.split(' ')).current_dir(&self.0).output();
        let output = output.expect("the openssl command is needed");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    fn issue(&self, name: &str, issuer: &str, extensions: &str) {
        let signer = format!("-CA {issuer}.pem -CAkey {issuer}.key");
        self.make_certificate(name, &format!("{NEW_KEY} -keyout {name}.key {signer} {extensions}"));
    }

    /// Makes the root `name`, and `NAME-intermediate` under it.
    pub fn add_authority(&self, name: &str) {
        self.make_certificate(name, &format!("{NEW_KEY} -keyout {name}.key {AUTHORITY}"));
        self.issue(&format!("{name}-intermediate"), name, AUTHORITY);
    }

    /// Gives a root a new certificate for the same key, which lasts longer.
    pub fn renew_root(&self, name: &str) {
        self.make_certificate(name, &format!("-key {name}.key -days 900 {AUTHORITY}"));
    }

    /// Writes these roots to the file that nodes have as `--node-authority`.
    pub fn trust(&self, roots: &[&str]) {
        let bundle = String::from_iter(roots.iter().map(|root| self.certificate(root)));
        fs::write(self.path("trusted.pem"), bundle).unwrap();
    }

    /// Gives a node a new key, and a chain through the intermediate of `root`. `host` is a subjectAltName.
    pub fn certify_node(&self, node: &str, root: &str, host: &str) {
        let intermediate = format!("{root}-intermediate");
        let extensions =
            format!("-addext subjectAltName={host} -addext extendedKeyUsage=serverAuth");
        self.issue(node, &intermediate, &extensions);
        let chain = self.certificate(node) + &self.certificate(&intermediate);
        fs::write(self.path(&format!("{node}.chain")), chain).unwrap();
    }

    /// The flags with which a node uses its files.
    pub fn node_flags(&self, node: &str) -> Vec<String> {
        vec![
            format!("--node-certificate={}", self.path(&format!("{node}.chain"))),
            format!("--node-key={}", self.path(&format!("{node}.key"))),
            format!("--node-authority={}", self.path("trusted.pem")),
        ]
    }

    /// The flags that found a cluster under `root`.
    pub fn founding_flags(&self) -> Vec<String> {
        vec![
            format!("--authority-certificate={}", self.path("root.pem")),
            format!("--authority-key={}", self.path("root.key")),
        ]
    }
}
