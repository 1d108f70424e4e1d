//! The public items of commit 465e866, generated from rustdoc's JSON. Never edit them.

mod images {
    use tallyvm_images::{Cache, Kernel, Layout, Share, apt, cache, init, initramfs, kernel, kmod, lab, layout,
        modules_disk, session, tool};
    use tallyvm_images::{apt::Error as _, cache::Cache as _, cache::Error as _, init::BOOT_DISK as _,
        init::COMPLAINT as _, init::KERNEL_ARGS as _, init::OFFLINE_ARGS as _, init::is_guest_init as _, init::main
        as _, initramfs::Error as _, initramfs::ModuleError as _, initramfs::Needs as _, initramfs::build as _,
        initramfs::build_for as _, initramfs::build_for_paravirt as _, kernel::Error as _, kernel::HeadersError as
        _, kernel::ImageError as _, kernel::Kernel as _, kmod::Error as _, kmod::GUEST as _, kmod::HOST as _,
        kmod::Kmod as _, lab::BuildError as _, lab::Config as _, lab::Error as _, lab::Flavour as _,
        lab::HOST_CONFIG_FOLDER as _, lab::Lab as _, lab::QemuError as _, layout::Error as _, layout::Export as _,
        layout::Layout as _, layout::Mount as _, layout::Share as _, modules_disk::Error as _, modules_disk::SERIAL
        as _, modules_disk::build as _, session::Error as _, session::Handle as _, session::Outcome as _,
        session::PORT_NAME as _, session::Plan as _, session::Session as _, session::Symlink as _, session::User as
        _, session::splice as _, tool::Error as _};
    methods!(Cache: open, at, path);
    traits!(Cache: Clone, Debug, Send, Sync);
    methods!(Kernel: find_default, from_package, from_file, release, image, modules, elf);
    traits!(Kernel: Clone, Debug, Send, Sync);
    fields!(Layout: exports, mounts, cwd);
    methods!(Layout: new, shares_only, on_disk);
    traits!(Layout: Clone, Debug, Send, Sync);
    fields!(Share: host, guest, writable);
    methods!(Share: parse);
    traits!(Share: Clone, Debug, Eq, FromStr, Send, Sync);
    variants!(apt::Error: Io(_, _), Tool(_));
    traits!(apt::Error: Debug, Display, Send, Sync);
    methods!(cache::Cache: open, at, path);
    traits!(cache::Cache: Clone, Debug, Send, Sync);
    variants!(cache::Error: NoHome, Io(_, _));
    traits!(cache::Error: Debug, Display, Send, Sync);
    variants!(initramfs::Error: Program(_, _), Modules(_), Kmod(_), Cache(_));
    traits!(initramfs::Error: Debug, Display, Send, Sync);
    variants!(initramfs::ModuleError: NoFolder { release: _, options: _ }, Missing { module: _, folder: _, option: _
        }, Read(_, _), Kernel(_));
    traits!(initramfs::ModuleError: Debug, Display, Send, Sync);
    fields!(initramfs::Needs: paravirt, disk, network);
    traits!(initramfs::Needs: Clone, Copy, Debug, Default, Send, Sync);
    variants!(kernel::Error: Read(_, _), Image(_, _), HostKernelUnreadable(_), NoHostKernel(_), NoSuchPackage(_),
        NotAKernelPackage(_), Download(_, _), Offline(_), Cache(_));
    traits!(kernel::Error: Debug, Display, Send, Sync);
    variants!(kernel::HeadersError: Missing(_, _), Download(_, _), Offline(_), Cache(_));
    traits!(kernel::HeadersError: Debug, Display, Send, Sync);
    variants!(kernel::ImageError: Foreign, Truncated { actual: _, expected: _ }, Corrupt(_), Io(_));
    traits!(kernel::ImageError: Debug, Display, Send, Sync);
    methods!(kernel::Kernel: find_default, from_package, from_file, release, image, modules, elf);
    traits!(kernel::Kernel: Clone, Debug, Send, Sync);
    variants!(kmod::Error: Tools(_, _), Compile(_, _, _), Headers(_), Cache(_));
    traits!(kmod::Error: Debug, Display, Send, Sync);
    methods!(kmod::Kmod: build, compile);
    traits!(kmod::Kmod: Send, Sync);
    variants!(lab::BuildError: Override(_), NoApt, MissingPackages(_), NoSource, Download(_), Compile(_), Cache(_));
    traits!(lab::BuildError: Debug, Display, Send, Sync);
    fields!(lab::Config: flavour, cpus, memory, kernel, perfmon_v2, is_steady, is_peer, host_kmod, shares, verbose,
        timeout);
    methods!(lab::Config: new);
    traits!(lab::Config: Clone, Debug, Send, Sync);
    variants!(lab::Error: PlainHasOneCpu, Cpus(_), Memory, CurrentFolder(_), OwnPath(_), Vanished(_), Build(_),
        Initramfs(_), Kernel(_), Layout(_), Qemu(_), Session(_));
    traits!(lab::Error: Debug, Display, Send, Sync);
    variants!(lab::Flavour: Plain, Pmu);
    methods!(lab::Flavour: current, guest_kernel_args, is_built);
    traits!(lab::Flavour: Clone, Copy, Debug, Display, Eq, Send, Sync);
    methods!(lab::Lab: boot, plan, handle, run);
    variants!(lab::QemuError: NotInstalled, Spawn(_, _), Skid(_), Share(_));
    traits!(lab::QemuError: Debug, Display, Send, Sync);
    variants!(layout::Error: Syntax, MountPoint(_), Duplicate(_), Missing(_, _), NotAFolder(_));
    traits!(layout::Error: Debug, Display, Send, Sync);
    fields!(layout::Export: tag, path, writable);
    traits!(layout::Export: Clone, Debug, Eq, Send, Sync);
    fields!(layout::Layout: exports, mounts, cwd);
    methods!(layout::Layout: new, shares_only, on_disk);
    traits!(layout::Layout: Clone, Debug, Send, Sync);
    fields!(layout::Mount: tag, path, writable);
    traits!(layout::Mount: Clone, Debug, Eq, Send, Sync);
    fields!(layout::Share: host, guest, writable);
    methods!(layout::Share: parse);
    traits!(layout::Share: Clone, Debug, Eq, FromStr, Send, Sync);
    variants!(modules_disk::Error: NoTool(_), Tool(_), Cache(_));
    traits!(modules_disk::Error: Debug, Display, Send, Sync);
    variants!(session::Error: Setup(_), Output(_), Protocol(_));
    traits!(session::Error: Debug, Display, Send, Sync);
    methods!(session::Handle: connect, cancel, guest_stopped);
    traits!(session::Handle: Clone, Send, Sync);
    variants!(session::Outcome: Exited(_), Signalled(_), CannotRun { code: _, message: _ }, Interrupted(_),
        SetupFailed(_), Vanished, TimedOut, Cancelled);
    methods!(session::Outcome: exit_code);
    traits!(session::Outcome: Clone, Debug, Eq, Send, Sync);
    fields!(session::Plan: command, env, cwd, user, umask, hostname, is_on_disk, hidden, mounts, symlinks, sysctls);
    methods!(session::Plan: new, on_disk, var);
    traits!(session::Plan: Clone, Debug, Default, Eq, Send, Sync);
    methods!(session::Session: new, handle, set_timeout);
    traits!(session::Session: Send);
    fields!(session::Symlink: path, target);
    traits!(session::Symlink: Clone, Debug, Eq, Send, Sync);
    fields!(session::User: uid, gid, groups);
    methods!(session::User: current);
    traits!(session::User: Clone, Debug, Default, Eq, Send, Sync);
    variants!(tool::Error: Spawn(_, _), Failed { program: _, status: _, tail: _ });
    traits!(tool::Error: Debug, Display, Send, Sync);
}

