//! The names that a model answers to, as `/v1/models` shows them and as its server knows them.

use serde_json::{Map, Value, json};

use super::model_state::ModelState;

fn is_adapter(entry: &Map<String, Value>) -> bool {
    entry.get("parent").is_some_and(|parent| !parent.is_null())
}

impl ModelState {
    pub fn learn(&mut self, served: Vec<Map<String, Value>>) {
        self.served = served;
        let adapters = self.model.names().filter(|name| self.entry_of(name).is_some_and(is_adapter));
        let adapters = Vec::from_iter(adapters.cloned());
        self.adapters.extend(adapters);
    }

    /// Those that were loaded at run time end with the server.
    pub fn forget_adapters(&mut self) {
        self.served.retain(|entry| !is_adapter(entry));
    }

    /// Such a name is never rewritten, since the base model's answer would pass for the adapter's.
    fn may_name_an_adapter(&self, name: &str) -> bool {
        let has_lora_flag =
            self.model.command.iter().any(|word| word.contains("--enable-lora") || word.contains("--lora"));
        self.adapters.contains(name) || (has_lora_flag && name != self.model.name)
    }

    fn entry_of(&self, name: &str) -> Option<&Map<String, Value>> {
        self.served.iter().find(|entry| entry.get("id").is_some_and(|id| id == name))
    }

    /// The server's name for the model itself: the file's if it lists that, or else its only one that is no adapter.
    fn served_name(&self) -> Option<&str> {
        let mut bases = self.served.iter().filter(|entry| !is_adapter(entry));
        let only_base = bases.next().filter(|_| bases.next().is_none());
        self.entry_of(&self.model.name).or(only_base)?.get("id")?.as_str()
    }

    /// What to call the model in a request that calls it `name`, unless the server knows that name too.
    pub fn replacement_for(&self, name: &str) -> Option<String> {
        let is_unknown = self.entry_of(name).is_none() && self.model.names().any(|own| own == name);
        self.served_name().filter(|_| is_unknown && !self.may_name_an_adapter(name)).map(str::to_owned)
    }

    /// The file's names, then the server's adapters.
    pub fn listed_names(&self) -> Vec<String> {
        let served_name = self.served_name();
        let is_extra = |name: &&str| Some(*name) != served_name && self.model.names().all(|own| own != name);
        self.model
            .names()
            .map(String::as_str)
            .chain(self.served_names().filter(is_extra))
            .map(str::to_owned)
            .collect()
    }

    /// The server's own entry, with serve's fields.
    pub fn listing(&self, name: &str, created: u64) -> Value {
        let own = self.entry_of(name).or_else(|| self.entry_of(self.served_name()?));
        let mut entry = Value::Object(own.cloned().unwrap_or_default());
        for (key, value) in [
            ("id", json!(name)),
            ("object", json!("model")),
            ("created", json!(created)),
            ("owned_by", json!("cuwake")),
            ("state", json!(self.view.stage.word())),
        ] {
            entry[key] = value;
        }
        entry
    }
}
