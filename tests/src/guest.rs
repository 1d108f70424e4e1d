//! A Linux guest with a shell, which runs one script after another.

use std::ops::{Deref, DerefMut};

use crate::Vm;

const END: &str = "@@status";

/// Warnings that say nothing against the vPMU.
const HARMLESS: [&str; 7] = [
    // The price of hiding an event that the source cannot count.
    "CPUID marked event:",
    // The rest of the line that those interrupt, in Linux 7.
    "full-width counters, Intel PMU driver.",
    // Linux 7.3 says this of its own thunks against ITS, in any guest.
    "CPA detected W^X violation",
    // Our init turns perf's self-throttling off.
    "Dynamic interrupt throttling disabled",
    // Our own modules.
    ": loading out-of-tree module taints kernel",
    // An emulated host is slow.
    "hrtimer: interrupt took",
    // Nor has it any microcode, which Linux 6.1 says even with this mitigation off.
    "Speculative Return Stack Overflow:",
];

/// Prints a kernel's warnings.
pub const WARNINGS: &str = "dmesg --level emerg,alert,crit,err,warn";

/// Asserts that what [`WARNINGS`] printed says nothing against us.
pub fn assert_clean(log: &str) {
    // An older KVM refuses the bit of HWCR that spares an AMD guest this line.
    let of_old_kvm = (vpmu_kvm::linux_version() < (6, 7)).then_some("TSC doesn't count with P0");
    let known = || HARMLESS.into_iter().chain(of_old_kvm);
    let is_harmless = |line: &&str| known().any(|known| line.contains(known));
    let complaints: Vec<_> = log.lines().filter(|line| !is_harmless(line)).collect();
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
}

/// A Linux guest with a shell. As a [`Vm`] it can be watched from outside.
pub struct Guest {
    vm: Vm,
    options: String,
}

impl Guest {
    /// Boots with these options of `tallyvm run`, as the shell splits them.
    pub fn boot(options: &str) -> Self {
        Self::boot_by("tallyvm run", options)
    }

    /// The same with another `command`, such as `tallyvm count`.
    pub fn boot_by(command: &str, options: &str) -> Self {
        let mut guest = Self {
            vm: Vm::spawn(command, &format!("{options} -- sh")),
            options: options.into(),
        };
        guest.sh("true");
        guest
    }

    /// A guest whose console has a shell on it.
    pub fn on_console(vm: Vm) -> Self {
        let mut guest = Self::restored(vm);
        guest.make_console_plain();
        guest
    }

    /// Replaces the console's shell by one that neither prompts nor edits lines.
    pub fn make_console_plain(&mut self) {
        self.write("exec sh -c 'stty -echo -onlcr; echo; echo @@plain; tee | sh'\n");
        self.read_to("@@plain");
    }

    /// The same, from a snapshot.
    pub fn restored(vm: Vm) -> Self {
        let options = String::new();
        Self { vm, options }
    }

    pub(crate) fn options(&self) -> &str {
        &self.options
    }

    /// Runs `script`, and gives its exit status and all that it printed.
    pub fn try_sh(&mut self, script: &str) -> (i32, String) {
        self.write(&format!(
            "{{ ({script}\n); }} </dev/null 2>&1; printf '\\n{END} %d\\n' $?\n"
        ));
        let (text, status) = self.read_to(END);
        (status.parse().unwrap(), text.trim().into())
    }

    /// Runs `script`, which must succeed, and gives all that it printed.
    pub fn sh(&mut self, script: &str) -> String {
        let (status, text) = self.try_sh(script);
        assert_eq!(status, 0, "{script}\n{text}\n{}", self.stderr());
        text
    }

    /// Asserts that the kernel has logged no warning, unknown NMI or MSR error.
    pub fn assert_clean_log(&mut self) {
        assert_clean(&self.sh(WARNINGS));
    }
}

impl Deref for Guest {
    type Target = Vm;

    fn deref(&self) -> &Vm {
        &self.vm
    }
}

impl DerefMut for Guest {
    fn deref_mut(&mut self) -> &mut Vm {
        &mut self.vm
    }
}
