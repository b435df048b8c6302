//! The types of serve's settings. Each parses the same text from the file and from a flag.

use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

use crate::abi::settings::{self, Engine};
use crate::abi::units::{parse_duration, parse_size};
use crate::store::{Store, manifest};
use crate::telemetry::http::parse_address;

/// The keys whose values need no quotes, as in `idle = 5m`.
const QUANTITIES: [&str; 10] = [
    "health_timeout",
    "listen",
    "idle",
    "min_stay",
    "host_memory",
    "max_wait",
    "max_body",
    "pool",
    "start_timeout",
    "gpu_memory",
];

/// Quotes the unquoted values, so that the text is valid TOML with the same line numbers. An error starts with a
/// colon, so that the caller can put the file's name before it.
pub fn tidy(bytes: &[u8]) -> Result<String, String> {
    let text = str::from_utf8(bytes).map_err(|error| {
        let line = 1 + bytes[..error.valid_up_to()].iter().filter(|byte| **byte == b'\n').count();
        format!(":{line}: this is not UTF-8; save the file in that encoding")
    })?;
    let quote = |line: &str| {
        let (key, value) = line.split_once('=').filter(|(key, _)| QUANTITIES.contains(&key.trim()))?;
        let value = value.split('#').next()?.trim();
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || " .:".contains(letter);
        (!value.is_empty() && value.chars().all(is_plain)).then(|| format!("{key}= \"{value}\""))
    };
    let text = text.trim_start_matches('\u{feff}');
    let tokens: Vec<_> = toml_parser::Source::new(text).lex().map(|token| token.span().start()).collect();
    let (mut strict, mut start, mut is_in_command) = (String::new(), 0, false);
    for (line, whole) in text.lines().zip(text.split_inclusive('\n')) {
        // A line that does not start at a token is inside a multi-line string.
        let changed = if tokens.binary_search(&start).is_ok() {
            let opens =
                |(key, value): (&str, &str)| key.trim() == "command" && value.trim().starts_with("\"\"\"");
            is_in_command = line.split_once('=').is_some_and(opens);
            quote(line)
        } else {
            is_in_command.then(|| without_comment(line)).flatten()
        };
        strict.extend([changed.as_deref().unwrap_or(line), "\n"]);
        start += whole.len();
    }
    Ok(strict)
}

/// For a line of a command. TOML joins one that ends in a backslash to the next, which its comment would then swallow.
fn without_comment(line: &str) -> Option<String> {
    let line = line.trim_end().strip_suffix('\\')?;
    let starts_a_word = |at: &usize| line[..*at].chars().next_back().is_none_or(char::is_whitespace);
    let at = line.match_indices('#').map(|(at, _)| at).find(starts_a_word)?;
    shlex::split(&line[..at]).map(|_| format!("{}\\", &line[..at]))
}

/// shlex makes an empty word of a backslash that joins two lines between words. A second split, without those, tells which
/// empty words are meant.
fn split_words(text: &str) -> Option<Vec<String>> {
    let mut filled = shlex::split(text)?.into_iter().filter(|word| !word.is_empty());
    let outline = shlex::split(&text.replace(" \\\n", " \n"))?;
    outline.into_iter().map(|word| if word.is_empty() { Some(word) } else { filled.next() }).collect()
}

/// Parses a TOML string. A number or a boolean is converted to a string first.
struct Scalar<T>(fn(&str) -> Result<T, String>);

impl<T> Visitor<'_> for Scalar<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<T, E> {
        self.0(text).map_err(E::custom)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&format!("{number:?}"))
    }

    fn visit_bool<E: Error>(self, truth: bool) -> Result<T, E> {
        self.visit_str(&truth.to_string())
    }
}

macro_rules! typed {
    ($($name:ident($value:ty) = $parse:expr;)+) => {$(
        #[derive(Clone)]
        pub struct $name(pub $value);

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let parse: fn(&str) -> Result<$value, String> = $parse;
                parse(text).map(Self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                from.deserialize_any(Scalar(Self::from_str))
            }
        }
    )+};
}

