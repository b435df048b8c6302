//! Remembers which model made each response of OpenAI's Responses API, since a request for one names no model.

use std::collections::{HashMap, VecDeque};

use memchr::memmem;
use parking_lot::Mutex;

pub const PATH: &str = "/v1/responses";
const MOST_KEPT: usize = 100_000;
const LONGEST_ID: usize = 128;

#[derive(Default)]
pub struct Responses(Mutex<(HashMap<String, usize>, VecDeque<String>)>);

impl Responses {
    /// `start` is that of an answer, streamed or not. Its first id is the response's own.
    pub fn remember(&self, start: &[u8], model: usize) {
        let id =
            memmem::find(start, b"\"id\"").and_then(|at| start[at + 4..].split(|byte| *byte == b'"').nth(1));
        let Some(id) = id.filter(|id| id.len() <= LONGEST_ID).map(String::from_utf8_lossy) else { return };
        let (models, oldest_first) = &mut *self.0.lock();
        if models.insert(id.to_string(), model).is_none() {
            oldest_first.push_back(id.into_owned());
        }
        if oldest_first.len() > MOST_KEPT {
            oldest_first.pop_front().map(|oldest| models.remove(&oldest));
        }
    }

    pub fn model_of(&self, id: &str) -> Option<usize> {
        self.0.lock().0.get(id).copied()
    }

    pub fn id_in(path: &str) -> Option<&str> {
        path.strip_prefix(PATH)?.strip_prefix('/')?.split('/').next()
    }
}
