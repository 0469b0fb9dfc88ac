//! The rights that each control request needs. The request router checks them before anything else.

use tidings_protocol::access::{ADMINISTRATOR, Grant, Role};
use tidings_protocol::wire::{ControlRequest, Inspection, LinkId, Refusal, parse_interest};
use tidings_protocol::{Limits, Priority};

/// Checks that the client on `link`, which has `grant`, may make `request`.
pub fn check_permission(
    link: LinkId,
    request: &ControlRequest,
    grant: &Grant,
) -> Result<(), Refusal> {
    match request {
        // The gateway asks for the settings to resolve channels, and does not show them to its client.
        ControlRequest::Settings if link.is_of_gateway() => Ok(()),
        ControlRequest::Inspect(Inspection::OwnVitals) if grant.is_unrestricted => Ok(()),
        ControlRequest::Unknown(problem) => Err(Refusal::Refused(format!(
            "this node does not know that request ({problem}); upgrade every node, and run `tidings cluster finalize`"
        ))),
        // A credential of the built-in administrator would outlive the revocation of whoever asked for it.
        ControlRequest::Issue { user, .. }
            if user == ADMINISTRATOR && grant.user != ADMINISTRATOR =>
        {
            Err(Refusal::Denied(format!(
                "only {ADMINISTRATOR} itself may have a credential made for it"
            )))
        }
        ControlRequest::Inspect(Inspection::Client { .. })
        | ControlRequest::Grant { .. }
        | ControlRequest::Trace(_)
        | ControlRequest::GroupSample { .. }
        | ControlRequest::MqttSession { .. } => grant.require(Role::Administrator),
        ControlRequest::Inspect(_)
        | ControlRequest::Events { .. }
        | ControlRequest::Status
        | ControlRequest::Settings
        | ControlRequest::Publishers { .. }
        | ControlRequest::MqttSessions { .. }
        | ControlRequest::Groups { .. } => grant.require(Role::Monitor),
        ControlRequest::Configure(_)
        | ControlRequest::ChangeCluster(_)
        | ControlRequest::Invitations
        | ControlRequest::Authorities
        | ControlRequest::Backup(_)
        | ControlRequest::Now
        | ControlRequest::EndMqttSession { .. }
        | ControlRequest::Users { .. }
        | ControlRequest::Issue { .. } => grant.require(Role::Administrator),
        ControlRequest::Advertise(advert) => {
            grant.check_publisher(advert.publisher)?;
            let (patterns, _) = parse_interest(&advert.patterns, None, &Limits::CEILING)?;
            grant.check_advert(&patterns)
        }
        ControlRequest::Probe { topic } => grant.check_publish(topic, Priority::LOWEST),
        // A claim with holder 0 deletes the publisher's name.
        ControlRequest::Claim(claim) if claim.holder == 0 => grant.require(Role::Administrator),
        ControlRequest::Claim(claim) => grant.check_publisher(claim.publisher),
    }
}
