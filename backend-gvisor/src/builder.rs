//! The backend's settings, typed.

use std::path::Path;

use sandkit_core::{backend_builder, setting_choices};

use crate::Gvisor;

backend_builder! {
    /// Opens the backend `gvisor` with typed settings.
    GvisorBuilder for Gvisor {
        /// Sets the `runsc` to run. The default is the one on `PATH`.
        program(impl AsRef<Path>) => path;
        /// Sets gVisor's platform. The default is systrap where `runsc` has it, or else ptrace.
        platform(GvisorPlatform) => text;
        /// Sets which terminals are good enough to offer.
        terminal(GvisorTerminal) => text;
        /// Sets the folder for state and caches. The default is `SANDKIT_HOME`, or the XDG folders.
        home(impl AsRef<Path>) => path;
    }
}

setting_choices! {
    /// How gVisor intercepts system calls.
    GvisorPlatform {
        /// With seccomp traps.
        Systrap = "systrap",
        /// With ptrace.
        Ptrace = "ptrace",
        /// With KVM.
        Kvm = "kvm",
    }
}

setting_choices! {
    /// Which of gVisor's terminals are good enough to offer.
    GvisorTerminal {
        /// Only those of a `runsc` from October 2024 or later. The default.
        Whole = "whole",
        /// Those of an older `runsc` too.
        Basic = "basic",
    }
}