mod jail {
    use tallyvm_jail::{Error, Role, enter};
    traits!(Error: Debug, Display, Send, Sync);
    variants!(Role: Vmm, FileServer, Vcpu, EventLoop, Disk);
    traits!(Role: Clone, Copy, Debug, Eq, Send, Sync);
}

mod machine {
    use tallyvm_machine::{Config, Disk, Error, Exit, Feed, Handle, KernelKind, LastBranch, LeaseStatus, LossReport,
        MAX_CPUS, Mac, Machine, Model, OnLoss, Share, SourceKind, Stretch, Tap, Trace, VcpuStats, VpmuOptions,
        VpmuStatus, control, host, map_large_blocks, snapshot};
    use tallyvm_machine::{control::Answer as _, control::Claim as _, control::Client as _, control::Error as _,
        control::Name as _, control::RUNTIME_DIR_VARIABLE as _, control::Request as _, control::Response as _,
        control::Sampling as _, control::Server as _, control::Service as _, control::Status as _, control::Vm as _,
        control::default_socket_path as _, control::exchange as _, control::receive as _, control::running as _,
        control::send as _, host::Kvm as _, host::answers_rdpmc as _, host::counters as _, host::kvm as _,
        host::reservable_counters as _, host::vendor as _, snapshot::Destination as _, snapshot::Error as _,
        snapshot::Snapshot as _, snapshot::receive as _};
    fields!(Config: cpus, memory, kernel, initrd, cmdline, console, console_input, session, shares, disks, taps,
        vpmu, lease, snapshot, on_reset, is_jailed);
    traits!(Config: Send);
    methods!(Disk: open, built_in, path, is_writable);
    traits!(Disk: Clone, Send, Sync);
    variants!(Error: KvmDenied, KvmAbsent(_), OutOfRange { what: _, asked: _, least: _, most: _ }, Boot(_), Vpmu(_),
        Disk(_), Tap(_), Snapshot(_), Jail(_), Guest { reason: _, rip: _ }, FileServer(_), Unresponsive, Booting,
        NoProcesses, Traced, Private(_), Host { action: _, source: _ });
    traits!(Error: Debug, Display, Send, Sync);
    variants!(Exit: PowerOff, Reset, TripleFault, Code(_), Stopped, CounterLoss);
    traits!(Exit: Clone, Copy, Debug, Eq, Send, Sync);
    methods!(Feed: serve);
    traits!(Feed: Send);
    methods!(Handle: stop, press_power_button, reboot, may_snapshot, pause, resume, vcpu_stats, switches, feed,
        trace, may_trace, audit, lease, last_branches, vpmu, serves_user_rdpmc);
    traits!(Handle: Clone, Send, Sync);
    variants!(KernelKind: BzImage, LinuxElf, BareElf, Multiboot);
    methods!(KernelKind: probe, is_linux);
    traits!(KernelKind: Clone, Copy, Debug, Eq, Send, Sync);
    fields!(LastBranch: vcpu, branch, functions);
    traits!(LastBranch: Clone, Debug, Send, Sync);
    fields!(LeaseStatus: tenant, counters, shortfall, connected);
    traits!(LeaseStatus: Clone, Debug, Eq, Send, Sync);
    fields!(LossReport: kind, event, count, message);
    traits!(LossReport: Clone, Debug, Eq, Send, Sync);
    traits!(Mac: Clone, Copy, Debug, Display, Eq, FromStr, Send, Sync);
    methods!(Machine: new, handle, run);
    traits!(Machine: Send);
    variants!(Model: Registers(_), Paravirt, Native);
    traits!(Model: Clone, Copy, Debug, Display, Eq, Send, Sync);
    variants!(OnLoss: Warn, Fail);
    traits!(OnLoss: Clone, Copy, Debug, Default, Eq, Send, Sync);
    fields!(Share: tag, backend);
    traits!(Share: Send, Sync);
    variants!(SourceKind: Hardware, Clock, Exact);
    traits!(SourceKind: Clone, Copy, Debug, Display, Eq, Send, Sync);
    some_fields!(Stretch: vcpu, task, mappings, branches);
    traits!(Stretch: Send, Sync);
    methods!(Tap: open);
    traits!(Tap: Clone, Send, Sync);
    methods!(Trace: receive, kernel_function, stop);
    traits!(Trace: Send);
    fields!(VcpuStats: time, running, polling, successful_polls, queued, exits);
    traits!(VcpuStats: Clone, Debug, Default, Send, Sync);
    fields!(VpmuOptions: model, source, counters, cpu, bts, only_steps, on_loss);
    methods!(VpmuOptions: HELP);
    traits!(VpmuOptions: Clone, Debug, Default, Display, Eq, FromStr, Send, Sync);
    fields!(VpmuStatus: model, source, reserved, counters, estimated, interrupts, dropped_branches, losses);
    traits!(VpmuStatus: Clone, Debug, Eq, Send, Sync);
    methods!(control::Claim: new, name, scratch_folder);
    traits!(control::Claim: Send, Sync);
    fields!(control::Client: uid, pid);
    traits!(control::Client: Clone, Copy, Eq, Send, Sync);
    variants!(control::Error: BadName, NameInUse(_), NotPrivate(_), Folder(_, _), Impostor, Timeout, Version(_),
        TooLarge(_), Malformed(_), Io(_));
    traits!(control::Error: Debug, Display, Send, Sync);
    traits!(control::Name: Clone, Debug, Display, Eq, FromStr, Ord, Send, Sync);
    variants!(control::Request: Status, Stop, Snapshot { copies_disks: _ }, Vcpus, Feed, Switches, Record(_), Count
        { events: _, host: _ }, Trace { pid: _, branches: _, duration: _ });
    traits!(control::Request: Clone, Debug, Eq, Send, Sync);
    variants!(control::Response: Status(_), Vcpus { vcpus: _ }, Feed { folders: _, kernel: _ }, Elsewhere, Done,
        Refused { reason: _ });
    traits!(control::Response: Clone, Send, Sync);
    fields!(control::Sampling: event, frequency, period, symbols, host);
    traits!(control::Sampling: Clone, Debug, Default, Eq, Send, Sync);
    methods!(control::Server: start, claim);
    traits!(control::Server: Send, Sync);
    fields!(control::Status: cpus, memory, uptime, started, emulated, vpmu, lease);
    traits!(control::Status: Clone, Send, Sync);
    methods!(control::Vm: name, owner, is_alive, pid, ask, connect);
    traits!(control::Vm: Send, Sync);
    variants!(host::Kvm: Usable, Absent(_), Denied(_));
    traits!(host::Kvm: Debug, Send, Sync);
    methods!(snapshot::Destination: new);
    traits!(snapshot::Destination: Send, Sync);
    variants!(snapshot::Error: Shares, Occupied(_), Irreplaceable(_, _), Busy(_), Write(_, _), BrokenOff(_), Read(_,
        _), Damaged(_, _), Inconsistent(_), Version(_), Unrunnable(_), OtherDisk { path: _, remedy: _ }, OwnCopy(_),
        DiskInUse { path: _, remedy: _ }, Count(_, _), Differs(_, _));
    traits!(snapshot::Error: Debug, Display, Send, Sync);
    methods!(snapshot::Snapshot: open, cpus, memory, kernel, initrd, cmdline, reboots, tenant, vpmu, disks, taps,
        has_taps);
    traits!(snapshot::Snapshot: Send, Sync);
}

