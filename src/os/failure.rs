//! The errors that have an exit code of their own. Every other one exits 1.

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Usage(String),
    /// Nothing has changed.
    #[error("refused: {0}")]
    Refused(String),
    #[error("cannot run {program}: {cause}")]
    CannotRun { program: String, cause: std::io::Error },
}

impl Failure {
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Usage(_) => 2,
            Self::Refused(_) => 3,
            // As a shell would, so that a supervisor can tell these from the program's own codes.
            Self::CannotRun { cause, .. } if cause.kind() == std::io::ErrorKind::NotFound => 127,
            Self::CannotRun { .. } => 126,
        }
    }
}

pub fn refused(reason: impl Into<String>) -> anyhow::Error {
    Failure::Refused(reason.into()).into()
}

pub fn is_refusal(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Failure::Refused(_)))
}
