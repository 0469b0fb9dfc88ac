//! Reads the certificate authority that an operator supplies, for `init`, `restore` and `rotate-authority`.

use std::path::Path;
use std::time::SystemTime;

use tidings_auth::{Root, certificate_digest};
use tidings_protocol::AuthorityKeys;

use crate::failure::{Failure, Outcome};

/// Reads a PEM file. A failure names the file.
pub fn read_pem(path: &Path) -> Outcome<String> {
    tidings_auth::read_text(path).map_err(|error| Failure::invalid(error).at(path.display()))
}

/// Reads the operator's root, and checks that it can certify an issuing key. The two paths may be those
/// of one file.
pub fn read_root(certificate: &Path, key: &Path) -> Outcome<Root> {
    // The certificate is stored on every node and sent to clients, so no key may come along with it.
    let read = |path: &Path, label: &str| {
        let text = String::from_iter(pem_blocks(&read_pem(path)?, label));
        if text.is_empty() {
            let problem = format!("it holds no {} in PEM", label.to_lowercase());
            return Err(Failure::invalid(problem).at(path.display()));
        }
        Ok(text)
    };
    let keys = AuthorityKeys {
        certificate: read(certificate, "CERTIFICATE")?,
        key: read(key, "PRIVATE KEY")?,
    };
    Root::adopt(&keys, SystemTime::now().into()).map_err(Failure::invalid)
}

/// Whether the first certificate in `pem` is one of `roots`.
pub fn is_among(pem: &str, roots: &str) -> bool {
    let Ok(wanted) = certificate_digest(pem) else { return false };
    pem_blocks(roots, "CERTIFICATE").any(|root| certificate_digest(&root).ok() == Some(wanted))
}

/// The blocks of a PEM text whose label ends with `label`.
fn pem_blocks(text: &str, label: &str) -> impl Iterator<Item = String> {
    text.split("-----BEGIN ").skip(1).filter_map(move |block| {
        let (own_label, rest) = block.split_once("-----")?;
        let (body, _) = rest.split_once("-----END ")?;
        own_label
            .ends_with(label)
            .then(|| format!("-----BEGIN {own_label}-----{body}-----END {own_label}-----\n"))
    })
}

#[cfg(test)]
mod tests {
    use tidings_protocol::ClusterId;

    use super::*;

    #[test]
    fn a_file_that_serves_both_flags_keeps_its_key_out_of_the_root() {
        let now = SystemTime::now().into();
        let pem = Root::generate(ClusterId(1), now).to_pem();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &pem).unwrap();
        let root = read_root(file.path(), file.path()).unwrap();
        let stored = root.certify_issuing_key(ClusterId(1), now).root;
        assert!(!stored.contains("PRIVATE KEY"));
        assert!(is_among(&pem, &stored));
        assert!(!is_among(&Root::generate(ClusterId(1), now).to_pem(), &stored));
    }
}
