//! The system calls that no workload may make.
//!
//! They reach parts of the kernel that namespaces do not separate, or that have a long record of
//! escapes. On x86-64 the same rules hold for 32-bit programs. A program of any other architecture is killed at its
//! first call whose number is not forbidden.

use std::collections::BTreeMap;

use seccompiler::SeccompCmpArgLen::Dword;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// The kernel that the agent runs on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GuestKernel {
    /// The host's Linux, or a VM's.
    Linux,
    /// gVisor's kernel, where the agent must itself provide some protections that Linux has.
    Gvisor {
        /// If false, `lgetxattr` gives EBADF for a symbolic link, and `ls -l` prints that error for each link.
        has_working_lgetxattr: bool,
    },
}

/// BPF instructions, as `(code, jt, jf, k)`.
type Program = Vec<(u16, u8, u8, u32)>;

const AGENT_PID: u64 = 1;
/// The ioctls that put input into a terminal.
const TIOCSTI: u64 = 0x5412;
const TIOCLINUX: u64 = 0x541c;

/// A system call's number on this machine, and for a 32-bit x86 program.
type Call = (libc::c_long, libc::c_long);

const FORBIDDEN: [Call; 30] = [
    (libc::SYS_acct, 51),
    (libc::SYS_add_key, 286),
    (libc::SYS_bpf, 357),
    (libc::SYS_delete_module, 129),
    (libc::SYS_finit_module, 350),
    (libc::SYS_fsconfig, 431),
    (libc::SYS_fsmount, 432),
    (libc::SYS_fsopen, 430),
    (libc::SYS_fspick, 433),
    (libc::SYS_init_module, 128),
    (libc::SYS_io_uring_enter, 426),
    (libc::SYS_io_uring_register, 427),
    (libc::SYS_io_uring_setup, 425),
    (libc::SYS_kexec_load, 283),
    (libc::SYS_keyctl, 288),
    (libc::SYS_mount, 21),
    (libc::SYS_mount_setattr, 442),
    (libc::SYS_move_mount, 429),
    (libc::SYS_open_by_handle_at, 342),
    (libc::SYS_open_tree, 428),
    (libc::SYS_perf_event_open, 336),
    (libc::SYS_pivot_root, 217),
    (libc::SYS_quotactl, 131),
    (libc::SYS_reboot, 88),
    (libc::SYS_request_key, 287),
    (libc::SYS_setns, 346),
    (libc::SYS_swapon, 87),
    (libc::SYS_syslog, 103),
    (libc::SYS_umount2, 52),
    (libc::SYS_userfaultfd, 374),
];
const CLONE: Call = (libc::SYS_clone, 120);
const UNSHARE: Call = (libc::SYS_unshare, 310);
const IOCTL: Call = (libc::SYS_ioctl, 54);
const SOCKET: Call = (libc::SYS_socket, 359);
// Calls that only 32-bit x86 has.
const UMOUNT_32_BIT: libc::c_long = 22;
const SOCKETCALL_32_BIT: libc::c_long = 102;
/// The first argument with which `socketcall` makes a socket.
const SOCKETCALL_SOCKET: u64 = 1;

// BPF's operation codes.
const LOAD_WORD: u16 = 0x20;
const JUMP: u16 = 0x05;
const JUMP_IF_AT_LEAST: u16 = 0x35;
const JUMP_IF_EQUAL: u16 = 0x15;
const RETURN: u16 = 0x06;
// Offsets in `seccomp_data`.
const CALL_NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
const AUDIT_ARCH_I386: u32 = 0x4000_0003;

/// For each filtered call, the arguments that are refused. An empty list refuses them all.
type Rules = BTreeMap<libc::c_long, Vec<SeccompRule>>;

