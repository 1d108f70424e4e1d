// SPDX-License-Identifier: LGPL-2.1-or-later
//
// A model of Intel's architectural PMU, versions 4 and 5 (SDM volume 3, "Performance Monitoring").
//
// The CPU tallies instructions by kind, and advance() adds the tally to the counters that ran.
// Which ones run is decided only in pmu_check(), between instructions. So an instruction that
// changes the ring, a control register or the side of a VM entry counts where it started.

#include "bochs.h"
#include "cpu/cpu.h"
#include "cpu/apic.h"
#include "cpu/decoder/ia_opcodes.h"

#include <fnmatch.h>

#include <array>
#include <vector>

enum {
  MSR_COUNTER = 0xc1,
  MSR_SELECT = 0x186,
  MSR_FIXED_COUNTER = 0x309,
  MSR_METRICS = 0x329,
  MSR_CAPABILITIES = 0x345,
  MSR_FIXED_CONTROL = 0x38d,
  MSR_GLOBAL_STATUS = 0x38e,
  MSR_GLOBAL_CONTROL = 0x38f,
  MSR_STATUS_CLEAR = 0x390,
  MSR_STATUS_SET = 0x391,
  MSR_WIDE_COUNTER = 0x4c1,
};

enum {
  SELECT_USER = 1 << 16,
  SELECT_KERNEL = 1 << 17,
  SELECT_INTERRUPT = 1 << 20,
  SELECT_ENABLE = 1 << 22,
  SELECT_INVERT = 1 << 23,
};

// What the PMU does wrong on purpose. images/src/lab/cpu.rs has the same list.
enum { FAULT_NONE, FAULT_MISCOUNT, FAULT_NO_PMI, FAULT_IGNORE_GUEST_ONLY };

static const unsigned MAX_GENERAL = 8, MAX_FIXED = 4, FIRST_FIXED_BIT = 32;
static const Bit64u COUNTER_RANGE = BX_CONST64(1) << 48;
static const Bit64u GLOBAL_METRICS = BX_CONST64(1) << 48;
// The status bits from Trace_ToPA_PMI up, which may be cleared although nothing here sets them.
static const Bit64u OTHER_STATUS = BX_CONST64(0xfc80) << 48;
static const Bit64u WIDE_WRITES = 1 << 13, HAS_METRICS = 1 << 15;
// Nothing stalls or speculates, so every slot retires.
static const Bit64u ALL_RETIRING = 0xff;

// An event's code, with its unit mask in the high byte.
enum { CYCLES = 0x003c, REF_CYCLES = 0x013c, INSTRUCTIONS = 0x00c0, SLOTS = 0x01a4 };
static const Bit16u FIXED_EVENTS[MAX_FIXED] = {INSTRUCTIONS, CYCLES, REF_CYCLES, SLOTS};

// How much an instruction of each kind adds to an event.
typedef std::array<Bit8u, PMU_KINDS> Weights;

//                                    plain jcc taken jmp jmp* call call* ret far mul div lock
static const Weights CYCLE_WEIGHTS =     {1,  1,  2,  2,  3,  3,  4,  3, 20,  3, 20, 10};
static const Weights OPERATION_WEIGHTS = {1,  1,  1,  1,  1,  2,  2,  2,  8,  2,  4,  4};
static const unsigned SLOTS_PER_CYCLE = 4, MAX_WEIGHT = 20 * SLOTS_PER_CYCLE;

struct Counter {
  Bit64u value;
  // In IA32_PERFEVTSEL's format, for a fixed counter too.
  Bit64u select;
  Weights weights;
};

struct Pmu {
  // By their bits in the global registers.
  Counter counters[FIRST_FIXED_BIT + MAX_FIXED];
  Bit64u fixed_control, global_control, global_status;
  // The counters to which the CPU's tally belongs.
  Bit64u running;
  Bit64u all_retired;
  // The icount at which a PMI is due, or 0.
  Bit64u pmi_at;
};

static Pmu &pmu_of(BX_CPU_C *cpu)
{
  static std::vector<Pmu> all(BX_SMP_PROCESSORS);
  return all[cpu->which_cpu()];
}

static Bit64u bit(unsigned n) { return BX_CONST64(1) << n; }

static unsigned fault()
{
  static const unsigned fault = lab_setting("LAB_FAULT");
  return fault;
}

bool pmu_exists()
{
  static const bool exists = lab_setting("LAB_PMU");
  return exists;
}

static bool has_metrics() { return lab_model().fixed_counters == MAX_FIXED; }

