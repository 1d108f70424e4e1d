//! The first serial port, a 16550.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};
use vm_superio::Trigger;
use vm_superio::serial::{NoEvents, SerialState};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use super::lock;
use crate::error::{Context, Result};

pub(crate) const FIRST_PORT: u16 = 0x3f8;
pub(super) const LAST_PORT: u16 = 0x3ff;
pub(crate) const IRQ: u32 = 4;

const TIME_TO_TAKE_A_KEY: Duration = Duration::from_secs(10);
const RECEIVE_INTERRUPT: u8 = 1;
const REQUEST_TO_SEND: u8 = 1 << 1;
const LOOPBACK: u8 = 1 << 4;

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
pub(super) struct State {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

#[derive(Clone)]
struct Line(Arc<EventFd>);

impl Trigger for Line {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

type Uart = vm_superio::Serial<Line, NoEvents, Box<dyn Write + Send>>;

pub(crate) struct Serial {
    uart: Mutex<Uart>,
    /// Tells the input thread that the guest has touched the port.
    touched: Condvar,
}

impl Serial {
    pub(crate) fn new(vm: &VmFd, output: Box<dyn Write + Send>) -> Result<Arc<Self>> {
        let line =
            EventFd::new(EFD_CLOEXEC | EFD_NONBLOCK).context("create the serial interrupt")?;
        vm.register_irqfd(&line, IRQ)
            .context("wire the serial interrupt")?;
        Ok(Arc::new(Self {
            uart: Mutex::new(Uart::new(Line(line.into()), output)),
            touched: Condvar::new(),
        }))
    }

    pub(super) fn save(&self) -> SerialState {
        lock(&self.uart).state()
    }

    pub(super) fn restore(&self, state: &SerialState) -> Result<()> {
        let mut uart = lock(&self.uart);
        let line = uart.interrupt_evt().clone();
        let mut restored = Uart::from_state(state, line, NoEvents, Box::new(io::sink()))
            .context("restore the serial port")?;
        std::mem::swap(uart.writer_mut(), restored.writer_mut());
        *uart = restored;
        self.touched.notify_one();
        Ok(())
    }

    pub(super) fn read(&self, port: u16) -> u8 {
        let value = lock(&self.uart).read((port - FIRST_PORT) as u8);
        self.touched.notify_one();
        value
    }

    pub(super) fn write(&self, port: u16, data: &[u8]) {
        let mut uart = lock(&self.uart);
        for &byte in data {
            // A real port does not mind either if nobody listens.
            let _ = uart.write((port - FIRST_PORT) as u8, byte);
        }
        self.touched.notify_one();
    }

    /// Returns whether the guest has taken the byte in time.
    ///
    /// Linux throws away what arrives before its driver is open, so it gets `flow_control`.
    /// Bare-metal guests mostly poll, and never ask for input.
    fn send(&self, byte: u8, flow_control: bool, timeout: Duration) -> bool {
        let is_full = |uart: &mut Uart| {
            let state = uart.state();
            let is_open = state.interrupt_enable & RECEIVE_INTERRUPT != 0
                && state.modem_control & (REQUEST_TO_SEND | LOOPBACK) == REQUEST_TO_SEND;
            uart.fifo_capacity() == 0 || flow_control && !is_open
        };
        let ready = (self.touched).wait_timeout_while(lock(&self.uart), timeout, is_full);
        let (mut uart, wait) = ready.unwrap_or_else(PoisonError::into_inner);
        !wait.timed_out() && uart.enqueue_raw_bytes(&[byte]).is_ok()
    }

    pub(crate) fn type_in(&self, bytes: &[u8], flow_control: bool) -> bool {
        (bytes.iter()).all(|&byte| self.send(byte, flow_control, TIME_TO_TAKE_A_KEY))
    }

    /// Feeds `input` to the guest, on a thread of its own since it may be any kind of file.
    pub(crate) fn feed(self: Arc<Self>, input: File, flow_control: bool) -> Result<()> {
        let feed = move || {
            for byte in BufReader::new(input).bytes().map_while(io::Result::ok) {
                self.send(byte, flow_control, Duration::MAX);
            }
        };
        let thread = std::thread::Builder::new().name("serial input".into());
        thread
            .spawn(feed)
            .map(drop)
            .context("start the serial input thread")
    }
}
