//! Runs the real `sandkit` program.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod bench;
mod bench_tasks;
mod builds;
mod builds_as_docker;
mod caveats;
mod commands;
mod common;
mod compose;
mod compose_files;
mod compose_stack;
mod confined_bwrap;
mod docker_engine;
mod docker_habits;
mod entrypoints;
mod environment;
mod groups;
mod history;
mod image_forms;
mod images;
mod logging;
mod manual;
mod mcp;
mod messages;
mod microvm;
mod migration;
mod network;
mod network_clients;
mod ordinary_user;
mod persistence;
mod programs;
mod registries;
mod saving;
mod serve;
mod services;
mod snapshot_store;
mod spec_check;
mod spec_check_launched;
mod volumes;
mod workspace_losses;
mod workspace_refresh;
mod workspaces;
