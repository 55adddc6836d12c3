//! `agent FILE` writes out the embedded agent, for a client on another system to name in `SANDKIT_AGENT`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let file = std::env::args_os().nth(1).ok_or("usage: agent FILE")?;
    if !cfg!(target_os = "linux") {
        return Err("the agent is built only on Linux".into());
    }
    Ok(std::fs::write(file, sandkit_host::StaticProgram::GUEST.bytes()?)?)
}
