/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A model of the AMD core PMU (APM volume 2, 13.2) for QEMU's x86 emulator.
 *
 * Generated code tallies instructions by mode and kind.  A counter is its
 * written value plus the growth of the tallies that its select matches.
 */
#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "cpu.h"
#include "exec/helper-proto.h"
#include "hw/i386/apic.h"

#define MSR_LEGACY_SELECT  0xc0010000
#define MSR_LEGACY_COUNTER 0xc0010004
#define LEGACY_COUNTERS    4
#define MSR_CORE_PAIRS     0xc0010200
#define MSR_GLOBAL_STATUS  0xc0000300
#define MSR_GLOBAL_CONTROL 0xc0000301
#define MSR_STATUS_CLEAR   0xc0000302
#define MSR_STATUS_SET     0xc0000303
#define ALL_COUNTERS       MAKE_64BIT_MASK(0, PMU_COUNTERS)

/* Silicon has no such leaf. */
#define LEAF_ALL_RETIRED 0x4f000000

#define SELECT_USER       BIT_ULL(16)
#define SELECT_KERNEL     BIT_ULL(17)
#define SELECT_INTERRUPT  BIT_ULL(20)
#define SELECT_ENABLE     BIT_ULL(22)
#define SELECT_INVERT     BIT_ULL(23)
#define SELECT_GUEST_ONLY BIT_ULL(40)
#define SELECT_HOST_ONLY  BIT_ULL(41)

#define COUNTER_RANGE BIT_ULL(48)

#define EVENT_CYCLES       0x76
#define EVENT_INSTRUCTIONS 0xc0
#define MAX_WEIGHT         20
/* With its unit mask. */
#define EVENT_SPECULATIVE_LOCKS 0x0825

/* How much an instruction of each kind adds to an event. */
typedef uint8_t Weights[PMU_KINDS];

static const struct {
    uint16_t code;
    Weights weights;
} events[] = {
    /*               plain jcc taken jmp jmp* call call* ret far mul div lock */
    { EVENT_CYCLES,     { 1,  1,  2,  2,  3,  3,  4,  3, 20,  3, 20, 10 } },
    { 0xc0 /* insns */, { 1,  1,  1,  1,  1,  1,  1,  1,  1,  1,  1,  1 } },
    { 0xc1 /* ops */,   { 1,  1,  1,  1,  1,  2,  2,  2,  8,  2,  4,  4 } },
    /* Branches; mispredicted by a predictor that always says "taken"; taken. */
    { 0xc2,             { 0,  1,  1,  1,  1,  1,  1,  1,  0,  0,  0,  0 } },
    { 0xc3,             { 0,  1,  0,  0,  0,  0,  0,  0,  0,  0,  0,  0 } },
    { 0xc4,             { 0,  0,  1,  1,  1,  1,  1,  1,  0,  0,  0,  0 } },
    { 0xc6, { [PMU_FAR] = 1 } },
    { 0xc8, { [PMU_RETURN] = 1 } },
    { 0xcc, { [PMU_JUMP_INDIRECT] = 1, [PMU_CALL_INDIRECT] = 1 } },
    { 0xd1, { [PMU_JCC] = 1, [PMU_JCC_TAKEN] = 1 } },
    { 0xd4, { [PMU_DIVIDE] = 1 } },
    { 0x25, { [PMU_LOCKED] = 1 } },
    /* Silicon has no events for these two. */
    { 0xe0, { [PMU_CALL] = 1, [PMU_CALL_INDIRECT] = 1 } },
    { 0xe1, { [PMU_MULTIPLY] = 1 } },
};

PmuKind pmu_classify(int opcode, int reg, bool locked)
{
    static const PmuKind group5[8] = {
        [2] = PMU_CALL_INDIRECT, [3] = PMU_FAR,
        [4] = PMU_JUMP_INDIRECT, [5] = PMU_FAR,
    };

    if (locked) {
        return PMU_LOCKED;
    }
    switch (opcode) {
    case 0x70 ... 0x7f:
    case 0xe0 ... 0xe3:
    case 0x180 ... 0x18f:
        return PMU_JCC;
    case 0xe9: case 0xeb:
        return PMU_JUMP;
    case 0xe8:
        return PMU_CALL;
    case 0xc2: case 0xc3:
        return PMU_RETURN;
    case 0x9a: case 0xea:
    case 0xca ... 0xcf:
    case 0x105: case 0x107: case 0x134: case 0x135:
        return PMU_FAR;
    case 0x69: case 0x6b: case 0x1af:
        return PMU_MULTIPLY;
    case 0xf6: case 0xf7:
        return reg >= 6 ? PMU_DIVIDE : reg >= 4 ? PMU_MULTIPLY : PMU_PLAIN;
    case 0xff:
        return group5[reg];
    default:
        return PMU_PLAIN;
    }
}

