//! The source for hosts without a PMU: cycles from the vCPU's run time, and no other event.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::time::ClockId;
use vpmu_core::{
    AfterRun, Architectural, Event, EventKind, Health, Meter, NO_ALARM, Reading, Refusal, Rings,
    Source,
};

use crate::Attachment;
use crate::timer::{ThreadTimer, WakeTimer, thread_time};

/// How much run time passes between looks at the guest's ring, while a counter cares.
const RING_SAMPLE_INTERVAL: Duration = Duration::from_millis(1);

/// The first step, and the limit, of the extra time that a vCPU gets to reach its guest.
const HEAD_STARTS: [Duration; 2] = [Duration::from_micros(2), Duration::from_millis(1)];

/// What a vCPU was doing when a signal brought it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// Running, in this ring.
    Running(Rings),
    /// Waiting for an interrupt.
    Halted,
}

/// Run time, split by ring: each run goes to the ring that the guest was last seen in.
///
/// It is kept in cycles, so that the rings add up to the whole however often they are read.
#[derive(Clone, Copy, Default)]
struct RunTime {
    user: u64,
    kernel: u64,
}

impl RunTime {
    fn within(self, rings: Rings) -> u64 {
        match rings {
            Rings::USER => self.user,
            Rings::KERNEL => self.kernel,
            _ => self.user + self.kernel,
        }
    }

    fn of(&mut self, ring: Rings) -> &mut u64 {
        match ring {
            Rings::USER => &mut self.user,
            _ => &mut self.kernel,
        }
    }
}

#[derive(Clone, Copy)]
struct Frequency {
    khz: u32,
}

impl Frequency {
    fn cycles(self, time: Duration) -> u64 {
        (time.as_nanos() * u128::from(self.khz) / 1_000_000) as u64
    }

    fn time(self, cycles: u64) -> Duration {
        let nanos = (u128::from(cycles) * 1_000_000).div_ceil(self.khz.into());
        Duration::from_nanos(u64::try_from(nanos).unwrap_or(u64::MAX))
    }
}

/// The value of `RunTime::within(rings)` at which a meter wants the vCPU out.
struct Alarm {
    rings: Rings,
    at: Cell<u64>,
}

struct State {
    frequency: Frequency,
    run_time: RunTime,
    alarms: Vec<Weak<Alarm>>,
    ring: Rings,
    ring_seen_at: u64,
    halted: bool,
    entered_at: Option<Duration>,
    last_run: u64,
    wall_timer: WakeTimer,
    /// Only as fine as the host's tick, but it lets a halted vCPU sleep.
    cpu_timer: ThreadTimer,
    module: Option<Rc<Attachment>>,
    /// Guest time stands still if the timer fires on the way in, and the alarm never comes nearer.
    head_start: Duration,
}

/// Counts the time that the vCPU's thread spends in `KVM_RUN`, as cycles of the TSC.
///
/// A halted vCPU sleeps, so that time is left out, provided that the VMM turns KVM's halt
/// polling off. Clones share one clock.
#[derive(Clone)]
pub struct Clock {
    state: Rc<RefCell<State>>,
}

impl Clock {
    /// A clock for the calling thread, whose alarms send it `signal`.
    pub fn new(tsc_khz: u32, signal: Signal) -> io::Result<Self> {
        let state = State {
            frequency: Frequency {
                khz: tsc_khz.max(1),
            },
            run_time: RunTime::default(),
            alarms: Vec::new(),
            ring: Rings::KERNEL,
            ring_seen_at: 0,
            halted: false,
            entered_at: None,
            last_run: 0,
            wall_timer: WakeTimer::new(signal)?,
            cpu_timer: ThreadTimer::new(ClockId::CLOCK_THREAD_CPUTIME_ID, signal)?,
            module: None,
            head_start: Duration::ZERO,
        };
        Ok(Self {
            state: Rc::new(RefCell::new(state)),
        })
    }

    /// Leaves KVM's own time out too, halt polling included. Call it before any meter is opened.
    pub fn count_guest_time_of(&self, this_thread: Rc<Attachment>) {
        self.state.borrow_mut().module = Some(this_thread);
    }

    /// Whether a clock can count this event.
    pub fn can_count(kind: EventKind) -> bool {
        use Architectural::{Cycles, RefCycles};
        matches!(kind, EventKind::Architectural(Cycles | RefCycles))
    }

    /// Call right before `KVM_RUN`. It costs nothing while no meter is open.
    pub fn entering_guest(&self) -> io::Result<()> {
        let state = &mut *self.state.borrow_mut();
        state.alarms.retain(|alarm| alarm.strong_count() > 0);
        let Some(delay) = state.time_to_next_exit() else {
            return Ok(());
        };
        if state.halted {
            state.cpu_timer.fire_after(delay)?;
        } else {
            let now = Instant::now();
            state
                .wall_timer
                .wake_by(now + delay + state.head_start, now)?;
        }
        state.entered_at = Some(state.now());
        Ok(())
    }

    /// Call right after `KVM_RUN`. Returns whether the clock is in use.
    pub fn left_guest(&self) -> bool {
        let state = &mut *self.state.borrow_mut();
        state.halted = false;
        let Some(entered_at) = state.entered_at.take() else {
            return false;
        };
        let elapsed = state.now().saturating_sub(entered_at);
        state.last_run = state.frequency.cycles(elapsed);
        state.head_start = match state.last_run {
            0 => (2 * state.head_start).clamp(HEAD_STARTS[0], HEAD_STARTS[1]),
            _ => state.head_start * 7 / 8,
        };
        *state.run_time.of(state.ring) += state.last_run;
        true
    }