mod share {
    use tallyvm_share::{Error, Export, Server, is_server, main};
    variants!(Error: Spawn(_), Refused { path: _, reason: _ });
    traits!(Error: Debug, Display, Send, Sync);
    fields!(Export: path, writable, is_jailed);
    traits!(Export: Clone, Debug, Eq, Send, Sync);
    methods!(Server: spawn);
    traits!(Server: Debug, Send, Sync);
}

mod broker {
    use vpmu_broker::{Config, Error, EtcdConfig, named_socket, run};
    fields!(Config: policy, socket, state, etcd, metrics);
    traits!(Config: Send, Sync);
    variants!(Error: Policy(_, _), Read(_, _), State(_, _), Listen(_, _), InUse(_), Store(_), Record(_), Etcd(_),
        Usage(_), Io(_));
    traits!(Error: Debug, Display, Send, Sync);
    fields!(EtcdConfig: urls, ca, identity, lease);
    traits!(EtcdConfig: Send, Sync);
}

mod capture {
    use vpmu_capture::{Count, Error, Event, EventCounts, Meter, Namer, OWN_THREADS, Options, Rate, Recorder,
        SNAPSHOT_SIGNAL, Subject, SwitchMeter, Target, Totals, now};
    methods!(Count: value, is_partial);
    traits!(Count: Clone, Copy, Debug, Default, Eq, Send, Sync);
    variants!(Error: Paranoid { level: _, what: _, needed: _ }, Unsupported(_), LockedMemory, Gone, Refused(_),
        Symbols(_), Write(_), Io(_));
    traits!(Error: Debug, Display, Send, Sync);
    variants!(Event: Generic(_), Raw(_), Clock);
    traits!(Event: Clone, Copy, Debug, Display, Eq, FromStr, Send, Sync);
    fields!(EventCounts: event, counts);
    traits!(EventCounts: Clone, Debug, Default, Send, Sync);
    methods!(Meter: of_vm, of_host, poll, read, ignore_exits, exits);
    methods!(Namer: new, function);
    traits!(Namer: Send);
    fields!(Options: event, rate, symbols, emulated);
    traits!(Options: Clone, Debug, Send, Sync);
    variants!(Rate: Frequency(_), Period(_));
    methods!(Rate: HIGHEST_FREQUENCY, SHORTEST_PERIOD);
    traits!(Rate: Clone, Copy, Debug, Eq, Send, Sync);
    methods!(Recorder: attach, switches, attach_host, merge, note, has_vms, has_failed, round, finish);
    traits!(Subject: Clone, Copy, Send, Sync);
    methods!(SwitchMeter: new, poll, read);
    traits!(SwitchMeter: Send);
    fields!(Target: name, vmm, feed, folders, kernel);
    traits!(Target: Send, Sync);
    fields!(Totals: samples, lost, had_wrong_symbols);
    traits!(Totals: Debug, Send, Sync);
}

