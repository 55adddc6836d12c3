//! Explains a virtual machine that ended as it started.

use sandkit_core::{Error, ErrorKind};

/// The series of guest kernels that Firecracker's makers test. Others usually work.
const TESTED_SERIES: [&str; 3] = ["5.10", "6.1", "6.18"];
/// Firecracker's exit status and its log line, when its seccomp filter has refused one of its own system calls.
const BAD_SYSTEM_CALL: [&str; 2] = ["(exit status: 148)", "intercepting a bad syscall"];

/// `kernel` is the guest kernel's version, or the path of a kernel whose version is unknown.
pub(crate) fn explain(error: Error, kernel: Option<&str>) -> Error {
    if error.kind() != ErrorKind::Gone || error.fix().is_some() {
        return error;
    }
    let report = error.message();
    if BAD_SYSTEM_CALL.iter().any(|phrase| report.contains(phrase)) {
        let message = format!("Firecracker's own seccomp filter ended the virtual machine: {report}");
        return Error::new(ErrorKind::Unavailable, message)
            .with_fix("use the newest official release of Firecracker, whose filter matches its C library");
    }
    let failure = Error::new(ErrorKind::Other, format!("the virtual machine did not start: {report}"));
    match kernel.and_then(series).filter(|series| !TESTED_SERIES.contains(series)) {
        Some(series) => failure.with_fix(format!(
            "Firecracker is not tested with Linux {series} as its guest: try `sandkit kernel` with one of {}",
            TESTED_SERIES.join(", ")
        )),
        None => failure,
    }
}

/// `6.12` for `6.12.122+deb12-cloud-amd64`.
fn series(kernel: &str) -> Option<&str> {
    let (major, rest) = kernel.split_once('.')?;
    major.parse::<u32>().ok()?;
    let minor = rest.split(|character: char| !character.is_ascii_digit()).next()?;
    kernel.get(..major.len() + ".".len() + minor.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn explained(report: &str, kernel: &str) -> Error {
        explain(Error::new(ErrorKind::Gone, report), Some(kernel))
    }

    #[test]
    fn the_seccomp_filter_is_named_and_the_kernel_is_not_blamed() {
        for report in [
            "the machine ended (exit status: 148); its console ends: ",
            "the guest hung up; its console ends: Shutting down VM after intercepting a bad syscall (28).",
        ] {
            let error = explained(report, "6.12.1-cloud-amd64");
            assert!(
                error.kind() == ErrorKind::Unavailable && error.message().contains("seccomp"),
                "{error}"
            );
            assert!(!error.fix().unwrap().contains("kernel"), "{error}");
        }
    }

    #[test]
    fn only_a_kernel_of_an_untested_series_is_suspected() {
        let report = "the machine ended (exit status: 0)";
        assert!(
            explained(report, "6.12.122+deb12-cloud-amd64")
                .fix()
                .unwrap()
                .contains("Linux 6.12 ")
        );
        for kernel in ["6.1.0-40-cloud-amd64", "6.18+unreleased-amd64", "/opt/vmlinux-6.12.1"] {
            assert_eq!(explained(report, kernel).fix(), None, "{kernel}");
        }
    }
}