    /// Call when a signal ended the run, before any meter is read. Other exits would bias
    /// the split towards the kernel, since it is the kernel that causes them.
    pub fn observe(&self, activity: Activity) {
        let state = &mut *self.state.borrow_mut();
        let ring = match activity {
            Activity::Running(ring) => ring,
            Activity::Halted => Rings::KERNEL,
        };
        // The run that has just ended goes to this ring, so that a counter overflows, and
        // has its sample taken, in a ring that it counts.
        let last_run = std::mem::take(&mut state.last_run);
        *state.run_time.of(state.ring) -= last_run;
        *state.run_time.of(ring) += last_run;
        state.ring = ring;
        state.ring_seen_at = state.run_time.within(Rings::all());
        state.halted = activity == Activity::Halted;
    }
}

impl State {
    fn now(&self) -> Duration {
        (self.module.as_deref()).map_or_else(thread_time, Attachment::guest_time)
    }

    fn time_to_next_exit(&self) -> Option<Duration> {
        let next_look = self.ring_seen_at + self.frequency.cycles(RING_SAMPLE_INTERVAL);
        let look = next_look.saturating_sub(self.run_time.within(Rings::all()));
        let delays = self.alarms.iter().filter_map(Weak::upgrade).map(|alarm| {
            let due = alarm
                .at
                .get()
                .saturating_sub(self.run_time.within(alarm.rings));
            match alarm.rings {
                rings if rings.is_all() => due,
                rings if rings == self.ring => due.min(look),
                _ => look,
            }
        });
        delays.min().map(|cycles| self.frequency.time(cycles))
    }
}

impl Source for Clock {
    fn before_run(&mut self) -> io::Result<()> {
        self.entering_guest()
    }

    fn after_run(&mut self) -> AfterRun {
        match self.left_guest() {
            true => AfterRun::WantsRing,
            false => AfterRun::Nothing,
        }
    }

    fn observe_ring(&mut self, ring: Option<Rings>) {
        self.observe(ring.map_or(Activity::Halted, Activity::Running));
    }

    fn open(&mut self, event: Event) -> Result<Box<dyn Meter>, Refusal> {
        if !Self::can_count(event.kind) {
            return Err(Refusal::Unsupported);
        }
        let mut state = self.state.borrow_mut();
        let origin = state.run_time.within(event.rings);
        let alarm = Rc::new(Alarm {
            rings: event.rings,
            at: Cell::new(origin + NO_ALARM),
        });
        state.alarms.push(Rc::downgrade(&alarm));
        Ok(Box::new(ClockMeter {
            clock: self.clone(),
            origin,
            alarm,
        }))
    }

    fn run_time(&mut self) -> Duration {
        let state = self.state.borrow();
        state.frequency.time(state.run_time.within(Rings::all()))
    }
}

struct ClockMeter {
    clock: Clock,
    origin: u64,
    alarm: Rc<Alarm>,
}

impl ClockMeter {
    fn now(&self) -> u64 {
        self.clock.state.borrow().run_time.within(self.alarm.rings)
    }
}

impl Meter for ClockMeter {
    fn read(&mut self) -> Reading {
        Reading {
            count: self.now() - self.origin,
            health: Health::Counting,
        }
    }

    fn set_alarm(&mut self, events: u64) {
        self.alarm.at.set(self.now() + events);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KHZ: u32 = 2_345_678;

    fn clock() -> Clock {
        // Ignored by default, so the alarms disturb nothing.
        Clock::new(KHZ, Signal::SIGURG).unwrap()
    }

    fn open(clock: &mut Clock, event: Architectural, rings: Rings) -> Option<Box<dyn Meter>> {
        let kind = EventKind::Architectural(event);
        clock.open(Event { kind, rings }).ok()
    }

    fn spin(time: Duration) {
        let end = thread_time() + time;
        while thread_time() < end {}
    }

    fn run(clock: &Clock, guest: impl FnOnce()) {
        clock.entering_guest().unwrap();
        guest();
        assert!(clock.left_guest());
    }

    #[test]
    fn invents_no_event() {
        for event in [Architectural::Instructions, Architectural::Branches] {
            assert!(open(&mut clock(), event, Rings::all()).is_none());
        }
    }

    #[test]
    fn time_outside_the_guest_is_left_out() {
        let mut clock = clock();
        let mut meter = open(&mut clock, Architectural::Cycles, Rings::all()).unwrap();
        spin(Duration::from_millis(2));
        assert_eq!(meter.read().count, 0);
        run(&clock, || spin(Duration::from_millis(2)));
        assert!(meter.read().count >= 2 * u64::from(KHZ));
    }

    #[test]
    fn the_rings_add_up_to_the_whole() {
        let mut clock = clock();
        let mut meters = [Rings::USER, Rings::KERNEL, Rings::all()]
            .map(|rings| open(&mut clock, Architectural::Cycles, rings).unwrap());
        for ring in [Rings::USER, Rings::KERNEL].repeat(20) {
            run(&clock, || spin(Duration::from_micros(3)));
            clock.observe(Activity::Running(ring));
            let [user, kernel, all] = meters.each_mut().map(|meter| meter.read().count);
            assert_eq!(user + kernel, all);
        }
    }

    #[test]
    fn time_goes_to_the_ring_last_seen() {
        let mut clock = clock();
        let mut user = open(&mut clock, Architectural::Cycles, Rings::USER).unwrap();
        let mut kernel = open(&mut clock, Architectural::Cycles, Rings::KERNEL).unwrap();
        run(&clock, || spin(Duration::from_millis(1)));
        clock.observe(Activity::Running(Rings::USER));
        run(&clock, || spin(Duration::from_millis(1)));
        assert!(user.read().count >= 2 * u64::from(KHZ));
        assert_eq!(kernel.read().count, 0);
    }
}
