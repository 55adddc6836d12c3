//! A service's `healthcheck`.

use sandkit_core::{HealthCheck, HealthTest, ImageConfig, Result};

use crate::yaml::Field;

/// What the file says. Each setting that it leaves out is the image's.
#[derive(Default)]
pub(crate) struct HealthSettings {
    test: Option<HealthTest>,
    is_disabled: bool,
    timing: HealthCheck,
}

impl HealthSettings {
    pub(super) fn read(&mut self, healthcheck: &Field) -> Result<()> {
        for (key, field) in healthcheck.options()? {
            // To Docker, zero means the default.
            let duration = || field.duration().map(|time| Some(time).filter(|time| !time.is_zero()));
            match key.as_str() {
                "test" => self.test = Some(read_test(&field)?),
                "disable" => self.is_disabled = field.boolean()?,
                "interval" => self.timing.interval = duration()?,
                "timeout" => self.timing.timeout = duration()?,
                "start_period" => self.timing.start_period = duration()?,
                "start_interval" => self.timing.start_interval = duration()?,
                "retries" => self.timing.retries = Some(field.number()?).filter(|count| *count > 0),
                _ => return Err(field.unknown()),
            }
        }
        Ok(())
    }

    pub(crate) fn apply_to(&self, config: &mut ImageConfig) {
        let check = config.health_check.get_or_insert_default();
        if let Some(test) = self.is_disabled.then_some(HealthTest::Disabled).or(self.test.clone()) {
            check.test = test;
        }
        check.interval = self.timing.interval.or(check.interval);
        check.timeout = self.timing.timeout.or(check.timeout);
        check.start_period = self.timing.start_period.or(check.start_period);
        check.start_interval = self.timing.start_interval.or(check.start_interval);
        check.retries = self.timing.retries.or(check.retries);
    }
}

fn read_test(field: &Field) -> Result<HealthTest> {
    if !field.is_list() {
        return field.text().map(HealthTest::ShellLine);
    }
    let words = field.texts()?;
    match words.split_first().map(|(kind, rest)| (kind.to_uppercase(), rest)) {
        Some((kind, [])) if kind == "NONE" => Ok(HealthTest::Disabled),
        Some((kind, argv @ [_, ..])) if kind == "CMD" => Ok(HealthTest::Program(argv.to_vec())),
        Some((kind, words @ [_, ..])) if kind == "CMD-SHELL" => Ok(HealthTest::ShellLine(words.join(" "))),
        _ => Err(field.invalid("must start with CMD, CMD-SHELL or NONE")),
    }
}