mod core {
    use vpmu_core::{Allowance, Architectural, Branch, BranchTrace, Consumption, Cpuid, Delivery, Event, EventKind,
        Fault, Followed, Headroom, Health, Identity, InterruptPool, InterruptSink, Layout, Leaf, LinearMemory, Loss,
        LossKind, MAX_INTERRUPTS_PER_SECOND, Meter, NO_ALARM, Reading, Refusal, Retired, Rings, Saved, Source,
        Vendor, Vpmu, paravirt};
    use vpmu_core::{paravirt::DOORBELL as _, paravirt::GuestRam as _, paravirt::MAX_COUNTERS as _,
        paravirt::Paravirt as _, paravirt::Saved as _};
    fields!(Allowance: counters, meters, events, interrupts_per_second, pool, branch_trace);
    methods!(Allowance: allows);
    traits!(Allowance: Clone, Debug, Default, Send, Sync);
    variants!(Architectural: Cycles, Instructions, BusCycles, CacheReferences, CacheMisses, Branches, BranchMisses,
        RefCycles);
    methods!(Architectural: ALL);
    traits!(Architectural: Clone, Copy, Debug, Display, Eq, Send, Sync);
    fields!(Branch: from, to);
    traits!(Branch: Clone, Copy, Debug, Eq, Send, Sync);
    variants!(BranchTrace: Wide, ByMode);
    traits!(BranchTrace: Clone, Copy, Debug, Eq, Send, Sync);
    fields!(Consumption: counter_time, held_back, denials);
    traits!(Consumption: Clone, Copy, Debug, Default, Eq, Send, Sync);
    methods!(Cpuid: leaf, hide_pmu, advertise, advertise_paravirt, impersonate);
    traits!(Cpuid: Clone, Debug, Eq, Send, Sync);
    variants!(Delivery: Delivered, Masked);
    traits!(Delivery: Clone, Copy, Debug, Eq, Send, Sync);
    fields!(Event: kind, rings);
    methods!(Event: parse);
    traits!(Event: Clone, Copy, Debug, Display, Eq, Send, Sync);
    variants!(EventKind: Architectural(_), Generic(_), Cache(_), Raw { vendor: _, config: _ });
    methods!(EventKind: named, parse, encoding);
    traits!(EventKind: Clone, Copy, Debug, Display, Eq, Send, Sync);
    traits!(Fault: Clone, Copy, Debug, Eq, Send, Sync);
    fields!(Headroom: instructions, records);
    traits!(Headroom: Clone, Copy, Debug, Eq, Send, Sync);
    variants!(Health: Counting, Throttled, Stolen);
    traits!(Health: Clone, Copy, Debug, Eq, Send, Sync);
    variants!(Identity: Generic(_), Skylake, SapphireRapids);
    methods!(Identity: vendor);
    traits!(Identity: Clone, Copy, Debug, Eq, Send, Sync);
    methods!(InterruptPool: new, set_rate);
    traits!(InterruptPool: Debug, Send, Sync);
    methods!(Layout: general_range, within, with_branch_trace, has_branch_trace, vendor, general, fixed,
        msr_ranges);
    traits!(Layout: Clone, Copy, Debug, Eq, Send, Sync);
    fields!(Leaf: function, index, eax, ebx, ecx, edx);
    traits!(Leaf: Clone, Copy, Debug, Default, Eq, Send, Sync);
    fields!(Loss: kind, event);
    traits!(Loss: Clone, Copy, Debug, Eq, Send, Sync);
    variants!(LossKind: Unsupported, Multiplexed, Starved, Stolen, Throttled, RateCapped, Followed, BranchesDropped,
        Denied, OverQuota, TraceDenied);
    traits!(LossKind: Clone, Copy, Debug, Eq, Send, Sync);
    fields!(Reading: count, health);
    traits!(Reading: Clone, Copy, Debug, Eq, Send, Sync);
    variants!(Refusal: Unsupported, Busy);
    traits!(Refusal: Clone, Copy, Debug, Eq, Send, Sync);
    fields!(Retired: instructions, branches);
    methods!(Retired: ONE);
    traits!(Retired: Clone, Copy, Debug, Default, Eq, Send, Sync);
    methods!(Rings: KERNEL, USER, empty, all, bits, from_bits, from_bits_truncate, from_bits_retain, from_name,
        is_empty, is_all, intersects, contains, insert, remove, toggle, set, intersection, union, difference,
        symmetric_difference, complement, iter, iter_names, of);
    traits!(Rings: Clone, Copy, Debug, Default, Eq, Send, Sync);
    traits!(Saved: Clone, Debug, Eq, Send, Sync);
    variants!(Vendor: Intel, Amd);
    traits!(Vendor: Clone, Copy, Debug, Display, Eq, Send, Sync);
    methods!(Vpmu: new, set_allowance, consumption, read_msr, write_msr, rdpmc, counts_instructions, retire, poll,
        take_losses, save, restore);
    traits!(paravirt::Saved: Clone, Debug, Eq, Send, Sync);
}

