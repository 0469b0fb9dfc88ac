//! Turns the errors of TLS and QUIC into the reasons that users read. In each, "it" is the other end.

use std::net::SocketAddr;
use std::sync::{LazyLock, Mutex};

use quinn_proto::{ConnectionError, TransportErrorCode};
use rustls::{AlertDescription, CertificateError};
use tidings_protocol::LogLimiter;
use tidings_protocol::wire::Hello;

use crate::clock::Clock;

const UNKNOWN_AUTHORITY: &str =
    "is from another cluster, or from an authority that is not trusted here";
const EXPIRED: &str = "has expired, or the clock at one end is wrong";
const NO_COMMON_VERSION: &str = "it speaks no version of Tidings' protocol that this release knows";

/// Why a QUIC connection was lost.
pub fn quic_problem(error: &ConnectionError) -> String {
    let alert = |code: TransportErrorCode| {
        let number = u8::try_from(u64::from(code).checked_sub(0x100)?).ok()?;
        Some(AlertDescription::from(number))
    };
    // QUIC passes on only the text of a TLS error, whichever end found it.
    let other_problem = |text: &str| {
        let (_, problem) = text.split_once("error: \"")?;
        Some(problem.split('"').next()?.to_owned())
    };
    match error {
        ConnectionError::ApplicationClosed(close) => {
            String::from_utf8_lossy(&close.reason).into_owned()
        }
        ConnectionError::Reset => "it restarted or forgot the connection".to_owned(),
        ConnectionError::ConnectionClosed(close) => {
            match (other_problem(&String::from_utf8_lossy(&close.reason)), alert(close.error_code))
            {
                (Some(problem), _) => format!("{}our certificate {problem}", Hello::DENIED),
                (None, Some(alert)) => tls_problem(&rustls::Error::AlertReceived(alert)),
                (None, None) => error.to_string(),
            }
        }
        ConnectionError::TransportError(found) => match alert(found.code) {
            Some(AlertDescription::NoApplicationProtocol) => NO_COMMON_VERSION.to_owned(),
            Some(alert) => {
                match other_problem(&found.reason).or(alert_problem(alert).map(str::to_owned)) {
                    Some(problem) => format!("its certificate {problem}"),
                    None => found
                        .reason
                        .replace("invalid peer certificate", "its certificate is refused"),
                }
            }
            None => error.to_string(),
        },
        _ => error.to_string(),
    }
}

/// What an alert says of a certificate, if it says anything exact.
fn alert_problem(alert: AlertDescription) -> Option<&'static str> {
    match alert {
        AlertDescription::UnknownCA => Some(UNKNOWN_AUTHORITY),
        AlertDescription::CertificateExpired => Some(EXPIRED),
        AlertDescription::UnsupportedCertificate => {
            Some("is not meant for this use (see its extendedKeyUsage)")
        }
        _ => None,
    }
}

/// Why a TLS connection has failed.
pub fn tls_problem(error: &rustls::Error) -> String {
    use AlertDescription::{BadCertificate, CertificateUnknown, NoApplicationProtocol};
    match error {
        rustls::Error::NoApplicationProtocol
        | rustls::Error::AlertReceived(NoApplicationProtocol) => NO_COMMON_VERSION.to_owned(),
        rustls::Error::AlertReceived(BadCertificate | CertificateUnknown) => {
            format!("{}our certificate was refused, and the node's log says why", Hello::DENIED)
        }
        rustls::Error::AlertReceived(alert) => match alert_problem(*alert) {
            Some(problem) => format!("{}our certificate {problem}", Hello::DENIED),
            None => error.to_string(),
        },
        rustls::Error::InvalidCertificate(CertificateError::Other(problem)) => {
            format!("its certificate {}", problem.0)
        }
        rustls::Error::InvalidCertificate(problem) => match alert_problem(problem.clone().into()) {
            Some(problem) => format!("its certificate {problem}"),
            None => format!("its certificate is refused: {problem}"),
        },
        rustls::Error::InvalidMessage(_) => format!("it does not speak TLS ({error})"),
        _ => error.to_string(),
    }
}

/// Logs why the handshake of a connection from `from` has failed. A reason that an operator can act on is
/// a warning, at a bounded rate. Any other, such as that of a port scan or a health check, is for debugging.
pub fn log_refused_handshake(from: SocketAddr, reason: &str) {
    static LIMITER: LazyLock<Mutex<(Clock, LogLimiter)>> =
        LazyLock::new(|| Mutex::new((Clock::start(), LogLimiter::default())));
    let reason = reason.trim_start_matches(Hello::DENIED).replace(char::is_control, " ");
    if !["certificate", "version", "PROXY", "cluster"].iter().any(|word| reason.contains(word)) {
        tracing::debug!(%from, "a handshake failed: {reason}");
        return;
    }
    let (clock, limiter) = &mut *LIMITER.lock().expect("nothing panics under the lock");
    if let Some(left_out) = limiter.admit(clock.moment()) {
        tracing::warn!(%from, "a handshake failed: {reason}{left_out}");
    }
}
