//! Reads the operator's own certificates and keys.

use std::path::Path;

use tidings_auth::Credential;

use crate::data_dir::{Error, KeyFiles};

/// The contents of the files in [`KeyFiles`]. Each is `None` if the operator has not named such a file.
#[derive(Clone, PartialEq)]
pub struct KeyTexts {
    /// The node's certificate, with its key and its authority.
    pub node: Option<Credential>,
    /// The certificate of the MQTT and HTTP listeners, with its key.
    pub served: Option<Credential>,
    pub client_authority: Option<String>,
    pub token_keys: Option<String>,
}

impl KeyTexts {
    pub fn read(files: &KeyFiles) -> Result<Self, Error> {
        let read = |path: &Path| tidings_auth::read_text(path).map_err(Error::at(path));
        let credential = |certificate, key, authority| -> Result<_, Error> {
            Ok(Credential { authority, certificate: read(certificate)?, key: read(key)? })
        };
        let node = files
            .node
            .as_ref()
            .map(|node| credential(&node.certificate, &node.key, read(&node.authority)?));
        let served = files
            .served
            .as_ref()
            .map(|(certificate, key)| credential(certificate, key, String::new()));
        Ok(Self {
            node: node.transpose()?,
            served: served.transpose()?,
            client_authority: files.client_authority.as_deref().map(read).transpose()?,
            token_keys: files.tokens.as_ref().map(|(keys, ..)| read(keys)).transpose()?,
        })
    }
}
