//! Users, their rights and their credentials. Each change returns once the coordinator has
//! committed it, and applies to connections that are already open.

use std::time::Duration;

use tidings_auth::{UserKey, password};
use tidings_client_core::{client_closed, unexpected_response};
use tidings_protocol::access::{Effect, UserChange};
use tidings_protocol::wire::{ClusterChange, ControlRequest, ControlResponse};
use tidings_protocol::{NODE_ADMINISTRATOR_PREFIX, Setting, Timestamp};

use crate::{Client, Context, Error, Quota, Rights, Role, User};

/// Hashes a password on a blocking thread, since that is slow. Only the hash leaves this process.
async fn hash_password(password: Option<&str>) -> Result<Option<String>, Error> {
    let password = password.map(str::to_owned);
    let hashed =
        tokio::task::spawn_blocking(move || password.as_deref().map(password::hash).transpose());
    hashed.await.map_err(|_| client_closed())?.map_err(Error::Invalid)
}

impl Client {
    async fn change_user(&self, user: &str, change: UserChange) -> Result<(), Error> {
        self.configure(Setting::User(user.to_owned(), change)).await
    }

    /// Adds a user, who may do nothing yet but what its role and the rights of `*` allow.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.add_user("ann", Role::Client, Some("a long secret")).await?;
    /// # Ok(()) }
    /// ```
    pub async fn add_user(
        &self,
        user: &str,
        role: Role,
        password: Option<&str>,
    ) -> Result<(), Error> {
        let serial = tidings_auth::random() as u64;
        let password_hash = hash_password(password).await?;
        self.change_user(user, UserChange::Add { serial, role, password_hash }).await
    }

    /// Replaces or removes a password. Connections that signed in with the old one are closed.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.set_password("ann", None).await?;
    /// # Ok(()) }
    /// ```
    pub async fn set_password(&self, user: &str, password: Option<&str>) -> Result<(), Error> {
        self.change_user(user, UserChange::PasswordHash(hash_password(password).await?)).await
    }

    /// Gives rights to a user, or with `*` to every user.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.allow("*", Rights::default().publish("sensors/{user}/#")).await?;
    /// # Ok(()) }
    /// ```
    pub async fn allow(&self, user: &str, rights: Rights) -> Result<(), Error> {
        self.change_user(user, UserChange::Rights(Effect::Allow, rights)).await
    }

    /// Closes topics to a user, or with `*` to every user, whatever is allowed.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.deny("ann", Rights::default().subscribe("quakes/secret/#")).await?;
    /// # Ok(()) }
    /// ```
    pub async fn deny(&self, user: &str, rights: Rights) -> Result<(), Error> {
        self.change_user(user, UserChange::Rights(Effect::Deny, rights)).await
    }

    /// Takes back rights that were allowed or denied. Each must be written exactly as it was then.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.unset_rights("ann", Rights::default().subscribe("quakes/secret/#")).await?;
    /// # Ok(()) }
    /// ```
    pub async fn unset_rights(&self, user: &str, rights: Rights) -> Result<(), Error> {
        self.change_user(user, UserChange::Rights(Effect::Unset, rights)).await
    }

    /// Sets or lifts limits of a user, or with `*` those of users that have none of their own.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.limit_user("ann", [Quota::Rate(Some(1000))]).await?;
    /// # Ok(()) }
    /// ```
    pub async fn limit_user(
        &self,
        user: &str,
        quotas: impl IntoIterator<Item = Quota>,
    ) -> Result<(), Error> {
        self.change_user(user, UserChange::Quotas(quotas.into_iter().collect())).await
    }

    /// Removes a user and closes its connections. None of its credentials counts again, even for a
    /// new user of the same name. The name `administrator:NODE` voids what that node has issued to the
    /// built-in administrator.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// client.revoke_user("ann").await?;
    /// # Ok(()) }
    /// ```
    pub async fn revoke_user(&self, user: &str) -> Result<(), Error> {
        let Some(node) = user.strip_prefix(NODE_ADMINISTRATOR_PREFIX) else {
            return self.change_user(user, UserChange::Revoke(Timestamp::START)).await;
        };
        let change = ClusterChange::RevokeAdministrator(node.to_owned());
        match self.request(ControlRequest::ChangeCluster(change)).await {
            // A client that revokes its own credential loses its connection before the response.
            Err(Error::Denied(reason)) if reason.starts_with(&format!("{user} ")) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// The users, by name.
    ///
    /// ```no_run
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let names = client.users().await?.into_iter().map(|user| user.name);
    /// # Ok(()) }
    /// ```
    pub async fn users(&self) -> Result<Vec<User>, Error> {
        let mut all = Vec::new();
        let mut next = Some(String::new());
        while let Some(from) = next {
            let ControlResponse::Users(users, more) =
                self.request(ControlRequest::Users { from }).await?
            else {
                return Err(unexpected_response());
            };
            all.extend(users);
            next = more;
        }
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// Has the cluster sign a certificate for `public_key`, or with `None` a token.
    async fn issue_credential(
        &self,
        user: &str,
        lasts: Duration,
        public_key: Option<Vec<u8>>,
        rights: Option<Box<Rights>>,
    ) -> Result<String, Error> {
        let user = user.to_owned();
        match self
            .request(ControlRequest::Issue { user, valid_for: lasts, public_key, rights })
            .await?
        {
            ControlResponse::Credential(text) => Ok(text),
            _ => Err(unexpected_response()),
        }
    }

    /// Makes a signed token (a JWT) for a user.
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let token = client.issue_token("ann", Duration::from_secs(900)).await?;
    /// let ann = Client::connect(client.context_for("ann").token(token)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn issue_token(&self, user: &str, lasts: Duration) -> Result<String, Error> {
        self.issue_credential(user, lasts, None, None).await
    }

    /// Makes a token that allows only what both `rights` and the user's rights allow, whenever it is used.
    /// It cannot administer or monitor, and it owns its subscriptions, sessions and schedules apart from
    /// the user, together with the user's other tokens that have the same rights.
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let rights = Rights::default().subscribe("orders/42/#");
    /// let token = client.scoped_token("web", Duration::from_secs(900), rights).await?;
    /// # Ok(()) }
    /// ```
    pub async fn scoped_token(
        &self,
        user: &str,
        lasts: Duration,
        rights: Rights,
    ) -> Result<String, Error> {
        self.issue_credential(user, lasts, None, Some(rights.into())).await
    }

    /// Makes a context with a new key and a certificate for a user. The key is made here, and is
    /// not sent.
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # use tidings_client::*; async fn example(client: Client) -> Result<(), Error> {
    /// let context = client.issue_certificate("ann", Duration::from_secs(86_400)).await?;
    /// let ann = Client::connect(context).await?;
    /// # Ok(()) }
    /// ```
    pub async fn issue_certificate(&self, user: &str, lasts: Duration) -> Result<Context, Error> {
        let UserKey { public_der, private_pem } = UserKey::generate();
        let certificate = self.issue_credential(user, lasts, Some(public_der), None).await?;
        Ok(self.context_for(user).with_certificate(certificate, private_pem))
    }
}
