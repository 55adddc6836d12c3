//! Replaces the C library's `statx` and `fstatat`, and drops the flag `AT_NO_AUTOMOUNT`, which old gVisor refuses.
//! Also replaces `setsid`, for which that gVisor returns 0 in place of the session's id.

#![no_std]

use core::ffi::{c_char, c_int, c_long, c_uint, c_void};

const AT_NO_AUTOMOUNT: c_int = 0x800;
// System call numbers. The 64-bit architectures other than x86-64 share one table.
const STATX: c_long = if cfg!(target_arch = "x86_64") { 332 } else { 291 };
const FSTATAT: c_long = if cfg!(target_arch = "x86_64") { 262 } else { 79 };
const SETSID: c_long = if cfg!(target_arch = "x86_64") { 112 } else { 157 };
const GETPID: c_long = if cfg!(target_arch = "x86_64") { 39 } else { 172 };

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn statx(folder: c_int, path: *const c_char, flags: c_int, mask: c_uint, buffer: *mut c_void) -> c_int {
    // SAFETY: the caller's own arguments, for the call that it asked for.
    unsafe { syscall(STATX, folder, path, flags & !AT_NO_AUTOMOUNT, mask, buffer) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fstatat(folder: c_int, path: *const c_char, buffer: *mut c_void, flags: c_int) -> c_int {
    // SAFETY: as above.
    unsafe { syscall(FSTATAT, folder, path, buffer, flags & !AT_NO_AUTOMOUNT) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fstatat64(folder: c_int, path: *const c_char, buffer: *mut c_void, flags: c_int) -> c_int {
    // SAFETY: they are the same call on a 64-bit machine.
    unsafe { fstatat(folder, path, buffer, flags) }
}

#[unsafe(no_mangle)]
extern "C" fn setsid() -> c_int {
    // SAFETY: neither call takes an argument.
    unsafe { if syscall(SETSID) < 0 { -1 } else { syscall(GETPID) as c_int } }
}

/// AddressSanitizer refuses to start when another library is loaded before its own, unless it has this option.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