mod guest {
    use vpmu_guest::{AddressSpace, Findings, Inspector, KernelFrame, LinearAddress, Mapping, Observer, Page,
        PagingRegisters, Registers, Snapshot, Stack, SymbolTable, Task, VcpuState, feed};
    use vpmu_guest::{feed::Decoder as _, feed::Encoder as _, feed::Item as _, feed::Sighting as _, feed::TooLarge as
        _};
    methods!(AddressSpace: new, translate, walk, read_into, write_pair, write);
    traits!(AddressSpace: Clone, Copy, Send, Sync);
    fields!(Findings: linux, lacks);
    traits!(Findings: Clone, Debug, Default, Eq, Send, Sync);
    methods!(Inspector: learn, findings, entry_text, panic, is_booting, knows_tasks);
    traits!(Inspector: Default, Send, Sync);
    fields!(KernelFrame: module, offset, name);
    traits!(KernelFrame: Clone, Debug, Eq, Send, Sync);
    methods!(LinearAddress: plus);
    traits!(LinearAddress: Clone, Copy, Debug, Eq, Send, Sync);
    fields!(Mapping: start, end, base, path, id, image);
    methods!(Mapping: of_file, of_vdso, anonymous);
    traits!(Mapping: Clone, Debug, Eq, Send, Sync);
    methods!(Observer: new, task, kernel_function, snapshot);
    traits!(Observer: Send, Sync);
    fields!(Page: physical, is_writable, is_users, is_executable, is_accessed, is_dirty, key);
    traits!(Page: Clone, Copy, Debug, Eq, Send, Sync);
    fields!(PagingRegisters: cr0, cr3, cr4, efer);
    methods!(PagingRegisters: is_long_mode, is_canonical);
    traits!(PagingRegisters: Clone, Copy, Debug, Default, Send, Sync);
    fields!(Registers: ip, sp, bp, dx, di, r10, r13);
    traits!(Registers: Clone, Copy, Debug, Default, Eq, Send, Sync);
    fields!(Snapshot: in_kernel, was_followed, task, kernel, stack, mappings);
    traits!(Snapshot: Clone, Debug, Default, Send, Sync);
    fields!(Stack: ip, sp, bp, is_64_bit, start, bytes);
    traits!(Stack: Clone, Debug, Default, Eq, Send, Sync);
    methods!(SymbolTable: push, sort, name);
    traits!(SymbolTable: Default, Send, Sync);
    fields!(Task: pid, tid, name);
    traits!(Task: Clone, Debug, Eq, Send, Sync);
    fields!(VcpuState: registers, paging, in_kernel, is_64_bit, kernel_gs_base, idt);
    traits!(VcpuState: Clone, Copy, Debug, Default, Send, Sync);
    methods!(feed::Decoder: decode);
    traits!(feed::Decoder: Default, Send, Sync);
    methods!(feed::Encoder: encode);
    traits!(feed::Encoder: Default, Send, Sync);
    variants!(feed::Item: Findings(_), Sighting(_));
    traits!(feed::Item: Debug, Send, Sync);
    fields!(feed::Sighting: vcpu, since, until, snapshot);
    traits!(feed::Sighting: Clone, Debug, Default, Send, Sync);
    traits!(feed::TooLarge: Debug, Display, Send, Sync);
}

