//! Fuzzes the reading of a layer archive's entries, whose paths must never lead out of the sandbox's root.

#![no_main]

use sandkit_protocol::layer::format::Member;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let layer = sandkit_fuzz::with_tar_checksums(input);
    for mut entry in tar::Archive::new(&layer[..]).entries().unwrap().map_while(Result::ok) {
        let Ok(member) = Member::read(&mut entry) else { continue };
        let is_inside =
            member.path.starts_with(b"/") && member.path.split(|byte| *byte == b'/').all(|name| name != b"..");
        assert!(is_inside, "{member:?} leads out");
        member.write(&mut Vec::new()).ok();
    }
});
