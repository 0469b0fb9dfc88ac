//! Serves the dashboard's files, which are built into the binary. They hold no data, so they need no sign-in.

use axum::Router;
use axum::http::header;
use axum::routing::get;

/// The page can load and reach only its own node, and cannot turn text into markup.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! file {
    ($path:literal, $name:literal, $media_type:literal) => {
        ($path, $media_type, include_str!(concat!("../../dashboard/", $name)))
    };
}

/// The URL path, media type and content of each file.
const FILES: [(&str, &str, &str); 13] = [
    file!("/", "index.html", "text/html; charset=utf-8"),
    file!("/dashboard/style.css", "style.css", "text/css"),
    file!("/dashboard/icon.svg", "icon.svg", "image/svg+xml"),
    file!("/dashboard/main.js", "main.js", "text/javascript"),
    file!("/dashboard/page.js", "page.js", "text/javascript"),
    file!("/dashboard/auth.js", "auth.js", "text/javascript"),
    file!("/dashboard/cluster.js", "cluster.js", "text/javascript"),
    file!("/dashboard/graphs.js", "graphs.js", "text/javascript"),
    file!("/dashboard/layers.js", "layers.js", "text/javascript"),
    file!("/dashboard/indexes.js", "indexes.js", "text/javascript"),
    file!("/dashboard/listings.js", "listings.js", "text/javascript"),
    file!("/dashboard/plots.js", "plots.js", "text/javascript"),
    file!("/dashboard/trial.js", "trial.js", "text/javascript"),
];

/// A `GET` route for each file.
pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let mut routes = Router::new();
    for (path, media_type, text) in FILES {
        let headers = [
            (header::CONTENT_TYPE, media_type),
            (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
            (header::REFERRER_POLICY, "no-referrer"),
        ];
        routes = routes.route(path, get(async move || (headers, text)));
    }
    routes
}
