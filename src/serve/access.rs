//! Who may use which route. It is all decided from the request's head, before anything is read or woken.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::header::{AUTHORIZATION, FORWARDED, ORIGIN, USER_AGENT};
use axum::http::{HeaderValue, Method, Uri};

use super::config::Config;
use super::rejection::Rejection;
use crate::telemetry::http::Peer;

const KEY_HEADER: &str = "x-api-key";
/// The paths, with all below them, at which vLLM, SGLang and llama.cpp only infer or tell. Any other may change the
/// model for all its clients, as `/update_weights_from_disk` does.
const USING: &str = "/api/chat /api/generate /api/show /api/tags /apply-template /chat /classify /completion \
    /completions /detokenize /docs /embedding /embeddings /encode /generate /get_model_info /inference /infill \
    /invocations /load /model_info /openapi.json /pooling /redoc /rerank /reranking /responses /score /tokenize \
    /tokenizer_info /v1 /v2 /version";
/// The same, but only for a `GET`.
const TELLING: [&str; 2] = ["/models", "/props"];
pub const STATUS: &str = "/cuwake/status";

/// A request extension: a page of any origin may have sent it, so it must wake nothing.
#[derive(Clone, Copy)]
pub struct MayBeForeign;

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

/// It goes by the decoded path, as the servers do.
fn only_uses(request: &Request) -> bool {
    let path = percent_encoding::percent_decode_str(request.uri().path()).decode_utf8_lossy();
    let is_below =
        |known| path.strip_prefix(known).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
    let is_listed = path == "/"
        || USING.split(' ').any(is_below)
        || (request.method() == Method::GET && TELLING.contains(&&*path));
    let may_change = !path.starts_with("/v1/models/") && path.contains("lora_adapter");
    path == STATUS || (is_listed && !may_change && !path.contains(".."))
}

/// Over plain HTTP beyond loopback, a browser does not say which page has asked for an image or a script. Nor does it
/// for a page whose own host name has been made to lead here.
fn hides_its_page(request: &Request) -> bool {
    let headers = request.headers();
    [Method::GET, Method::HEAD].contains(request.method())
        && headers.get(USER_AGENT).is_some_and(|it| it.as_bytes().starts_with(b"Mozilla/"))
        && !headers.contains_key(ORIGIN)
        && !headers.contains_key("sec-fetch-site")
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
    let given =
        [(AUTHORIZATION.as_str(), bearer), (KEY_HEADER, headers.get(KEY_HEADER).map(HeaderValue::as_bytes))];
    let holding_one_of = |keys: &[blake3::Hash]| {
        let is_one = |key: &[u8]| keys.contains(&blake3::hash(key.trim_ascii()));
        Vec::from_iter(given.iter().filter(|(_, key)| key.is_some_and(is_one)).map(|(header, _)| *header))
    };
    let (with_admin_key, has_api_key) =
        (holding_one_of(&config.admin_keys), !holding_one_of(&config.api_keys).is_empty());
    if !with_admin_key.is_empty() {
        with_admin_key.into_iter().for_each(|header| _ = request.headers_mut().remove(header));
        return Ok(());
    }
    let (has_keys, may_be_foreign) = (
        !config.admin_keys.is_empty() || !config.api_keys.is_empty(),
        !has_api_key && hides_its_page(request),
    );
    let operates = right == Right::Operate || ((has_keys || may_be_foreign) && !only_uses(request));
    if operates && !config.admin_keys.is_empty() {
        return Err(Rejection::unauthorized("this route needs an admin key, as `Authorization: Bearer KEY`"));
    }
    if !config.api_keys.is_empty() && !has_api_key {
        return Err(Rejection::unauthorized("give a valid API key, as `Authorization: Bearer KEY`"));
    }
    if operates && may_be_foreign {
        return Err(Rejection::forbidden(
            "a browser needs a key for this route, unless it names its page's origin",
        ));
    }
    // A gateway on this host makes any client look local.
    let is_relayed =
        [FORWARDED.as_str(), "x-forwarded-for", "x-real-ip"].iter().any(|name| headers.contains_key(*name));
    let is_local =
        request.extensions().get().is_some_and(|Peer(peer)| peer.ip().to_canonical().is_loopback());
    if operates && (is_relayed || !is_local) {
        return Err(Rejection::forbidden(
            "this route answers only on loopback; set `admin_keys` to use it from elsewhere",
        ));
    }
    if may_be_foreign {
        request.extensions_mut().insert(MayBeForeign);
    }
    Ok(())
}
