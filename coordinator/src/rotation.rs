//! The steps by which a cluster's certificate authority is replaced. Each changes the cluster map, or says
//! why it cannot, and each may be repeated.

use tidings_protocol::{
    Authorities, AuthorityId, ClusterMap, CurrentAuthority, IssuingAuthority, MemberState,
};

const NO_ROTATION: &str = "no such rotation is under way";

/// Has the cluster trust `next` beside its current authority.
pub fn begin(map: &mut ClusterMap, next: &IssuingAuthority) -> Result<(), String> {
    if map.authorities.newest_id() == Some(next.id()) {
        return Ok(());
    }
    if map.authorities.current == CurrentAuthority::External {
        return Err("the nodes have certificates of your own; change the files of --node-certificate and --node-authority instead".into());
    }
    if map.authorities.next.is_some() {
        return Err("a rotation is under way; finish or cancel that first".into());
    }
    // Every member is given the new issuing key, and a member with no key of its own could be anyone who
    // holds the old root.
    for member in &map.members {
        if member.state == MemberState::Leaving {
            return Err(format!("{} is being removed; wait until it has gone", member.name));
        }
        if member.key.is_none() {
            return Err(format!(
                "{} has not run since the upgrade; start it or remove it",
                member.name
            ));
        }
    }
    map.authorities.next = Some(next.clone());
    Ok(())
}

/// Makes the next authority the only one.
pub fn finish(map: &mut ClusterMap, id: AuthorityId) -> Result<(), String> {
    if map.authorities.current_id() != Some(id) {
        let next = map.authorities.next.take_if(|next| next.id() == id).ok_or(NO_ROTATION)?;
        map.authorities = Authorities::only(CurrentAuthority::Issuing(next));
    }
    Ok(())
}

/// Drops the next authority.
pub fn cancel(map: &mut ClusterMap, id: AuthorityId) -> Result<(), String> {
    if map.authorities.current_id() == Some(id) {
        return Err("that rotation has been finished".into());
    }
    map.authorities.next.take_if(|next| next.id() == id);
    Ok(())
}
