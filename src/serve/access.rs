//! Who may use which route. It is all decided from the request's head, before anything is read or woken.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, FORWARDED, ORIGIN, USER_AGENT};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, Uri};

use super::config::Config;
use super::rejection::Rejection;
use crate::telemetry::http::Peer;

const KEY_HEADER: &str = "x-api-key";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Right {
    /// To use the models, which wakes them.
    Use,
    /// To change them.
    Operate,
}

pub fn is_known_origin(origin: &HeaderValue, config: &Config) -> bool {
    let origin = origin.to_str().unwrap_or_default().to_lowercase();
    let is_loopback = |host: &str| {
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        host == "localhost" || address.is_ok_and(|address| address.is_loopback())
    };
    config.origins.iter().any(|known| known == "*" || *known == origin)
        || origin
            .parse::<Uri>()
            .is_ok_and(|uri| uri.scheme().is_some() && uri.host().is_some_and(is_loopback))
}

/// Over plain HTTP beyond loopback, a browser does not say which page has asked for an image or a script.
pub fn may_be_embedded(request: &Parts) -> bool {
    let is_browser = request.headers.get(USER_AGENT).is_some_and(|it| it.as_bytes().starts_with(b"Mozilla/"));
    let telling = [ORIGIN.as_str(), "sec-fetch-site", AUTHORIZATION.as_str(), KEY_HEADER];
    request.method == Method::GET
        && is_browser
        && !telling.iter().any(|name| request.headers.contains_key(*name))
}

/// An admin key is taken out of the request, so that no model sees it.
pub fn check(request: &mut Request, right: Right, config: &Config) -> Result<(), Rejection> {
    let headers = request.headers();
    // A browser names no origin for an image or a link.
    let is_foreign = match headers.get(ORIGIN) {
        Some(origin) => !is_known_origin(origin, config),
        None => headers.get("sec-fetch-site").is_some_and(|site| site == "cross-site" || site == "same-site"),
    };
    if is_foreign {
        return Err(Rejection::forbidden(
            "this page's origin is not on loopback; name it in serve's `origins`",
        ));
    }
    let bearer = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let bearer =
        bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.as_bytes());
    let given = Vec::from_iter(bearer.into_iter().chain(headers.get(KEY_HEADER).map(HeaderValue::as_bytes)));
    let has_one_of =
        |keys: &[blake3::Hash]| given.iter().any(|key| keys.contains(&blake3::hash(key.trim_ascii())));
    if has_one_of(&config.admin_keys) {
        request.headers_mut().remove(AUTHORIZATION);
        request.headers_mut().remove(KEY_HEADER);
        return Ok(());
    }
    if right == Right::Operate && !config.admin_keys.is_empty() {
        return Err(Rejection::unauthorized("this route needs an admin key, as `Authorization: Bearer KEY`"));
    }
    if !config.api_keys.is_empty() && !has_one_of(&config.api_keys) {
        return Err(Rejection::unauthorized("give a valid API key, as `Authorization: Bearer KEY`"));
    }
    // A gateway on this host makes any client look local.
    let is_relayed =
        [FORWARDED.as_str(), "x-forwarded-for", "x-real-ip"].iter().any(|name| headers.contains_key(*name));
    let is_local =
        request.extensions().get().is_some_and(|Peer(peer)| peer.ip().to_canonical().is_loopback());
    if right == Right::Operate && (is_relayed || !is_local) {
        return Err(Rejection::forbidden(
            "this route answers only on loopback; set `admin_keys` to use it from elsewhere",
        ));
    }
    Ok(())
}
