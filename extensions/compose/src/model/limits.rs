//! A service's limits, as its own keys or under `deploy`.

use sandkit_core::{ByteSize, Capability, Result};

use super::Service;
use crate::yaml::Field;

impl Service {
    /// To Docker, zero means no limit, as does -1 for processes.
    pub(super) fn read_limit(&mut self, key: &str, field: &Field, notices: &mut Vec<String>) -> Result<()> {
        let size = || {
            field
                .size()
                .map(|size| Some(size).filter(|size| *size > ByteSize::bytes(0)))
        };
        let capability = match key {
            "mem_limit" | "memory" => {
                self.limits.memory = size()?;
                Capability::MemoryLimit
            }
            "cpus" => {
                self.limits.cpus = Some(field.number()?).filter(|cores| *cores != 0.0);
                Capability::CpuLimit
            }
            "pids_limit" | "pids" => {
                self.limits.pids = u32::try_from(field.number::<i32>()?).ok().filter(|count| *count > 0);
                Capability::ProcessLimit
            }
            "shm_size" => {
                self.limits.shared_memory = size()?;
                Capability::Tmpfs
            }
            "mem_reservation" => {
                notices.push(reservation_notice(field));
                return Ok(());
            }
            _ => return Err(field.unknown()),
        };
        self.note_need(capability, field);
        Ok(())
    }

    pub(super) fn read_deploy(&mut self, deploy: &Field, notices: &mut Vec<String>) -> Result<()> {
        for (key, field) in deploy.options()? {
            match key.as_str() {
                "resources" => self.read_resources(&field, notices)?,
                "replicas" if field.number::<u32>()? == 1 => {}
                "replicas" => return Err(field.unsupported_value(&field.text()?, "write one service for each copy")),
                _ => return Err(field.unknown()),
            }
        }
        Ok(())
    }

    fn read_resources(&mut self, resources: &Field, notices: &mut Vec<String>) -> Result<()> {
        for (section, fields) in resources.options()? {
            for (key, field) in fields.options()? {
                match (section.as_str(), key.as_str()) {
                    ("limits", "memory" | "cpus" | "pids") => self.read_limit(&key, &field, notices)?,
                    ("reservations", "memory" | "cpus") => notices.push(reservation_notice(&field)),
                    ("reservations", "devices") => {
                        return Err(field.unsupported("no sandbox has a GPU or another device"));
                    }
                    _ => return Err(field.unknown()),
                }
            }
        }
        Ok(())
    }
}

/// Docker sets nothing aside for a reservation either, so the service runs the same without it.
fn reservation_notice(field: &Field) -> String {
    format!(
        "{}: {} sets nothing aside; only limits are enforced",
        field.place,
        field.name()
    )
}
