// SPDX-License-Identifier: LGPL-2.1-or-later
//
// The lab's board. tallyvm has loaded the kernel into RAM that it shares with us, and it serves the
// virtio devices, so there is no firmware and no PCI bus.

#include "bochs.h"
#include "cpu/cpu.h"
#include "iodev/iodev.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <string>
#include <vector>

// Short beside a timer tick, and long beside the cost of changing CPUs.
static const Bit64u SLICE_TICKS = 10000;

bool lab_slice_has_ended;

static BX_CPU_C *running;
static int bus_socket;
static unsigned first_irq;
static std::vector<pollfd> irq_lines;

static void die(const char *what)
{
  perror(what);
  exit(1);
}

Bit64u lab_setting(const char *name)
{
  const char *text = getenv(name);
  if (!text) {
    fprintf(stderr, "%s is not set: this Bochs runs only under `tallyvm lab`\n", name);
    exit(1);
  }
  return strtoull(text, NULL, 10);
}

Bit8u *lab_map_ram(Bit64u size, Bit64u extra)
{
  const int access = PROT_READ | PROT_WRITE;
  void *ram = mmap(NULL, size + extra, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (ram == MAP_FAILED ||
      mmap(ram, size, access, MAP_SHARED | MAP_FIXED, lab_setting("LAB_RAM_FD"), 0) == MAP_FAILED)
    die("cannot map the lab's RAM");
  return (Bit8u *) ram;
}

// An access to a device. Only a read is answered, with the 8 bytes of its value.
struct BusAccess {
  Bit64u address, value;
  Bit32u size, is_write;
};

static void send_access(const BusAccess &access)
{
  if (send(bus_socket, &access, sizeof(access), MSG_NOSIGNAL) != sizeof(access))
    die("cannot reach the lab's devices");
}

static bool bus_read(bx_phy_address address, unsigned size, void *data, void *)
{
  Bit64u value;
  send_access({address, 0, size, false});
  if (recv(bus_socket, &value, sizeof(value), MSG_WAITALL) != sizeof(value))
    die("the lab's devices do not answer");
  memcpy(data, &value, BX_MIN(size, sizeof(value)));
  return true;
}

static bool bus_write(bx_phy_address address, unsigned size, void *data, void *)
{
  BusAccess access = {address, 0, size, true};
  memcpy(&access.value, data, BX_MIN(size, sizeof(access.value)));
  send_access(access);
  return true;
}

static void connect_devices()
{
  bus_socket = lab_setting("LAB_BUS_FD");
  DEV_register_memory_handlers(NULL, bus_read, bus_write, lab_setting("LAB_BUS_START"),
                               lab_setting("LAB_BUS_END") - 1);
  first_irq = lab_setting("LAB_FIRST_IRQ");
  for (unsigned n = 0; n < lab_setting("LAB_IRQS"); n++) {
    std::string name = "LAB_IRQ" + std::to_string(n) + "_FD";
    irq_lines.push_back({(int) lab_setting(name.c_str()), POLLIN, 0});
  }
}

// Waits up to `ticks` of real time for a device's interrupt, and says whether one came.
static bool take_interrupts(Bit64u ticks)
{
  static const Bit64u NS = 1000000000, rate = lab_setting("LAB_TICK_RATE");
  const timespec timeout = {(time_t) (ticks / rate), (long) (ticks % rate * NS / rate)};

  if (ppoll(irq_lines.data(), irq_lines.size(), &timeout, NULL) <= 0) return false;
  for (unsigned n = 0; n < irq_lines.size(); n++) {
    eventfd_t count;
    if (irq_lines[n].revents && eventfd_read(irq_lines[n].fd, &count) == 0) {
      DEV_ioapic_set_irq_level(first_irq + n, 1);
      DEV_ioapic_set_irq_level(first_irq + n, 0);
    }
  }
  return true;
}

// The state that the PVH boot protocol asks for, and the MTRRs that firmware would have set.
static void enter_kernel()
{
  const Bit16u FLAT_CODE = 0xc09b, FLAT_DATA = 0xc093;
  const Bit32u PROTECTED_MODE = 0x11, ALL_WRITE_BACK = 0x806;
  BX_CPU_C *cpu = BX_CPU(0);

  cpu->cr0.set32(PROTECTED_MODE);
  cpu->set_segment_ar_data(&cpu->sregs[BX_SEG_REG_CS], true, 8, 0, 0xffffffff, FLAT_CODE);
  for (unsigned segment : {BX_SEG_REG_DS, BX_SEG_REG_ES, BX_SEG_REG_SS})
    cpu->set_segment_ar_data(&cpu->sregs[segment], true, 16, 0, 0xffffffff, FLAT_DATA);
  cpu->gen_reg[BX_64BIT_REG_RIP].rrx = lab_setting("LAB_ENTRY");
  cpu->gen_reg[BX_64BIT_REG_RBX].rrx = lab_setting("LAB_START_INFO");
  cpu->handleCpuContextChange();
  for (unsigned n = 0; n < BX_SMP_PROCESSORS; n++)
    BX_CPU(n)->msr.mtrr_deftype = ALL_WRITE_BACK;
}

static void end_slice(void *)
{
  lab_slice_has_ended = true;
  running->async_event |= 1;
}

void lab_pause()
{
  for (unsigned n = 0; n < BX_SMP_PROCESSORS; n++) {
    BX_CPU_C *cpu = BX_CPU(n);
    const bool has_work = cpu->activity_state == BX_CPU_C::BX_ACTIVITY_STATE_ACTIVE ||
                          cpu->unmasked_events_pending();
    if (cpu != running && has_work) end_slice(NULL);
  }
}

// The clock ticks once for each instruction of any CPU. While all are halted it follows real time,
// so that the lab's timeouts do not expire while it waits for its host.
void lab_run()
{
  const int slice = bx_pc_system.register_timer_ticks(&running, end_slice, SLICE_TICKS,
                                                      false, false, "slice");
  connect_devices();
  enter_kernel();

  for (Bit64u poll_at = 0; !bx_pc_system.kill_bochs_request;) {
    bool all_halted = true;
    for (unsigned n = 0; n < BX_SMP_PROCESSORS; n++) {
      running = BX_CPU(n);
      if (running->activity_state != BX_CPU_C::BX_ACTIVITY_STATE_ACTIVE &&
          running->handleWaitForEvent())
        continue;
      all_halted = false;
      lab_slice_has_ended = false;
      bx_pc_system.activate_timer_ticks(slice, SLICE_TICKS, false);
      running->cpu_loop();
    }
    bx_pc_system.deactivate_timer(slice);

    if (!all_halted && bx_pc_system.time_ticks() < poll_at) continue;
    poll_at = bx_pc_system.time_ticks() + SLICE_TICKS;
    const Bit32u idle = all_halted ? bx_pc_system.getNumCpuTicksLeftNextEvent() : 0;
    if (!take_interrupts(idle)) BX_TICKN(idle);
  }
}