static Bit64u all_counters()
{
  const LabModel &model = lab_model();
  return (bit(model.general_counters) - 1) | (bit(model.fixed_counters) - 1) << FIRST_FIXED_BIT;
}

static std::vector<PmuKind> classify_opcodes()
{
  // The first that matches holds.
  static const struct { const char *pattern; PmuKind kind; } NAMES[] = {
    {"JMP_J*", PMU_JUMP},      {"JMP_E*", PMU_JUMP_INDIRECT},   {"JMPF_*", PMU_FAR},
    {"CALL_J*", PMU_CALL},     {"CALL_E*", PMU_CALL_INDIRECT},  {"CALLF_*", PMU_FAR},
    {"RET_*", PMU_RETURN},     {"RETF_*", PMU_FAR},             {"IRET_*", PMU_FAR},
    {"INT*", PMU_FAR},         {"SYS*", PMU_FAR},
    {"J*", PMU_JCC},           {"LOOP*", PMU_JCC},
    {"MUL_*", PMU_MULTIPLY},   {"IMUL_*", PMU_MULTIPLY},
    {"DIV_*", PMU_DIVIDE},     {"IDIV_*", PMU_DIVIDE},
  };
  std::vector<PmuKind> kinds(BX_IA_LAST, PMU_PLAIN);

  for (unsigned opcode = 0; opcode < BX_IA_LAST; opcode++) {
    const char *name = get_bx_opcode_name(opcode) + strlen("BX_IA_");
    for (const auto &entry : NAMES) {
      if (fnmatch(entry.pattern, name, 0) == 0) {
        kinds[opcode] = entry.kind;
        break;
      }
    }
  }
  return kinds;
}

PmuKind pmu_classify(const bxInstruction_c *i)
{
  static const std::vector<PmuKind> kinds = classify_opcodes();
  return i->getLock() ? PMU_LOCKED : kinds[i->getIaOpcode()];
}

// BR_INST_RETIRED. Ice Lake gave bit 0 of the unit mask to the taken conditional branches alone.
static Weights branch_weights(unsigned mask)
{
  const bool is_old = lab_model().pmu_version < 5;
  const bool all = mask == 0 || (is_old && mask & 0x04), taken = all || mask & 0x20;
  const bool calls = mask & 0x02, indirect = !is_old && mask & 0x80;
  Weights weights = {};

  weights[PMU_JCC] = all || mask & 0x10 || (is_old && mask & 0x01);
  weights[PMU_JCC_TAKEN] = taken || mask & 0x01;
  weights[PMU_JUMP] = taken;
  weights[PMU_JUMP_INDIRECT] = taken || indirect;
  weights[PMU_CALL] = taken || calls;
  weights[PMU_CALL_INDIRECT] = taken || calls || indirect;
  weights[PMU_RETURN] = taken || mask & 0x08;
  weights[PMU_FAR] = (mask & 0x40) != 0;
  return weights;
}

static Weights event_weights(Bit16u event)
{
  Weights weights = {};

  switch (event) {
  case CYCLES:
  case REF_CYCLES:
    return CYCLE_WEIGHTS;
  case SLOTS:
    for (unsigned kind = 0; kind < PMU_KINDS; kind++)
      weights[kind] = CYCLE_WEIGHTS[kind] * SLOTS_PER_CYCLE;
    return weights;
  case INSTRUCTIONS:
  case 0x01c0:  // INST_RETIRED.PREC_DIST
    weights.fill(1);
    weights[PMU_JCC_TAKEN] += fault() == FAULT_MISCOUNT;
    return weights;
  case 0x010e:  // UOPS_ISSUED.ANY
  case 0x02c2:  // UOPS_RETIRED.SLOTS
    return OPERATION_WEIGHTS;
  case 0x0114:  // ARITH.DIVIDER_ACTIVE on Skylake, Ice Lake and Golden Cove
  case 0x0914:
  case 0x09b0:
    weights[PMU_DIVIDE] = CYCLE_WEIGHTS[PMU_DIVIDE];
    return weights;
  case 0x21d0:  // MEM_INST_RETIRED.LOCK_LOADS
    weights[PMU_LOCKED] = 1;
    return weights;
  }
  switch (event & 0xff) {
  case 0xc4:
    return branch_weights(event >> 8);
  case 0xc5:  // BR_MISP_RETIRED, by a predictor that always says "taken"
    weights[PMU_JCC] = branch_weights(event >> 8)[PMU_JCC];
    return weights;
  default:
    return weights;
  }
}