/// Compiles the filter for this machine's architecture. A call that matches a rule fails with EPERM.
pub(super) fn program(kernel: GuestKernel) -> Result<Program, BackendError> {
    let native = compile(native_rules(kernel)?)?;
    // Jumps are relative, so the parts join into one program.
    let mut program = enosys_prefix();
    if let GuestKernel::Gvisor {
        has_working_lgetxattr: false,
    } = kernel
    {
        // Programs accept that a file system has no extended attributes, and this gVisor can set none on its root.
        program.extend([
            (
                JUMP_IF_EQUAL,
                0,
                1,
                u32::try_from(libc::SYS_lgetxattr).unwrap_or(u32::MAX),
            ),
            (RETURN, 0, 0, libc::SECCOMP_RET_ERRNO | libc::EOPNOTSUPP.unsigned_abs()),
        ]);
    }
    // gVisor runs no 32-bit program.
    if cfg!(target_arch = "x86_64") && kernel == GuestKernel::Linux {
        let for_32_bit = program_for_32_bit()?;
        let length = u32::try_from(for_32_bit.len()).unwrap_or(u32::MAX);
        program.extend([
            (LOAD_WORD, 0, 0, ARCHITECTURE),
            (JUMP_IF_EQUAL, 1, 0, AUDIT_ARCH_I386),
            (JUMP, 0, 0, length),
        ]);
        program.extend(for_32_bit);
    }
    program.extend(native);
    Ok(program)
}

fn argument_test(argument: u8, test: SeccompCmpOp, value: u64) -> Result<SeccompCondition, BackendError> {
    SeccompCondition::new(argument, Dword, test, value)
}

/// The rules that hold for every program. `number` picks one of a call's two numbers.
fn common_rules(number: fn(Call) -> libc::c_long) -> Result<Rules, BackendError> {
    let new_user = u64::from(libc::CLONE_NEWUSER.unsigned_abs());
    let makes_user_namespace = vec![SeccompRule::new(vec![argument_test(0, MaskedEq(new_user), new_user)?])?];
    let injects_input = [TIOCSTI, TIOCLINUX].map(|request| SeccompRule::new(vec![argument_test(1, Eq, request)?]));
    // A network namespace does not confine every family: vsock reaches the hypervisor.
    let other_family = [
        libc::AF_UNIX,
        libc::AF_INET,
        libc::AF_INET6,
        libc::AF_NETLINK,
        libc::AF_PACKET,
    ]
    .map(|family| argument_test(0, Ne, family.unsigned_abs().into()));

    let mut rules: Rules = FORBIDDEN.into_iter().map(|call| (number(call), Vec::new())).collect();
    rules.insert(number(CLONE), makes_user_namespace.clone());
    rules.insert(number(UNSHARE), makes_user_namespace);
    rules.insert(number(IOCTL), injects_input.into_iter().collect::<Result<_, _>>()?);
    rules.insert(
        number(SOCKET),
        vec![SeccompRule::new(other_family.into_iter().collect::<Result<_, _>>()?)?],
    );
    Ok(rules)
}

/// seccompiler knows no 32-bit architecture, so its test of the architecture is changed afterwards.
fn program_for_32_bit() -> Result<Program, BackendError> {
    let mut rules = common_rules(|(_, number)| number)?;
    rules.insert(UMOUNT_32_BIT, Vec::new());
    // `socketcall` has the family in memory, where a filter cannot read.
    let makes_socket = SeccompRule::new(vec![argument_test(0, Eq, SOCKETCALL_SOCKET)?])?;
    rules.insert(SOCKETCALL_32_BIT, vec![makes_socket]);
    let mut program = compile(rules)?;
    for (code, _, _, value) in &mut program {
        if (*code, *value) == (JUMP_IF_EQUAL, AUDIT_ARCH_X86_64) {
            *value = AUDIT_ARCH_I386;
        }
    }
    Ok(program)
}

fn native_rules(kernel: GuestKernel) -> Result<Rules, BackendError> {
    let mut rules = common_rules(|(number, _)| number)?;
    if kernel != GuestKernel::Linux {
        // Linux shields pid 1 from signals sent inside its pid namespace, and gVisor does not. Signal 0 stays allowed.
        for (call, signal_argument) in [
            (libc::SYS_kill, 1),
            (libc::SYS_tkill, 1),
            (libc::SYS_tgkill, 2),
            (libc::SYS_rt_sigqueueinfo, 1),
        ] {
            rules.insert(
                call,
                vec![SeccompRule::new(vec![
                    argument_test(0, Eq, AGENT_PID)?,
                    argument_test(signal_argument, Ne, 0)?,
                ])?],
            );
        }
    }
    Ok(rules)
}

