//! The system calls that no workload may make.
//!
//! They reach parts of the kernel that namespaces do not separate, or that have a long record of
//! escapes. Programs of another architecture, such as 32-bit x86, are killed.

use std::collections::BTreeMap;

use seccompiler::SeccompCmpArgLen::Dword;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq, Ne};
use seccompiler::{BackendError, BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule};

/// The kernel that the agent runs on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GuestKernel {
    /// The host's Linux, or a VM's.
    Linux,
    /// gVisor's kernel, where the agent must itself provide some protections that Linux has.
    Gvisor,
}

/// BPF instructions, as `(code, jt, jf, k)`.
type Program = Vec<(u16, u8, u8, u32)>;

const AGENT_PID: u64 = 1;
/// The ioctls that put input into a terminal.
const TIOCSTI: u64 = 0x5412;
const TIOCLINUX: u64 = 0x541c;

const FORBIDDEN: [libc::c_long; 30] = [
    libc::SYS_acct,
    libc::SYS_add_key,
    libc::SYS_bpf,
    libc::SYS_delete_module,
    libc::SYS_finit_module,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fsopen,
    libc::SYS_fspick,
    libc::SYS_init_module,
    libc::SYS_io_uring_enter,
    libc::SYS_io_uring_register,
    libc::SYS_io_uring_setup,
    libc::SYS_kexec_load,
    libc::SYS_keyctl,
    libc::SYS_mount,
    libc::SYS_mount_setattr,
    libc::SYS_move_mount,
    libc::SYS_open_by_handle_at,
    libc::SYS_open_tree,
    libc::SYS_perf_event_open,
    libc::SYS_pivot_root,
    libc::SYS_quotactl,
    libc::SYS_reboot,
    libc::SYS_request_key,
    libc::SYS_setns,
    libc::SYS_swapon,
    libc::SYS_syslog,
    libc::SYS_umount2,
    libc::SYS_userfaultfd,
];

/// Compiles the filter for this machine's architecture. A call that matches a rule fails with EPERM.
pub(super) fn program(kernel: GuestKernel) -> Result<Program, BackendError> {
    let argument_test = |argument, test, value| SeccompCondition::new(argument, Dword, test, value);
    let new_user = u64::from(libc::CLONE_NEWUSER.unsigned_abs());
    let makes_user_namespace = vec![SeccompRule::new(vec![argument_test(0, MaskedEq(new_user), new_user)?])?];
    let injects_input = [TIOCSTI, TIOCLINUX].map(|request| SeccompRule::new(vec![argument_test(1, Eq, request)?]));
    // A network namespace does not confine every family: vsock reaches the hypervisor.
    let other_family = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK]
        .map(|family| argument_test(0, Ne, family.unsigned_abs().into()));

    let mut rules: BTreeMap<_, _> = FORBIDDEN.into_iter().map(|call| (call, Vec::new())).collect();
    rules.insert(libc::SYS_clone, makes_user_namespace.clone());
    rules.insert(libc::SYS_unshare, makes_user_namespace);
    rules.insert(libc::SYS_ioctl, injects_input.into_iter().collect::<Result<_, _>>()?);
    rules.insert(
        libc::SYS_socket,
        vec![SeccompRule::new(other_family.into_iter().collect::<Result<_, _>>()?)?],
    );
    if kernel == GuestKernel::Gvisor {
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
    let refuse = SeccompAction::Errno(libc::EPERM.unsigned_abs());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, refuse, std::env::consts::ARCH.try_into()?)?;
    let compiled = BpfProgram::try_from(filter)?
        .into_iter()
        .map(|instruction| (instruction.code, instruction.jt, instruction.jf, instruction.k));
    // Jumps are relative, so the two parts join into one program.
    Ok(enosys_prefix().into_iter().chain(compiled).collect())
}

/// Fails `clone3` and x32 calls with ENOSYS, and falls through for the rest.
///
/// `clone3` hides
/// its flags from a filter, and callers then use `clone`. The x32 numbers would slip past every rule.
fn enosys_prefix() -> Program {
    const LOAD_WORD: u16 = 0x20;
    const JUMP_IF_AT_LEAST: u16 = 0x35;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    const FIRST_X32_CALL: u32 = 0x4000_0000;
    const CLONE3: u32 = 435;
    vec![
        (LOAD_WORD, 0, 0, 0),
        (JUMP_IF_AT_LEAST, 1, 0, FIRST_X32_CALL),
        (JUMP_IF_EQUAL, 0, 1, CLONE3),
        (RETURN, 0, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS.unsigned_abs()),
    ]
}
