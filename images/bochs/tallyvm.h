// SPDX-License-Identifier: LGPL-2.1-or-later
//
// What the hooks in Bochs call: the lab's board, its CPU's identity, and its PMU.

#ifndef TALLYVM_H
#define TALLYVM_H

class BX_CPU_C;
class bxInstruction_c;
struct cpuid_function_t;

// tallyvm-board.cc

// A number that images/src/lab/bochs has put in the environment.
Bit64u lab_setting(const char *name);
// Maps the lab's RAM, with `extra` private bytes after it.
Bit8u *lab_map_ram(Bit64u size, Bit64u extra);
// Enters the kernel, and runs the CPUs in turn.
void lab_run();
// Lets another CPU run, if one has work. The running one is waiting for it.
void lab_pause();
// Asks the running CPU to return from cpu_loop().
extern bool lab_slice_has_ended;

// tallyvm-cpu.cc

struct LabModel {
  Bit32u signature;  // of the Bochs model, whatever CPUID is made to say
  unsigned pmu_version, general_counters, fixed_counters;
  bool is_hybrid;
  Bit64u arch_capabilities;
};

const LabModel &lab_model();
// Corrects what Bochs has answered.
void lab_cpuid(BX_CPU_C *cpu, Bit32u leaf, Bit32u subleaf, cpuid_function_t *answer);

enum LabAccess { LAB_NOT_MINE, LAB_DONE, LAB_FAULT };
LabAccess lab_rdmsr(BX_CPU_C *cpu, Bit32u msr, Bit64u *value);

// tallyvm-pmu.cc

// Every instruction is of one kind, and every event is a sum over kinds.
enum PmuKind {
  PMU_PLAIN,
  PMU_JCC,        // not taken
  PMU_JCC_TAKEN,  // follows PMU_JCC: see BX_COMMIT_INSTRUCTION
  PMU_JUMP,
  PMU_JUMP_INDIRECT,
  PMU_CALL,
  PMU_CALL_INDIRECT,
  PMU_RETURN,
  PMU_FAR,
  PMU_MULTIPLY,
  PMU_DIVIDE,
  PMU_LOCKED,
  PMU_KINDS
};

// The part of a CPU's PMU that every instruction touches.
struct PmuTally {
  // Instructions retired since the counters were last brought up to date.
  Bit64u retired[PMU_KINDS];
  // The CPU calls pmu_check() when its icount reaches this, or its CPL is not `cpl`.
  Bit64u check_at;
  unsigned cpl;
};

PmuKind pmu_classify(const bxInstruction_c *i);
bool pmu_exists();
void pmu_check(BX_CPU_C *cpu);
LabAccess pmu_rdmsr(BX_CPU_C *cpu, Bit32u msr, Bit64u *value);
LabAccess pmu_wrmsr(BX_CPU_C *cpu, Bit32u msr, Bit64u value);
bool pmu_rdpmc(BX_CPU_C *cpu, Bit32u index, Bit64u *value);
// All the instructions that the CPU has retired, whatever its counters did.
Bit64u pmu_all_retired(BX_CPU_C *cpu);

#endif