// CMASK counts the cycles that had at least so many events. An instruction's events all happen in
// the last of its cycles.
static void set_select(Counter &counter, Bit64u select)
{
  const Bit16u event = select;
  const unsigned cmask = select >> 24 & 0xff;

  counter.select = select;
  counter.weights = event_weights(event);
  if (!cmask) return;
  for (unsigned kind = 0; kind < PMU_KINDS; kind++) {
    const unsigned cycles = CYCLE_WEIGHTS[kind];
    const unsigned met = event == CYCLES ? cycles * (cmask == 1) : counter.weights[kind] >= cmask;
    counter.weights[kind] = select & SELECT_INVERT ? cycles - met : met;
  }
}

static void set_fixed_control(Pmu &pmu, Bit64u control)
{
  pmu.fixed_control = control;
  for (unsigned n = 0; n < MAX_FIXED; n++, control >>= 4) {
    set_select(pmu.counters[FIRST_FIXED_BIT + n],
               FIXED_EVENTS[n] | SELECT_ENABLE | (control & 1 ? SELECT_KERNEL : 0) |
                   (control & 2 ? SELECT_USER : 0) | (control & 8 ? SELECT_INTERRUPT : 0));
  }
}

// Brings the counters up to date, noting an overflow on the way.
static Pmu &advance(BX_CPU_C *cpu)
{
  static const Bit64u skid = lab_setting("LAB_SKID");
  Pmu &pmu = pmu_of(cpu);
  Bit64u (&retired)[PMU_KINDS] = cpu->tally.retired;

  for (Bit64u rest = pmu.running; rest; rest &= rest - 1) {
    const unsigned n = __builtin_ctzll(rest);
    Counter &counter = pmu.counters[n];

    for (unsigned kind = 0; kind < PMU_KINDS; kind++)
      counter.value += retired[kind] * counter.weights[kind];
    if (counter.value < COUNTER_RANGE) continue;
    counter.value %= COUNTER_RANGE;
    pmu.global_status |= bit(n);
    if (counter.select & SELECT_INTERRUPT && !pmu.pmi_at && fault() != FAULT_NO_PMI)
      pmu.pmi_at = cpu->get_icount() + skid;
  }
  for (Bit64u &count : retired) {
    pmu.all_retired += count;
    count = 0;
  }
  return pmu;
}

// The PMI masks itself, until its handler writes LVTPC again.
static void deliver_pmi(BX_CPU_C *cpu)
{
  const Bit32u MASKED = 1 << 16, lvt = cpu->lapic->read_aligned(BX_LAPIC_LVT_PERFMON);

  if (lvt & MASKED) return;
  cpu->lapic->set_lvt_entry(BX_LAPIC_LVT_PERFMON, lvt | MASKED);
  if ((lvt >> 8 & 7) == APIC_DM_NMI) cpu->deliver_NMI();
  else cpu->lapic->trigger_irq(lvt & 0xff, APIC_EDGE_TRIGGERED);
}

void pmu_check(BX_CPU_C *cpu)
{
  Pmu &pmu = advance(cpu);
  const Bit64u now = cpu->get_icount();
  Bit64u safe = COUNTER_RANGE, enabled = pmu.global_control;

  if (pmu.pmi_at > now) {
    safe = pmu.pmi_at - now;
  } else if (pmu.pmi_at) {
    pmu.pmi_at = 0;
    deliver_pmi(cpu);
  }

  // The host keeps a guest-only counter out of its own global control.
  if (enabled && fault() == FAULT_IGNORE_GUEST_ONLY) enabled = all_counters();
  cpu->tally.cpl = cpu->sregs[BX_SEG_REG_CS].selector.rpl;
  const Bit64u wanted = SELECT_ENABLE | (cpu->tally.cpl ? SELECT_USER : SELECT_KERNEL);
  pmu.running = 0;
  for (enabled &= ~GLOBAL_METRICS; enabled; enabled &= enabled - 1) {
    const unsigned n = __builtin_ctzll(enabled);
    if ((pmu.counters[n].select & wanted) != wanted) continue;
    pmu.running |= bit(n);
    safe = BX_MIN(safe, (COUNTER_RANGE - pmu.counters[n].value) / MAX_WEIGHT + 1);
  }
  cpu->tally.check_at = now + safe;
}

// Has the CPU call pmu_check() when this instruction has retired.
static void request_check(BX_CPU_C *cpu)
{
  cpu->tally.check_at = 0;
  cpu->async_event |= BX_ASYNC_EVENT_STOP_TRACE;
}

