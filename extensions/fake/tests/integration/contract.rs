//! The conformance checks that need no real shell, image or network.

use sandkit_conformance::{Suite, Verdict};
use sandkit_fake::Fake;

/// The checks that wait for a lifetime to end are left out, to keep this test quick.
const CHECKS: [&str; 21] = [
    "archives::a_damaged_one_is_refused_and_leaves_no_sandbox",
    "capabilities::the_undeclared_ones_are_refused_by_name",
    "files::content_round_trips",
    "files::errors_are_typed_and_name_the_path",
    "images::the_image_in_use_can_be_named_again",
    "lifetime::a_cancelled_spawn_leaves_nothing",
    "lifetime::a_failed_spawn_leaves_nothing",
    "lifetime::an_unknown_id_is_gone",
    "lifetime::dropping_the_last_handle_ends_it",
    "lifetime::labels_filter_the_list",
    "ports::a_closed_port_is_named",
    "quotas::a_sandbox_that_is_dropped_frees_its_place",
    "quotas::forks_count",
    "quotas::memory_and_cpus_are_summed",
    "quotas::sandboxes_of_other_clients_count",
    "record::later_clients_add_to_it",
    "rollbacks::a_memory_snapshot_gives_its_files_on_request",
    "sessions::a_closed_one_says_so",
    "sizes::a_clone_inherits_it",
    "snapshots::they_are_listed_and_deleted",
    "trees::a_missing_source_is_an_error",
];

#[tokio::test]
async fn the_checks_that_run_no_program_pass() {
    let fake = Fake::new();
    // One check asks for a work folder below this file.
    fake.seed_file("/etc/passwd", "");
    let suite = Suite::new(fake.backend()).quick().filter_any(CHECKS);
    let mut checks = suite.run(|_| {}).await.unwrap().checks;
    checks.retain(|check| check.result != Verdict::Passed);
    assert!(checks.is_empty(), "{checks:#?}");
}