typed! {
    Text(String) = |text| Ok(text.to_owned());
    Address(SocketAddr) = parse_address;
    Size(u64) = parse_size;
    Time(Duration) = parse_duration;
    SizeLimit(u64) = |text| not_zero(parse_size(text)?);
    TimeLimit(Duration) = |text| not_zero(parse_duration(text)?);
    Idle(Option<Duration>) = parse_idle;
    Name(String) = settings::parse_name;
    SnapshotName(String) = manifest::parse_name;
    EngineName(String) = |text| Engine::parse(text).map(|engine| engine.word().to_owned());
    PoolSize(String) = |text| (if text == "auto" { Ok(0) } else { parse_size(text) }).map(|_| text.to_owned());
    Location(String) = |text| Store::chosen(Some(text)).map(|store| store.location).map_err(|error| format!("{error:#}"));
    Health(String) = parse_path;
    Port(u16) = |text| text.trim().parse().ok().filter(|port| *port > 0).ok_or("expected a port, from 1 to 65535".into());
    Count(usize) = |text| text.trim().parse().ok().filter(|count| *count > 0).ok_or("expected a number from 1 up".into());
    Priority(i32) = |text| text.trim().parse().map_err(|_| "expected a whole number".into());
    GpuIndex(u32) = |text| text.trim().parse().map_err(|_| "expected a GPU's number, as nvidia-smi shows it".into());
    Switch(bool) = |text| text.trim().to_lowercase().parse().map_err(|_| "expected true or false".into());
    Url(String) = parse_url;
    Origin(String) = parse_origin;
    Key(blake3::Hash) = parse_key;
}

fn not_zero<T: Default + PartialEq>(limit: T) -> Result<T, String> {
    if limit == T::default() {
        Err("0 would let nothing through; for no limit, give a large one".to_owned())
    } else {
        Ok(limit)
    }
}

fn parse_idle(text: &str) -> Result<Option<Duration>, String> {
    match text.trim().eq_ignore_ascii_case("never") {
        true => Ok(None),
        false => parse_duration(text).map(Some).map_err(|why| format!("{why}, or never")),
    }
}

fn parse_path(text: &str) -> Result<String, String> {
    let is_path = text.starts_with('/') && text.parse::<hyper::Uri>().is_ok();
    is_path.then(|| text.to_owned()).ok_or_else(|| "expected a path such as /health".to_owned())
}

/// Returns its host and port.
fn parse_url(text: &str) -> Result<String, String> {
    let url = text.trim().parse::<hyper::Uri>().ok();
    let url =
        url.filter(|url| url.scheme_str() == Some("http") && ["/", "/v1", "/v1/"].contains(&url.path()));
    let authority = url.and_then(|url| Some(url.authority()?.to_string())).filter(|it| !it.contains('@'));
    authority.ok_or_else(|| "expected http://HOST:PORT; there is no TLS to a model".to_owned())
}

fn parse_origin(text: &str) -> Result<String, String> {
    let origin = text.trim().trim_end_matches('/').to_lowercase();
    let is_origin =
        origin.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains(['/', '*']));
    let expected = || "expected an origin such as https://chat.example.com, or *".to_owned();
    (is_origin || origin == "*").then_some(origin).ok_or_else(expected)
}

/// Only its hash is kept, which compares in constant time.
fn parse_key(text: &str) -> Result<blake3::Hash, String> {
    let is_key = !text.trim().is_empty() && text.trim().bytes().all(|byte| byte.is_ascii_graphic());
    is_key
        .then(|| blake3::hash(text.trim().as_bytes()))
        .ok_or_else(|| "a key is ASCII with no space".to_owned())
}

/// A list, or one value in its place.
#[derive(Clone)]
pub struct List<T>(pub Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let items = match toml::Value::deserialize(from)? {
            toml::Value::Array(items) => items,
            one => vec![one],
        };
        let items = items
            .into_iter()
            .map(|item| T::deserialize(item).map_err(|error| Error::custom(error.message())));
        items.collect::<Result<_, _>>().map(Self)
    }
}

/// A list, or a string that is split as a shell would, with nothing expanded.
#[derive(Clone)]
pub struct Words(pub Vec<String>);

impl<'de> Deserialize<'de> for Words {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Words(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Words {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string or a list of strings")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        split_words(text).map(Self).ok_or_else(|| E::custom("a quote in this command is never closed"))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut words: A) -> Result<Self, A::Error> {
        while let Some(Text(word)) = words.next_element()? {
            self.0.push(word);
        }
        Ok(self)
    }
}