// The counter that `msr` belongs to, if it is in the bank that starts at `first`.
static Counter *find(Pmu &pmu, Bit32u msr, Bit32u first)
{
  const bool is_fixed = first == MSR_FIXED_COUNTER;
  if (msr - first >= (is_fixed ? lab_model().fixed_counters : lab_model().general_counters))
    return NULL;
  return &pmu.counters[msr - first + (is_fixed ? FIRST_FIXED_BIT : 0)];
}

// The architecture's registers, which fault where this CPU lacks them.
static bool is_pmu_register(Bit32u msr)
{
  return msr - MSR_COUNTER < MAX_GENERAL || msr - MSR_WIDE_COUNTER < MAX_GENERAL ||
         msr - MSR_SELECT < MAX_GENERAL || msr - MSR_FIXED_COUNTER < MAX_FIXED ||
         msr == MSR_METRICS || msr == MSR_CAPABILITIES ||
         (msr >= MSR_FIXED_CONTROL && msr <= MSR_STATUS_SET);
}

LabAccess pmu_rdmsr(BX_CPU_C *cpu, Bit32u msr, Bit64u *value)
{
  if (!is_pmu_register(msr)) return LAB_NOT_MINE;
  if (!pmu_exists()) return LAB_FAULT;
  Pmu &pmu = advance(cpu);
  Counter *counter;

  request_check(cpu);
  if ((counter = find(pmu, msr, MSR_COUNTER)) || (counter = find(pmu, msr, MSR_WIDE_COUNTER)) ||
      (counter = find(pmu, msr, MSR_FIXED_COUNTER)))
    *value = counter->value;
  else if ((counter = find(pmu, msr, MSR_SELECT))) *value = counter->select;
  else if (msr == MSR_CAPABILITIES) *value = WIDE_WRITES | (has_metrics() ? HAS_METRICS : 0);
  else if (msr == MSR_METRICS && has_metrics()) *value = ALL_RETIRING;
  else if (msr == MSR_FIXED_CONTROL) *value = pmu.fixed_control;
  else if (msr == MSR_GLOBAL_STATUS) *value = pmu.global_status;
  else if (msr == MSR_GLOBAL_CONTROL) *value = pmu.global_control;
  else if (msr == MSR_STATUS_CLEAR || msr == MSR_STATUS_SET) *value = 0;
  else return LAB_FAULT;
  return LAB_DONE;
}

LabAccess pmu_wrmsr(BX_CPU_C *cpu, Bit32u msr, Bit64u value)
{
  if (!is_pmu_register(msr)) return LAB_NOT_MINE;
  if (!pmu_exists()) return LAB_FAULT;
  const Bit64u global = all_counters() | (has_metrics() ? GLOBAL_METRICS : 0);
  const auto within = [value](Bit64u allowed) { return !(value & ~allowed); };
  Pmu &pmu = advance(cpu);
  Counter *counter;

  request_check(cpu);
  if ((counter = find(pmu, msr, MSR_COUNTER)))
    counter->value = (Bit64u) (Bit32s) value % COUNTER_RANGE;
  else if (((counter = find(pmu, msr, MSR_WIDE_COUNTER)) ||
            (counter = find(pmu, msr, MSR_FIXED_COUNTER))) && within(COUNTER_RANGE - 1))
    counter->value = value;
  else if ((counter = find(pmu, msr, MSR_SELECT)) && within(0xffffffff))
    set_select(*counter, value);
  else if (msr == MSR_FIXED_CONTROL && within(bit(4 * lab_model().fixed_counters) - 1))
    set_fixed_control(pmu, value);
  else if (msr == MSR_GLOBAL_CONTROL && within(global)) pmu.global_control = value;
  else if (msr == MSR_STATUS_CLEAR && within(global | OTHER_STATUS)) pmu.global_status &= ~value;
  else if (msr == MSR_STATUS_SET && within(global | OTHER_STATUS)) pmu.global_status |= value;
  else if (msr != MSR_METRICS || !has_metrics()) return LAB_FAULT;
  return LAB_DONE;
}

bool pmu_rdpmc(BX_CPU_C *cpu, Bit32u index, Bit64u *value)
{
  const Bit32u FIXED = 1 << 30, METRICS = 1 << 29;
  Bit32u msr;

  if (index < MAX_GENERAL) msr = MSR_COUNTER + index;
  else if (index - FIXED < MAX_FIXED) msr = MSR_FIXED_COUNTER + index - FIXED;
  else if (index == METRICS) msr = MSR_METRICS;
  else return false;
  return pmu_rdmsr(cpu, msr, value) == LAB_DONE;
}

Bit64u pmu_all_retired(BX_CPU_C *cpu)
{
  request_check(cpu);
  return advance(cpu).all_retired;
}
