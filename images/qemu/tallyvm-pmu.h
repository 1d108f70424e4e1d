/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A model of the AMD core PMU for QEMU's x86 emulator: its per-CPU state.
 */
#ifndef TALLYVM_PMU_H
#define TALLYVM_PMU_H

#define PMU_COUNTERS 6

/* A mode is PMU_MODE_USER and PMU_MODE_GUEST, each set or clear. */
#define PMU_MODE_USER  1
#define PMU_MODE_GUEST 2
#define PMU_MODES      4

/* Every instruction is of one kind, and every event is a sum over kinds. */
typedef enum PmuKind {
    PMU_PLAIN,
    PMU_JCC,
    PMU_JCC_TAKEN,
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
} PmuKind;

/* An instruction's kind rides above cc_op in its unwind data. */
#define PMU_KIND_SHIFT 8

/* What the PMU does wrong on purpose. images/src/lab/cpu.rs has the same list. */
typedef enum PmuFault {
    PMU_FAULT_NONE,
    PMU_FAULT_MISCOUNT,
    PMU_FAULT_NO_PMI,
    PMU_FAULT_IGNORE_GUEST_ONLY,
} PmuFault;

typedef struct PmuCounter {
    uint64_t select;
    uint64_t value;  /* as of `origin` */
    uint64_t origin; /* the selected event's total when `value` was taken */
} PmuCounter;

typedef struct PmuState {
    /* Generated code adds to these two. */
    uint64_t retired[PMU_MODES];
    /* PMU_PLAIN is not kept, and PMU_JCC includes the taken ones. */
    uint64_t by_kind[PMU_MODES][PMU_KINDS];

    /* No counter can overflow before `retired` reaches this. */
    uint64_t check_at[PMU_MODES];
    /* Instructions, over all modes, at which a late interrupt is due; or 0. */
    uint64_t interrupt_at;
    PmuCounter counter[PMU_COUNTERS];
    /* PerfMonV2's global registers. Control is inverted, so that reset enables all. */
    uint64_t stopped;
    uint64_t overflowed;
} PmuState;

static inline int pmu_mode(uint32_t hflags)
{
    return ((hflags & HF_CPL_MASK) ? PMU_MODE_USER : 0) |
           ((hflags & HF_GUEST_MASK) ? PMU_MODE_GUEST : 0);
}

/* Uncounts an instruction that faulted, was intercepted or will run again. */
static inline void pmu_take_back(PmuState *pmu, uint32_t hflags, PmuKind kind)
{
    pmu->retired[pmu_mode(hflags)]--;
    pmu->by_kind[pmu_mode(hflags)][kind] -= kind != PMU_PLAIN;
}

/* `opcode` has 0x100 added if it follows 0x0f; `reg` is ModRM's reg field. */
PmuKind pmu_classify(int opcode, int reg, bool locked);

/* Each returns false if the register is not the PMU's. */
bool pmu_rdmsr(CPUArchState *env, uint32_t msr, uint64_t *value);
bool pmu_wrmsr(CPUArchState *env, uint32_t msr, uint64_t value);
bool pmu_rdpmc(CPUArchState *env, uint32_t index, uint64_t *value);

/* Leaves the answer alone if the leaf is not the PMU's. */
void pmu_cpuid(CPUArchState *env, uint32_t leaf, uint32_t *eax, uint32_t *edx);

#endif