mod lease {
    use vpmu_lease::{Connection, Connector, Error, Events, Holder, Introspect, Lease, Limits, Terms, Tier, Usage,
        protocol};
    use vpmu_lease::{protocol::Applicant as _, protocol::Ask as _, protocol::HostLimits as _, protocol::MAX_REPLY as
        _, protocol::MAX_REQUEST as _, protocol::Malformed as _, protocol::Notice as _, protocol::NoticeKind as _,
        protocol::PolicyView as _, protocol::Reply as _, protocol::Request as _, protocol::TenantView as _,
        protocol::UsageView as _, protocol::VERSION as _, protocol::body_size as _, protocol::encode as _};
    methods!(Connection: dial, new, call, send, receive);
    traits!(Connection: Send, Sync);
    variants!(Error: Down(_), Refused(_), Malformed(_), Unexpected);
    traits!(Error: Debug, Display, Send, Sync);
    variants!(Events: Tier(_), List(_));
    methods!(Events: resolve);
    traits!(Events: Clone, Debug, Display, Eq, Send, Sync);
    variants!(Introspect: None, Kernel, Full);
    methods!(Introspect: NAMES);
    traits!(Introspect: Clone, Copy, Debug, Display, Eq, Ord, Send, Sync);
    methods!(Lease: join, join_or_wait, take, probe, hand_to, notice, terms, end_of, generation, is_connected, end);
    traits!(Lease: Send, Sync);
    fields!(Limits: counters, events, samples_per_second, bts, weight, introspect, fleet_counters,
        counter_hours_per_day);
    traits!(Limits: Clone, Debug, Default, Send, Sync);
    fields!(Terms: tenant, limits, counters, shortfall, host_counters, samples_per_second, until);
    methods!(Terms: none, allowance, allow_the_same);
    traits!(Terms: Clone, Debug, Send, Sync);
    variants!(Tier: Architectural, Standard, All);
    methods!(Tier: NAMES);
    traits!(Tier: Clone, Copy, Debug, Eq, Send, Sync);
    fields!(Usage: counter_microseconds, samples, drops, denials);
    methods!(Usage: plus, since);
    traits!(Usage: Clone, Copy, Debug, Default, Eq, Send, Sync);
    fields!(protocol::Applicant: tenant, vm, vcpus);
    traits!(protocol::Applicant: Clone, Debug, Send, Sync);
    fields!(protocol::Ask: wanted, least, needs_bts, resumed, stamp);
    traits!(protocol::Ask: Clone, Copy, Debug, Default, Send, Sync);
    fields!(protocol::HostLimits: counters, samples_per_second);
    traits!(protocol::HostLimits: Clone, Copy, Debug, Default, Eq, Send, Sync);
    variants!(protocol::Malformed: Version(_), TooLarge(_, _), Body(_));
    traits!(protocol::Malformed: Debug, Display, Send, Sync);
    fields!(protocol::Notice: kind, detail);
    traits!(protocol::Notice: Clone, Debug, Send, Sync);
    variants!(protocol::NoticeKind: Denied, Profiled, Traced);
    traits!(protocol::NoticeKind: Clone, Copy, Debug, Eq, Send, Sync);
    fields!(protocol::PolicyView: host, tenants);
    traits!(protocol::PolicyView: Clone, Debug, Send, Sync);
    variants!(protocol::Reply: Terms(_), Granted { size: _, terms: _ }, Pmu { events: _, counters: _ }, Opened,
        Policy(_), Usage { tenants: _ }, Done, Refused { reason: _ });
    traits!(protocol::Reply: Clone, Debug, Send, Sync);
    variants!(protocol::Request: Join(_), Take(_), Report { stamp: _, usage: _ }, Notice(_), Probe, Open { thread:
        _, event: _ }, List, Usage, Set { tenant: _, values: _ });
    traits!(protocol::Request: Clone, Debug, Send, Sync);
    fields!(protocol::TenantView: users, groups, limits, overridden);
    traits!(protocol::TenantView: Clone, Debug, Default, Send, Sync);
    fields!(protocol::UsageView: total, today, leases, counters);
    traits!(protocol::UsageView: Clone, Copy, Debug, Default, Send, Sync);
}