/// seccompiler spends five instructions on a call that is always refused, and loading a long filter slows each start.
/// So only the rules that test arguments go to seccompiler.
fn compile(mut rules: Rules) -> Result<Program, BackendError> {
    let always_refused = rules.extract_if(.., |_, arguments| arguments.is_empty());
    let mut program = refuse_calls(&Vec::from_iter(always_refused.map(|(number, _)| number)))?;
    let refuse = SeccompAction::Errno(libc::EPERM.unsigned_abs());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, std::env::consts::ARCH.try_into()?)?;
    let instructions = BpfProgram::try_from(filter)?.into_iter();
    program.extend(instructions.map(|instruction| (instruction.code, instruction.jt, instruction.jf, instruction.k)));
    Ok(program)
}

/// Fails each of the calls `numbers` with EPERM, and falls through for the rest.
fn refuse_calls(numbers: &[libc::c_long]) -> Result<Program, BackendError> {
    let mut program = vec![(LOAD_WORD, 0, 0, CALL_NUMBER)];
    for (index, number) in numbers.iter().enumerate() {
        // Past the remaining tests and the jump that follows them.
        let to_refusal =
            u8::try_from(numbers.len() - index).map_err(|_| BackendError::FilterTooLarge(numbers.len()))?;
        program.push((JUMP_IF_EQUAL, to_refusal, 0, u32::try_from(*number).unwrap_or(u32::MAX)));
    }
    program.extend([
        (JUMP, 0, 0, 1),
        (RETURN, 0, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM.unsigned_abs()),
    ]);
    Ok(program)
}

/// Fails `clone3` and x32 calls with ENOSYS, and falls through for the rest with the call's number loaded.
///
/// `clone3` hides its flags from a filter, and callers then use `clone`. The x32 numbers would slip past every rule.
fn enosys_prefix() -> Program {
    const FIRST_X32_CALL: u32 = 0x4000_0000;
    const CLONE3: u32 = 435;
    vec![
        (LOAD_WORD, 0, 0, CALL_NUMBER),
        (JUMP_IF_AT_LEAST, 1, 0, FIRST_X32_CALL),
        (JUMP_IF_EQUAL, 0, 1, CLONE3),
        (RETURN, 0, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS.unsigned_abs()),
    ]
}

#[cfg(test)]
#[cfg(target_arch = "x86_64")]
mod tests {
    use super::*;

    const AND: u16 = 0x54;
    const REFUSED: u32 = libc::SECCOMP_RET_ERRNO | libc::EPERM.unsigned_abs();

    /// The filter's verdict on a call whose arguments are all 0.
    fn verdict(program: &Program, architecture: u32, number: u32) -> u32 {
        let mut next = 0;
        let mut loaded = 0;
        loop {
            let (code, if_true, if_false, value) = program[next];
            let branch = |is_true| usize::from(if is_true { if_true } else { if_false });
            next += 1;
            match (code, value) {
                (LOAD_WORD, CALL_NUMBER) => loaded = number,
                (LOAD_WORD, ARCHITECTURE) => loaded = architecture,
                (LOAD_WORD, _) => loaded = 0,
                (AND, _) => loaded &= value,
                (JUMP, _) => next += usize::try_from(value).unwrap(),
                (JUMP_IF_EQUAL, _) => next += branch(loaded == value),
                (JUMP_IF_AT_LEAST, _) => next += branch(loaded >= value),
                (RETURN, _) => return value,
                _ => panic!("unknown instruction {code:#x}"),
            }
        }
    }

    #[test]
    fn exactly_the_listed_calls_are_refused_on_both_architectures() {
        let program = program(GuestKernel::Linux).unwrap();
        // The socket family 0 is not among the allowed ones.
        let (mut native, mut for_32_bit): (Vec<_>, Vec<_>) = FORBIDDEN.into_iter().chain([SOCKET]).unzip();
        for_32_bit.push(UMOUNT_32_BIT);
        for (architecture, expected) in [(AUDIT_ARCH_X86_64, &mut native), (AUDIT_ARCH_I386, &mut for_32_bit)] {
            let refused = (0..1000).filter(|number| verdict(&program, architecture, *number) == REFUSED);
            expected.sort_unstable();
            assert_eq!(Vec::from_iter(refused.map(libc::c_long::from)), *expected);
            assert_eq!(verdict(&program, architecture, 0), libc::SECCOMP_RET_ALLOW);
        }
        assert_eq!(verdict(&program, 0, 0), libc::SECCOMP_RET_KILL_PROCESS);
    }
}