static const uint8_t *weights_of(unsigned code)
{
    static const Weights unmodelled;

    for (int i = 0; i < ARRAY_SIZE(events); i++) {
        if (events[i].code == code) {
            return events[i].weights;
        }
    }
    return unmodelled;
}

/*
 * Applies CMASK, which counts cycles that had at least so many events.
 * An instruction's events all happen in the last of its cycles.
 */
static void select_weights(uint64_t select, Weights out)
{
    unsigned code = extract64(select, 0, 8) | extract64(select, 32, 4) << 8;
    unsigned cmask = extract64(select, 24, 8);
    /* rr insists that no lock is speculative, and here none is. */
    bool never = extract64(select, 0, 16) == EVENT_SPECULATIVE_LOCKS;
    const uint8_t *event = weights_of(never ? 0 : code);
    const uint8_t *cycles = weights_of(EVENT_CYCLES);

    for (int kind = 0; kind < PMU_KINDS; kind++) {
        unsigned met = code == EVENT_CYCLES ? cycles[kind] * (cmask == 1)
                                            : event[kind] >= cmask;

        out[kind] = !cmask ? event[kind]
                  : (select & SELECT_INVERT) ? cycles[kind] - met : met;
    }
}

static bool counts_in(uint64_t select, int mode)
{
    uint64_t sides = select & (SELECT_GUEST_ONLY | SELECT_HOST_ONLY);
    uint64_t side = mode & PMU_MODE_GUEST ? SELECT_GUEST_ONLY
                                          : SELECT_HOST_ONLY;
    uint64_t ring = mode & PMU_MODE_USER ? SELECT_USER : SELECT_KERNEL;

    return (select & SELECT_ENABLE) && (select & ring) &&
           (!sides || (sides & side));
}

static uint64_t event_total(CPUX86State *env, uint64_t select)
{
    const PmuState *pmu = &env->pmu;
    PmuFault fault = env_archcpu(env)->pmu_fault;
    uint64_t total = 0;
    Weights weights;

    if (!(select & SELECT_ENABLE)) {
        return 0;
    }
    select_weights(select, weights);
    if (fault == PMU_FAULT_MISCOUNT && (uint8_t)select == EVENT_INSTRUCTIONS) {
        weights[PMU_JCC_TAKEN]++;
    } else if (fault == PMU_FAULT_IGNORE_GUEST_ONLY) {
        select &= ~SELECT_GUEST_ONLY;
    }
    for (int mode = 0; mode < PMU_MODES; mode++) {
        uint64_t n[PMU_KINDS];

        if (!counts_in(select, mode)) {
            continue;
        }
        memcpy(n, pmu->by_kind[mode], sizeof(n));
        n[PMU_JCC] -= n[PMU_JCC_TAKEN];
        n[PMU_PLAIN] = pmu->retired[mode];
        for (int kind = PMU_PLAIN + 1; kind < PMU_KINDS; kind++) {
            n[PMU_PLAIN] -= n[kind];
        }
        for (int kind = 0; kind < PMU_KINDS; kind++) {
            total += n[kind] * weights[kind];
        }
    }
    return total;
}

static uint64_t all_retired(const PmuState *pmu)
{
    uint64_t total = 0;

    for (int mode = 0; mode < PMU_MODES; mode++) {
        total += pmu->retired[mode];
    }
    return total;
}

/* Brings a counter's value up to date, noting an overflow on the way. */
static void advance(CPUX86State *env, PmuCounter *counter)
{
    PmuState *pmu = &env->pmu;
    uint64_t total = event_total(env, counter->select);
    uint64_t bit = BIT_ULL(counter - pmu->counter);

    if (!(pmu->stopped & bit)) {
        counter->value += total - counter->origin;
    }
    counter->origin = total;
    if (counter->value >= COUNTER_RANGE) {
        counter->value %= COUNTER_RANGE;
        pmu->overflowed |= bit;
        if ((counter->select & SELECT_INTERRUPT) && !pmu->interrupt_at &&
            env_archcpu(env)->pmu_fault != PMU_FAULT_NO_PMI) {
            pmu->interrupt_at = all_retired(pmu) + env_archcpu(env)->pmu_skid;
        }
    }
}