mod perf {
    use vpmu_perf::{Event, Ring, Scope, abi, attributes, paranoia};
    methods!(Event: open, signal, set_period, set_enabled);
    traits!(Event: Send, Sync);
    methods!(Ring: new, last_count, live_count, is_empty);
    variants!(Scope: Caller, Thread(_), Cpu(_));
    traits!(Scope: Clone, Copy, Debug, Eq, Send, Sync);
}

mod profile {
    use vpmu_profile::{Error, Filter, Format, Hot, Layer, Live, NoMatch, Profile, State, UnknownFormat,
        UnknownState, inert, is_suspect, recording, symbols};
    use vpmu_profile::{recording::Error as _, recording::ExitCost as _, recording::FrameId as _, recording::Merger
        as _, recording::Object as _, recording::ObjectId as _, recording::Sample as _, recording::Source as _,
        recording::SourceId as _, recording::Switches as _, recording::Writer as _, symbols::Binary as _,
        symbols::Error as _, symbols::Head as _, symbols::Store as _, symbols::build_id_in_notes as _};
    variants!(Error: Io(_), Empty, Foreign, Newer(_), Zeroed(_), Damaged(_));
    traits!(Error: Debug, Display, Send, Sync);
    fields!(Filter: vm, state, comm);
    traits!(Filter: Clone, Debug, Default, Send, Sync);
    variants!(Format: Text, Folded, Svg, Pprof, Perf);
    methods!(Format: of_file, is_binary);
    traits!(Format: Clone, Copy, Debug, Eq, FromStr, Send, Sync);
    fields!(Hot: vm, state, comm, function, samples);
    traits!(Hot: Clone, Debug, Eq, Send, Sync);
    variants!(Layer: GuestUser, GuestKernel, HostUser, HostKernel);
    methods!(Layer: is_guest);
    traits!(Layer: Clone, Copy, Debug, Eq, Hash, Ord, Send, Sync);
    methods!(Live: feed, take_hottest);
    traits!(Live: Default, Send, Sync);
    traits!(NoMatch: Debug, Display, Send, Sync);
    methods!(Profile: samples, lost_samples, caveats, retain, symbolize);
    traits!(Profile: Default, Send, Sync);
    variants!(State: GuestUser, GuestKernel, Hypervisor, Host);
    methods!(State: ALL, name);
    traits!(State: Clone, Copy, Debug, Display, Eq, FromStr, Hash, Ord, Send, Sync);
    traits!(UnknownFormat: Debug, Display, Send, Sync);
    traits!(UnknownState: Debug, Display, Send, Sync);
    variants!(recording::Error: Io(_), Empty, Foreign, Newer(_), Zeroed(_), Damaged(_));
    traits!(recording::Error: Debug, Display, Send, Sync);
    fields!(recording::ExitCost: count, nanoseconds);
    traits!(recording::ExitCost: Clone, Copy, Debug, Default, Eq, Send, Sync);
    traits!(recording::FrameId: Clone, Copy, Debug, Eq, Hash, Send, Sync);
    methods!(recording::Merger: has_ended);
    traits!(recording::Merger: Default, Send, Sync);
    fields!(recording::Object: layer, path, id);
    traits!(recording::Object: Clone, Debug, Eq, Hash, Send, Sync);
    traits!(recording::ObjectId: Clone, Copy, Debug, Eq, Hash, Send, Sync);
    some_fields!(recording::Sample: source, time, vcpu, state, pid, tid, comm, exit, frames);
    traits!(recording::Sample: Clone, Copy, Debug, Send, Sync);
    fields!(recording::Source: vm, event, period, emulated);
    traits!(recording::Source: Clone, Debug, Eq, Send, Sync);
    traits!(recording::SourceId: Clone, Copy, Debug, Eq, Hash, Send, Sync);
    fields!(recording::Switches: guest, hypervisor, stolen, preemptions, migrations, lost, exits);
    methods!(recording::Switches: since);
    traits!(recording::Switches: Clone, Debug, Default, Eq, Send, Sync);
    methods!(symbols::Binary: open, from_bytes, id, name, base_address, is_64_bit, text, eh_frame, eh_frame_hdr);
    traits!(symbols::Binary: Debug, Send, Sync);
    traits!(symbols::Error: Debug, Display, Send, Sync);
    methods!(symbols::Head: parse, read, id, is_64_bit, base);
    traits!(symbols::Head: Clone, Debug, Send, Sync);
    methods!(symbols::Store: new, find, mismatches);
    traits!(symbols::Store: Send);
}

