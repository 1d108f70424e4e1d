//! Lets perf's own reload serve evenly spaced alarms, which saves a system call for each.
//!
//! Perf counts a new period from the moment that it is set, which is a skid after the last alarm.
//! So every overflow then comes that much after its alarm, and does not drift.

/// An event with a period this long can be left to fire once more, for nothing.
pub(super) const HARMLESS_PERIOD: u64 = 100_000;
/// How many events after its alarm an overflow may come, before its own skid.
const MOST_DELAY: u64 = 500;

/// All of these are counts of one event.
#[derive(Default)]
pub(super) struct Alarms {
    /// The count at which the period was set, and the period.
    origin: u64,
    period: u64,
    last: u64,
    /// From the alarm before the last one to that.
    spacing: u64,
}

impl Alarms {
    /// The event has been given this period.
    pub(super) fn restart(&mut self, count: u64, period: u64) {
        (self.origin, self.period) = (count, period);
    }

    /// The period to set for an alarm `events` from now. `None` if the present one will do.
    pub(super) fn period_for(&mut self, count: u64, events: u64) -> Option<u64> {
        let alarm = count + events;
        let spacing = alarm.wrapping_sub(std::mem::replace(&mut self.last, alarm));
        let is_even = std::mem::replace(&mut self.spacing, spacing) == spacing;
        let is_in_time = |distance| (events..=events + MOST_DELAY).contains(&distance);
        if !is_even || spacing < HARMLESS_PERIOD || !is_in_time(spacing) {
            return Some(events);
        }
        let is_served =
            self.period == spacing && is_in_time(spacing - (count - self.origin) % spacing);
        (!is_served).then_some(spacing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives how late each overflow was without its skid, and how many periods were set.
    fn sample(spacings: &[u64], skid: u64) -> (Vec<u64>, usize) {
        let mut alarms = Alarms::default();
        let (mut count, mut alarm, mut overflow, mut period, mut calls) = (0, 0, 0, 0, 0);
        let delays = Vec::from_iter(spacings.iter().map(|spacing| {
            alarm += spacing;
            if let Some(new) = alarms.period_for(count, alarm - count) {
                alarms.restart(count, new);
                (overflow, period, calls) = (count, new, calls + 1);
            }
            overflow += period;
            count = overflow + skid;
            overflow.checked_sub(alarm).expect("it came early")
        }));
        (delays, calls)
    }

    #[test]
    fn an_even_period_is_set_once() {
        let (delays, calls) = sample(&[1_000_003; 100], 200);
        assert_eq!((delays[99], calls), (0, 1));
        // After another period it is set a skid late, and stays that late.
        let (delays, calls) = sample(&[&[500_000][..], &[1_000_003; 99]].concat(), 200);
        assert_eq!((delays[99], calls), (200, 3));
    }

    #[test]
    fn other_alarms_are_exact() {
        let uneven = Vec::from_iter(1_000_000..1_000_100);
        for (spacings, skid) in [(&*uneven, 200), (&[5000; 100], 200), (&[200_000; 100], 501)] {
            assert_eq!(sample(spacings, skid), (vec![0; 100], 100));
        }
    }

    #[test]
    fn no_overflow_is_later_than_the_bound() {
        let spacings = [300_000, 100_000, 100_001, 9000].map(|it| [it; 7]).concat();
        for skid in (0..700).step_by(50) {
            let (delays, _) = sample(&spacings.repeat(3), skid);
            assert!(delays.iter().all(|&it| it <= MOST_DELAY), "{delays:?}");
        }
    }
}
