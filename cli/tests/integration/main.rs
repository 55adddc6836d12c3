//! Runs the real `sandkit` program.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod bench;
mod caveats;
mod commands;
mod common;
mod docker_engine;
mod environment;
mod groups;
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
mod saving;
mod serve;
mod snapshot_store;
mod workspace_losses;
mod workspace_refresh;
mod workspaces;
