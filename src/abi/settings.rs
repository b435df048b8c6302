//! The `CUWAKE_*` variables. The shim warns about a bad value and takes the default; `cuwake run` refuses it.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use super::units::{parse_duration, parse_size};

pub const MAX_THREADS: usize = 64;
pub const MAX_NAME: usize = 63;
/// Leaves room for a socket's name in `sockaddr_un`'s 108 bytes.
const MAX_RUNTIME_DIR: usize = 80;
const SHORTEST_IDLE: Duration = Duration::from_millis(100);

/// The command sets this in its own environment, so that a shim preloaded into it ignores its use of NVML.
pub const COMMAND_PID: &str = "_CUWAKE_COMMAND_PID";

pub const VARIABLES: [&str; 11] = [
    "CUWAKE_NAME",
    "CUWAKE_ENGINE",
    "CUWAKE_IDLE",
    "CUWAKE_POOL",
    "CUWAKE_PAGES",
    "CUWAKE_AFTER_RESTORE",
    "CUWAKE_THREADS",
    "CUWAKE_COPY",
    "CUWAKE_CACHE",
    "CUWAKE_RUNTIME_DIR",
    "CUWAKE_LOG",
];

/// An enum that is read from and shown as one of a few words.
macro_rules! choice {
    ($name:ident { $($(#[$attribute:meta])* $variant:ident = $word:literal),+ }) => {
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name { $($(#[$attribute])* $variant),+ }

        impl $name {
            pub fn word(self) -> &'static str {
                match self { $(Self::$variant => $word),+ }
            }

            pub fn parse(text: &str) -> Result<Self, String> {
                [$(Self::$variant),+]
                    .into_iter()
                    .find(|choice| choice.word().eq_ignore_ascii_case(text))
                    .ok_or_else(|| format!("expected one of {}", [$($word),+].join(", ")))
            }
        }
    };
}

choice!(Engine { #[default] Staged = "staged", Direct = "direct", Off = "off" });
choice!(Pages { #[default] Auto = "auto", Hugetlb = "hugetlb", Thp = "thp", Small = "small" });
choice!(AfterRestore { #[default] Keep = "keep", Release = "release" });
choice!(CopyKernel { #[default] Auto = "auto", Avx512 = "avx512", Avx2 = "avx2", Portable = "portable" });
choice!(CacheHint { #[default] Auto = "auto", Demote = "demote", Flush = "flush", Keep = "keep" });
choice!(LogLevel { Off = "off", Error = "error", #[default] Warn = "warn", Info = "info", Debug = "debug" });

impl CopyKernel {
    pub fn runs_here(self) -> bool {
        match self {
            Self::Auto | Self::Portable => true,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => is_x86_feature_detected!("avx512f"),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => is_x86_feature_detected!("avx2"),
            #[cfg(not(target_arch = "x86_64"))]
            _ => false,
        }
    }
}

impl CacheHint {
    pub fn runs_here(self) -> bool {
        match self {
            Self::Auto | Self::Keep => true,
            #[cfg(target_arch = "x86_64")]
            Self::Demote => extended_features().ecx & 1 << 25 != 0,
            #[cfg(target_arch = "x86_64")]
            Self::Flush => extended_features().ebx & 1 << 23 != 0,
            #[cfg(not(target_arch = "x86_64"))]
            _ => false,
        }
    }
}

/// CPUID leaf 7, for two flags that `is_x86_feature_detected!` does not know.
#[cfg(target_arch = "x86_64")]
fn extended_features() -> std::arch::x86_64::CpuidResult {
    use std::arch::x86_64::{__cpuid_count, CpuidResult};
    if __cpuid_count(0, 0).eax >= 7 {
        __cpuid_count(7, 0)
    } else {
        CpuidResult { eax: 0, ebx: 0, ecx: 0, edx: 0 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub name: Option<String>,
    pub engine: Engine,
    /// After this long without work the process leaves the GPU.
    pub idle: Option<Duration>,
    /// Bytes to preallocate; 0 is `auto`.
    pub pool: u64,
    pub pages: Pages,
    pub after_restore: AfterRestore,
    /// Threads that share a copy, the driver's own included; `None` is `auto`.
    pub threads: Option<usize>,
    pub copy: CopyKernel,
    pub cache: CacheHint,
    pub runtime_dir: Option<PathBuf>,
    pub log: LogLevel,
}

#[derive(Debug, PartialEq, Eq)]
pub struct BadValue {
    pub variable: &'static str,
    value: OsString,
    reason: String,
}

impl fmt::Display for BadValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={:?}: {}", self.variable, self.value, self.reason)
    }
}

impl Settings {
    pub fn from_env() -> (Self, Vec<BadValue>) {
        Self::read(|variable| std::env::var_os(variable))
    }

    /// An empty value counts as unset, and a bad one leaves the default.
    pub fn read(lookup: impl Fn(&str) -> Option<OsString>) -> (Self, Vec<BadValue>) {
        let mut settings = Self::default();
        let (mut bad, has_engine) = (
            Vec::new(),
            lookup("CUWAKE_ENGINE").is_some_and(|it| !it.as_encoded_bytes().trim_ascii().is_empty()),
        );
        for variable in VARIABLES {
            let Some(value) = lookup(variable) else { continue };
            let result = match value.to_str().map(str::trim) {
                Some("") => Ok(()),
                Some(text) => settings.set(variable, text, has_engine),
                None => Err("expected UTF-8 text".to_owned()),
            };
            if let Err(reason) = result {
                bad.push(BadValue { variable, value, reason });
            }
        }
        (settings, bad)
    }

    fn set(&mut self, variable: &str, text: &str, has_engine: bool) -> Result<(), String> {
        let auto = text.eq_ignore_ascii_case("auto");
        match variable {
            "CUWAKE_NAME" => self.name = Some(parse_name(text)?),
            "CUWAKE_ENGINE" => self.engine = Engine::parse(text)?,
            "CUWAKE_IDLE" if !text.eq_ignore_ascii_case("never") => {
                let idle = Some(parse_duration(text)?).filter(|idle| *idle >= SHORTEST_IDLE);
                let idle = idle.ok_or("expected at least 100ms, or never")?;
                if has_engine && self.engine != Engine::Direct {
                    return Err("it needs the direct engine; leave CUWAKE_ENGINE unset".to_owned());
                }
                (self.idle, self.engine) = (Some(idle), Engine::Direct);
            }
            "CUWAKE_POOL" if !auto => self.pool = parse_size(text)?,
            "CUWAKE_PAGES" => self.pages = Pages::parse(text)?,
            "CUWAKE_AFTER_RESTORE" => self.after_restore = AfterRestore::parse(text)?,
            "CUWAKE_THREADS" if !auto => self.threads = Some(parse_threads(text)?),
            "CUWAKE_COPY" => self.copy = on_this_cpu(CopyKernel::parse(text)?, CopyKernel::runs_here)?,
            "CUWAKE_CACHE" => self.cache = on_this_cpu(CacheHint::parse(text)?, CacheHint::runs_here)?,
            "CUWAKE_RUNTIME_DIR" => self.runtime_dir = Some(parse_runtime_dir(text)?),
            "CUWAKE_LOG" => self.log = LogLevel::parse(text)?,
            _ => {}
        }
        Ok(())
    }
}

pub fn parse_name(text: &str) -> Result<String, String> {
    if text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err("a number would be taken for a pid; add a letter".to_owned());
    }
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:".contains(c);
    if text.len() > MAX_NAME || text.starts_with('-') || !text.chars().all(allowed) {
        return Err(format!("expected up to {MAX_NAME} letters, digits and . _ - / : with no leading dash"));
    }
    Ok(text.to_owned())
}

fn parse_threads(text: &str) -> Result<usize, String> {
    let threads = text.parse().ok().filter(|threads| (1..=MAX_THREADS).contains(threads));
    threads.ok_or_else(|| format!("expected auto or a number from 1 to {MAX_THREADS}"))
}

fn parse_runtime_dir(text: &str) -> Result<PathBuf, String> {
    if !text.starts_with('/') || text.len() > MAX_RUNTIME_DIR {
        return Err(format!("expected an absolute path of at most {MAX_RUNTIME_DIR} bytes"));
    }
    Ok(text.into())
}

fn on_this_cpu<T: Copy>(choice: T, runs_here: fn(T) -> bool) -> Result<T, String> {
    if runs_here(choice) { Ok(choice) } else { Err("this CPU lacks the instructions; use auto".to_owned()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(pairs: &[(&str, &str)]) -> (Settings, Vec<BadValue>) {
        Settings::read(|name| {
            pairs.iter().find(|(variable, _)| *variable == name).map(|(_, value)| value.into())
        })
    }

    #[test]
    fn good_values_are_taken_whatever_their_case_or_padding() {
        let (settings, bad) = read(&[
            ("CUWAKE_NAME", "meta/llama-3.1"),
            ("CUWAKE_ENGINE", "OFF\r"),
            ("CUWAKE_POOL", " 18 GiB"),
            ("CUWAKE_PAGES", ""),
            ("CUWAKE_THREADS", "Auto"),
            ("CUWAKE_AFTER_RESTORE", "release"),
        ]);
        assert_eq!(bad, []);
        let expected = Settings {
            name: Some("meta/llama-3.1".into()),
            engine: Engine::Off,
            pool: 18 << 30,
            after_restore: AfterRestore::Release,
            ..Settings::default()
        };
        assert_eq!(settings, expected);
    }

    #[test]
    fn every_variable_reports_a_bad_value_once_and_keeps_its_default() {
        for variable in VARIABLES {
            let (settings, bad) = read(&[(variable, "no such thing")]);
            assert_eq!(settings, Settings::default());
            assert_eq!(bad.len(), 1);
            assert!(bad[0].to_string().starts_with(&format!("{variable}=\"no such thing\": expected")));
        }
    }

    #[test]
    fn values_at_the_edges_are_refused() {
        let long = format!("/{}", "d".repeat(MAX_RUNTIME_DIR));
        for pair in [
            ("CUWAKE_THREADS", "0"),
            ("CUWAKE_THREADS", "65"),
            ("CUWAKE_NAME", "123"),
            ("CUWAKE_RUNTIME_DIR", &long),
        ] {
            assert_eq!(read(&[pair]).1.len(), 1, "{pair:?}");
        }
    }
}
