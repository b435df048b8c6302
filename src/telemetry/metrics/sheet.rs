//! The series of one scrape. They are read afresh each time, so a process that is gone leaves none behind.

use std::collections::BTreeMap;

use prometheus::core::Collector;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

#[derive(Default)]
pub struct Sheet(BTreeMap<String, MetricFamily>);

impl Sheet {
    /// A counter if `name` ends in `_total`, else a gauge. The name gets the prefix `cuwake_`.
    pub fn add(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: f64) {
        let label = |(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name((*name).to_owned());
            pair.set_value((*value).to_owned());
            pair
        };
        let mut metric = Metric::from_label(labels.iter().map(label).collect());
        let name = format!("cuwake_{name}");
        let family = self.0.entry(name.clone()).or_default();
        if name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
            family.set_field_type(MetricType::COUNTER);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
            family.set_field_type(MetricType::GAUGE);
        }
        family.set_name(name);
        family.set_help(help.to_owned());
        family.mut_metric().push(metric);
    }

    pub fn include(&mut self, collector: &dyn Collector) {
        let families = collector.collect().into_iter().filter(|family| !family.get_metric().is_empty());
        self.0.extend(families.map(|family| (family.name().to_owned(), family)));
    }

    pub fn into_text(self) -> anyhow::Result<String> {
        Ok(prometheus::TextEncoder.encode_to_string(&self.0.into_values().collect::<Vec<_>>())?)
    }
}