mod session {
    use vpmu_session::{Config, Count, Counter, Counts, Event, Overflow, Record, Rings, Session, State, Target,
        TraceStatus, WhenFull};
    fields!(Config: event, rings, period);
    methods!(Config: user);
    traits!(Config: Clone, Copy, Debug, Eq, Send, Sync);
    fields!(Count: value, counted_ns, missed_ns);
    methods!(Count: exact);
    traits!(Count: Clone, Copy, Debug, Eq, Send, Sync);
    traits!(Counter: Clone, Copy, Debug, Eq, Send, Sync);
    some_fields!(Counts: state);
    traits!(Counts: Clone, Debug, Send, Sync);
    variants!(Event: Hardware(_), Cache(_), Raw(_));
    methods!(Event: CYCLES, INSTRUCTIONS, BRANCHES);
    traits!(Event: Clone, Copy, Debug, Eq, Send, Sync);
    some_fields!(Overflow: counter, value, periods, ip, tid, cpu, time_ns, dropped);
    traits!(Overflow: Clone, Copy, Debug, Eq, Send, Sync);
    variants!(Record: Branch { from: _, to: _ }, Arrives { cpu: _, time_ns: _ }, Departs { cpu: _, time_ns: _ });
    traits!(Record: Clone, Copy, Debug, Eq, Send, Sync);
    methods!(Rings: KERNEL, USER, empty, all, bits, from_bits, from_bits_truncate, from_bits_retain, from_name,
        is_empty, is_all, intersects, contains, insert, remove, toggle, set, intersection, union, difference,
        symmetric_difference, complement, iter, iter_names);
    traits!(Rings: Clone, Copy, Debug, Eq, Send, Sync);
    methods!(Session: configure_trace, trace_status, read_trace, drain_trace, clear_trace, open, available, free,
        configure, write, read, attach, detach, start, stop, overflows);
    traits!(Session: Debug, Send, Sync);
    methods!(State: ATTACHED, STARTED, ENDED, DISPLACED, empty, all, bits, from_bits, from_bits_truncate,
        from_bits_retain, from_name, is_empty, is_all, intersects, contains, insert, remove, toggle, set,
        intersection, union, difference, symmetric_difference, complement, iter, iter_names);
    traits!(State: Clone, Copy, Debug, Eq, Send, Sync);
    variants!(Target: Caller, Thread(_), Cpu(_));
    traits!(Target: Clone, Copy, Debug, Eq, Send, Sync);
    fields!(TraceStatus: indices, dropped);
    traits!(TraceStatus: Clone, Debug, Eq, Send, Sync);
    variants!(WhenFull: Overwrite, Drop { threshold: _ });
    traits!(WhenFull: Clone, Copy, Debug, Eq, Send, Sync);
}

mod source {
    use vpmu_source::{Activity, Attachment, Borrowed, Clock, Error, Exact, Hardware, HostModule, HostPmu, Order,
        Reserved, Switch, SwitchKind, SwitchRing, WakeTimer, host_vendor, lend};
    variants!(Activity: Running(_), Halted);
    traits!(Activity: Clone, Copy, Debug, Eq, Send, Sync);
    methods!(Attachment: reserve, guest_time, hypervisor_time, exits, overflows);
    traits!(Attachment: Send);
    methods!(Borrowed: order, wait);
    traits!(Borrowed: Clone);
    methods!(Clock: new, count_guest_time_of, can_count, entering_guest, left_guest, observe);
    traits!(Clock: Clone);
    variants!(Error: NoPmu, Paranoid(_), Refused(_));
    traits!(Error: Debug, Display, Send, Sync);
    methods!(Exact: can_count);
    traits!(Exact: Send, Sync);
    methods!(Hardware: new);
    methods!(HostModule: PATH, open, pmu, attach);
    traits!(HostModule: Send, Sync);
    methods!(HostPmu: probe, described, events, cpus, free_counters, can_count);
    traits!(HostPmu: Clone, Debug, Send, Sync);
    some_fields!(Order: event);
    methods!(Order: fill);
    traits!(Order: Send, Sync);
    methods!(Reserved: new);
    fields!(Switch: time, cpu, kind, after_loss);
    traits!(Switch: Clone, Copy, Debug, Eq, Send, Sync);
    variants!(SwitchKind: Arrives(_), Preempted, Sleeps, Entry, Exit(_));
    traits!(SwitchKind: Clone, Copy, Debug, Eq, Send, Sync);
    methods!(SwitchRing: new, lost, thread, exit_name);
    traits!(SwitchRing: Send);
    methods!(WakeTimer: new, wake_by);
}

mod trace {
    use vpmu_trace::{Class, Context, Instruction, Interpreter, Registers, Run};
    variants!(Class: Branch { is_conditional: _ }, Interrupt, Repeated, PushFlags, PopFlags, InterruptReturn { size:
        _ }, SystemCall, SystemReturn { size: _ }, Far, DelaysInterrupts, Halt, SetsDebugRegister, Other);
    traits!(Class: Clone, Copy, Debug, Eq, Send, Sync);
    fields!(Context: paging, is_64_bit, level, fs_base, gs_base);
    traits!(Context: Clone, Copy, Debug, Default, Send, Sync);
    fields!(Instruction: length, class);
    methods!(Instruction: LONGEST, decode, returns_in);
    traits!(Instruction: Clone, Copy, Debug, Eq, Send, Sync);
    methods!(Interpreter: new);
    fields!(Registers: general, rip, rflags);
    traits!(Registers: Clone, Copy, Debug, Default, Eq, Send, Sync);
    some_fields!(Run: retired, is_stuck);
    methods!(Run: is_in_shadow);
    traits!(Run: Clone, Copy, Debug, Default, Eq, Send, Sync);
}
