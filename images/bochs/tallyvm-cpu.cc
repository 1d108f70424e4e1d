// SPDX-License-Identifier: LGPL-2.1-or-later
//
// What the lab's CPU says of itself, where Bochs's own model would mislead Linux.

#include "bochs.h"
#include "cpu/cpu.h"
#include "cpu/cpuid.h"

#include <initializer_list>

// IA32_ARCH_CAPABILITIES
static const Bit64u RDCL_NO = 1 << 0, IBRS_ALL = 1 << 1, RSBA = 1 << 2, SKIP_L1D_FLUSH = 1 << 3,
                    MDS_NO = 1 << 5, PSCHANGE_MC_NO = 1 << 6, TAA_NO = 1 << 8, MMIO_NO = 7 << 13,
                    FB_CLEAR = 1 << 17, RFDS_CLEAR = 1 << 28;
static const Bit64u SINCE_ICE_LAKE = RDCL_NO | IBRS_ALL | SKIP_L1D_FLUSH | MDS_NO | PSCHANGE_MC_NO;

static const LabModel MODELS[] = {
  // signature, PMU version, general and fixed counters, hybrid
  {0x50654, 4, 4, 3, false, RSBA | FB_CLEAR},                    // Skylake-X
  {0x806c1, 5, 8, 4, false, SINCE_ICE_LAKE},                     // Tiger Lake
  {0x806f8, 5, 8, 4, false, SINCE_ICE_LAKE | TAA_NO | MMIO_NO},  // Sapphire Rapids
  {0xc0662, 5, 8, 4, true, SINCE_ICE_LAKE | TAA_NO | MMIO_NO},   // Arrow Lake
};

// Silicon has no such leaf.
static const Bit32u LEAF_ALL_RETIRED = 0x4f000000;

static const LabModel &find_model()
{
  cpuid_function_t leaf;
  BX_CPU(0)->cpuid->get_cpuid_leaf(1, 0, &leaf);
  for (const LabModel &model : MODELS)
    if (model.signature == leaf.eax) return model;
  fprintf(stderr, "the lab has no CPU with the signature %x\n", leaf.eax);
  exit(1);
}

const LabModel &lab_model()
{
  static const LabModel &model = find_model();
  return model;
}

// SDM volume 3, "Architectural Performance Monitoring".
static cpuid_function_t describe_pmu(const LabModel &model)
{
  const Bit32u WIDTH = 48, ANY_THREAD_DEPRECATED = 1 << 15;
  const bool is_v5 = model.pmu_version >= 5;
  const Bit32u events = is_v5 ? 8 : 7;

  return {model.pmu_version | model.general_counters << 8 | WIDTH << 16 | events << 24,
          0,
          is_v5 ? (1u << model.fixed_counters) - 1 : 0,
          model.fixed_counters | WIDTH << 5 | (is_v5 ? ANY_THREAD_DEPRECATED : 0)};
}

void lab_cpuid(BX_CPU_C *cpu, Bit32u leaf, Bit32u subleaf, cpuid_function_t *answer)
{
  const Bit32u SPEEDSTEP = 1 << 7, THERMAL_2 = 1 << 8, PDCM = 1 << 15;
  const Bit32u THERMAL = 1 << 22 | 1 << 29, STEADY_APIC_TIMER = 1 << 2;
  // MD_CLEAR, IBRS and IBPB, STIBP, L1D_FLUSH, ARCH_CAPABILITIES and SSBD, as recent microcode has.
  const Bit32u MITIGATIONS = 1 << 10 | 0xf << 26 | 1u << 31, HYBRID = 1 << 15;
  const Bit32u PERFORMANCE_CORE = 0x40000003, EFFICIENCY_CORE = 0x20000003;
  static const Bit32u signature = lab_setting("LAB_SIGNATURE"), rate = lab_setting("LAB_TICK_RATE");
  const LabModel &model = lab_model();

  switch (leaf) {
  case 1:
    if (signature) answer->eax = signature;
    answer->ecx &= ~(SPEEDSTEP | THERMAL_2 | (pmu_exists() ? 0 : PDCM));
    answer->edx &= ~THERMAL;
    break;
  case 6:
    *answer = {STEADY_APIC_TIMER, 0, 0, 0};
    break;
  case 7:
    if (subleaf == 0) answer->edx |= MITIGATIONS | (model.is_hybrid ? HYBRID : 0);
    break;
  case 0xa:
    *answer = pmu_exists() ? describe_pmu(model) : cpuid_function_t{};
    break;
  case 0xb:
    // Bochs lists a level for the package, which this leaf does not have.
    if (subleaf >= 2) *answer = {0, 0, subleaf, answer->edx};
    break;
  case 0x15:
    *answer = {1, 1, rate, 0};
    break;
  case 0x16:
    *answer = {rate / 1000000, rate / 1000000, rate / 1000000, 0};
    break;
  case 0x1a:
    if (model.is_hybrid) answer->eax = cpu->which_cpu() % 2 ? EFFICIENCY_CORE : PERFORMANCE_CORE;
    break;
  case LEAF_ALL_RETIRED:
    answer->eax = GET32L(pmu_all_retired(cpu));
    answer->edx = GET32H(pmu_all_retired(cpu));
    break;
  }
}

// Whether the CPU claims to be one whose microcode has had to mend Register File Data Sampling.
static bool has_rfds()
{
  static const Bit32u signature = lab_setting("LAB_SIGNATURE");
  for (Bit32u model : {0x5c, 0x5f, 0x7a, 0x86, 0x96, 0x9c, 0x97, 0x9a, 0xb7, 0xba, 0xbe, 0xbf})
    if (signature >> 4 == (model >> 4 << 12 | 0x60 | (model & 0xf))) return true;
  return false;
}

// Bochs ignores writes to the registers that it does not know, and reads them as zero.
LabAccess lab_rdmsr(BX_CPU_C *cpu, Bit32u msr, Bit64u *value)
{
  const Bit32u MICROCODE_REVISION = 0x8b, ARCH_CAPABILITIES = 0x10a, MISC_ENABLE = 0x1a0;
  const Bit64u FAST_STRINGS = 1, HAS_PMU = 1 << 7, NO_BTS = 1 << 11, NO_PEBS = 1 << 12;

  switch (msr) {
  case MICROCODE_REVISION:
    // Later than any that Linux has a workaround for.
    *value = BX_CONST64(0x7fffffff) << 32;
    return LAB_DONE;
  case ARCH_CAPABILITIES:
    *value = lab_model().arch_capabilities | (has_rfds() ? RFDS_CLEAR : 0);
    return LAB_DONE;
  case MISC_ENABLE:
    *value = FAST_STRINGS | NO_BTS | NO_PEBS | (pmu_exists() ? HAS_PMU : 0);
    return LAB_DONE;
  default:
    return pmu_rdmsr(cpu, msr, value);
  }
}
