//! Replaces the C library's `statx` and `fstatat`, and drops the flag `AT_NO_AUTOMOUNT`, which old gVisor refuses.

#![no_std]

use core::ffi::{c_char, c_int, c_long, c_uint, c_void};

const AT_NO_AUTOMOUNT: c_int = 0x800;
// System call numbers. The 64-bit architectures other than x86-64 share one table.
const STATX: c_long = if cfg!(target_arch = "x86_64") { 332 } else { 291 };
const FSTATAT: c_long = if cfg!(target_arch = "x86_64") { 262 } else { 79 };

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

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
