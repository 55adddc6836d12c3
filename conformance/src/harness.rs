//! Runs each check as a test of `cargo test`.

use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};

use crate::{Suite, Verdict, checks, owner};

/// Defines `main` for a test target with `harness = false`. The expression, which may `.await`
/// and use `?`, gives a `Result` of a [`Suite`].
#[macro_export]
macro_rules! suite {
    ($suite:expr) => {
        fn main() -> ::std::process::ExitCode {
            $crate::run_as_tests(async { $suite })
        }
    };
}

/// What [`suite!`] calls. If `suite` fails, so does every check.
pub fn run_as_tests(suite: impl Future<Output = sandkit_core::Result<Suite>>) -> ExitCode {
    let runtime = match tokio::runtime::Builder::new_multi_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(cause) => {
            eprintln!("cannot start a runtime: {cause}");
            return ExitCode::FAILURE;
        }
    };
    let prepared = runtime
        .block_on(suite)
        .and_then(|suite| Ok((suite.chosen_checks()?, suite.rerun_as_owner())));
    let (checks, suite) = match prepared {
        Ok((checks, suite)) => (checks, Ok(suite)),
        Err(error) => (checks::all(), Err(error.to_string())),
    };
    if let Ok(suite) = &suite {
        runtime.block_on(owner::play_if_asked(suite));
    }
    let trials = checks.into_iter().map(|check| {
        let suite = suite.clone();
        let runtime = runtime.handle().clone();
        Trial::ignorable_test(check.name.clone(), move || {
            let done = runtime.block_on(suite?.run_one(check));
            let reason = done.reason.unwrap_or_default();
            match done.result {
                Verdict::Passed => Ok(Completion::Completed),
                Verdict::Skipped => Ok(Completion::ignored_with(reason)),
                Verdict::Failed => Err(reason.into()),
            }
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