static void deliver_interrupt(CPUX86State *env)
{
    CPUState *cs = env_cpu(env);
    uint32_t could_do_io = cs->can_do_io;

    /* With -icount, only a block's last instruction may otherwise raise one. */
    cs->can_do_io = 1;
    qemu_mutex_lock_iothread();
    apic_deliver_pmi(env_archcpu(env)->apic_state);
    qemu_mutex_unlock_iothread();
    cs->can_do_io = could_do_io;
}

/* Called at the start of a block once `check_at` is reached. */
void helper_pmu_check(CPUX86State *env)
{
    PmuState *pmu = &env->pmu;
    uint64_t safe = COUNTER_RANGE;

    for (int i = 0; i < PMU_COUNTERS; i++) {
        PmuCounter *counter = &pmu->counter[i];

        if (counter->select & SELECT_ENABLE) {
            advance(env, counter);
            safe = MIN(safe, (COUNTER_RANGE - counter->value) / MAX_WEIGHT);
        }
    }
    if (pmu->interrupt_at > all_retired(pmu)) {
        safe = MIN(safe, pmu->interrupt_at - all_retired(pmu));
    } else if (pmu->interrupt_at) {
        pmu->interrupt_at = 0;
        deliver_interrupt(env);
    }

    for (int mode = 0; mode < PMU_MODES; mode++) {
        pmu->check_at[mode] = pmu->retired[mode] + MAX(safe / PMU_MODES, 1);
    }
}

static PmuCounter *decode(CPUX86State *env, uint32_t msr, bool *is_select)
{
    if (msr - MSR_CORE_PAIRS < 2 * PMU_COUNTERS) {
        *is_select = !(msr & 1);
        return &env->pmu.counter[(msr - MSR_CORE_PAIRS) / 2];
    }
    if (msr - MSR_LEGACY_SELECT < 2 * LEGACY_COUNTERS) {
        *is_select = msr < MSR_LEGACY_COUNTER;
        return &env->pmu.counter[msr % LEGACY_COUNTERS];
    }
    return NULL;
}

/* If the register is a global one, brings every counter up to date. */
static bool touch_global(CPUX86State *env, uint32_t msr)
{
    if (!env_archcpu(env)->perfmon_v2 ||
        msr < MSR_GLOBAL_STATUS || msr > MSR_STATUS_SET) {
        return false;
    }
    for (int i = 0; i < PMU_COUNTERS; i++) {
        advance(env, &env->pmu.counter[i]);
    }
    return true;
}

bool pmu_rdmsr(CPUX86State *env, uint32_t msr, uint64_t *value)
{
    bool is_select;
    PmuCounter *counter = decode(env, msr, &is_select);

    if (touch_global(env, msr)) {
        *value = msr == MSR_GLOBAL_STATUS ? env->pmu.overflowed
               : msr == MSR_GLOBAL_CONTROL ? ALL_COUNTERS & ~env->pmu.stopped
               : 0;
        return true;
    }
    if (!counter) {
        return false;
    }
    advance(env, counter);
    *value = is_select ? counter->select : counter->value;
    return true;
}

bool pmu_wrmsr(CPUX86State *env, uint32_t msr, uint64_t value)
{
    bool is_select;
    PmuCounter *counter = decode(env, msr, &is_select);

    if (touch_global(env, msr)) {
        if (msr == MSR_GLOBAL_CONTROL) {
            env->pmu.stopped = ALL_COUNTERS & ~value;
        } else if (msr == MSR_STATUS_CLEAR) {
            env->pmu.overflowed &= ~value;
        } else if (msr == MSR_STATUS_SET) {
            env->pmu.overflowed |= ALL_COUNTERS & value;
        }
        helper_pmu_check(env);
        return true;
    }
    if (!counter) {
        return false;
    }
    advance(env, counter);
    if (is_select) {
        counter->select = value;
        counter->origin = event_total(env, value);
    } else {
        counter->value = value % COUNTER_RANGE;
    }
    helper_pmu_check(env);
    return true;
}

bool pmu_rdpmc(CPUX86State *env, uint32_t index, uint64_t *value)
{
    return index < PMU_COUNTERS &&
           pmu_rdmsr(env, MSR_CORE_PAIRS + 2 * index + 1, value);
}

/* For benchmarks: a counter misses whatever runs while perf has the PMU stopped. */
void pmu_cpuid(CPUX86State *env, uint32_t leaf, uint32_t *eax, uint32_t *edx)
{
    if (leaf == LEAF_ALL_RETIRED) {
        uint64_t total = all_retired(&env->pmu);

        *eax = total;
        *edx = total >> 32;
    }
}
