//! A file's `.eh_frame`: for each instruction, where its caller's registers are.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, EhFrame, EhFrameOffset, Encoding, EndianSlice,
    EvaluationResult, LittleEndian, RegisterRule, UnwindContext, UnwindExpression, UnwindSection,
    Value,
};
use vpmu_profile::symbols::Binary;

/// By DWARF's numbers. Those that are not known are `None`.
pub(super) type Registers = [Option<u64>; 17];
pub(super) const BP: usize = 6;
pub(super) const SP: usize = 7;
pub(super) const IP: usize = 16;

const MOST_CACHED: usize = 1 << 16;
/// No compiler makes a longer entry, or an expression that takes more steps.
const LONGEST_ENTRY: usize = 256 << 10;
const LONGEST_COMMON_ENTRY: usize = 256;
const MOST_STEPS: u32 = 64;
const ENCODING: Encoding = Encoding {
    address_size: 8,
    format: gimli::Format::Dwarf32,
    version: 4,
};

type Section<'a> = EhFrame<EndianSlice<'a, LittleEndian>>;
type ReadWord<'a> = &'a mut dyn FnMut(u64) -> Option<u64>;

/// The rules at one instruction.
pub(super) struct Row {
    frame: CfaRule<usize>,
    registers: Vec<(usize, RegisterRule<usize>)>,
}

/// It takes addresses relative to the file, so every process can use it.
pub(super) struct Rules {
    bytes: Arc<[u8]>,
    bases: BaseAddresses,
    link_address: u64,
    /// Each function's start and entry, sorted. Not every file has the index in `.eh_frame_hdr`.
    index: Vec<(u64, usize)>,
    rows: RefCell<HashMap<u64, Option<Rc<Row>>>>,
}

fn section(bytes: &[u8]) -> Section<'_> {
    let mut section = EhFrame::new(bytes, LittleEndian);
    section.set_address_size(8);
    section
}

fn common_entry<'a>(
    section: &Section<'a>,
    bases: &BaseAddresses,
    offset: EhFrameOffset,
) -> gimli::Result<gimli::CommonInformationEntry<EndianSlice<'a, LittleEndian>>> {
    let size = gimli::Section::reader(section)
        .get(offset.0..)
        .and_then(|rest| rest.first_chunk());
    match size.map(|&size| u32::from_le_bytes(size) as usize) {
        Some(..=LONGEST_COMMON_ENTRY) => section.cie_from_offset(bases, offset),
        _ => Err(gimli::Error::Io),
    }
}

impl Rules {
    pub(super) fn of(binary: &Binary) -> Option<Self> {
        let (addresses, bytes) = binary.eh_frame().filter(|_| binary.is_64_bit())?;
        let bases = BaseAddresses::default()
            .set_eh_frame(addresses.start)
            .set_text(binary.text().unwrap_or_default().start);
        let section = section(&bytes);
        let (mut entries, mut index) = (section.entries(&bases), Vec::new());
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(entry) = partial.parse(common_entry)
                && entry.entry_len() <= LONGEST_ENTRY
            {
                index.push((entry.initial_address(), entry.offset()));
            }
        }
        index.sort_unstable();
        Some(Self {
            link_address: binary.base_address(),
            rows: RefCell::default(),
            bytes,
            bases,
            index,
        })
    }

    pub(super) fn row(&self, offset: u64) -> Option<Rc<Row>> {
        let mut rows = self.rows.borrow_mut();
        if rows.len() == MOST_CACHED {
            rows.clear();
        }
        let read = || {
            self.read_row(self.link_address.wrapping_add(offset))
                .map(Rc::new)
        };
        rows.entry(offset).or_insert_with(read).clone()
    }

    fn read_row(&self, address: u64) -> Option<Row> {
        let after = self.index.partition_point(|&(start, _)| start <= address);
        let (section, offset) = (section(&self.bytes), self.index[after.checked_sub(1)?].1);
        let entry = section
            .fde_from_offset(&self.bases, offset.into(), common_entry)
            .ok()?;
        let mut context = UnwindContext::new();
        let row = entry
            .unwind_info_for_address(&section, &self.bases, &mut context, address)
            .ok()?;
        let rules = row
            .registers()
            .map(|(number, rule)| (number.0.into(), rule.clone()));
        Some(Row {
            frame: row.cfa().clone(),
            registers: rules.filter(|&(number, _)| number <= IP).collect(),
        })
    }

    /// The caller's registers. A register without a rule stays as it is.
    pub(super) fn apply(&self, row: &Row, own: &Registers, read: ReadWord) -> Option<Registers> {
        let register = |number: gimli::Register| *own.get(usize::from(number.0))?;
        let frame = match row.frame {
            CfaRule::RegisterAndOffset {
                register: base,
                offset,
            } => register(base)?.wrapping_add_signed(offset),
            CfaRule::Expression(expression) => self.evaluate(expression, None, own, read)?,
        };
        let mut caller = *own;
        (caller[SP], caller[IP]) = (Some(frame), None);
        for (number, rule) in &row.registers {
            caller[*number] = match *rule {
                RegisterRule::SameValue => own[*number],
                RegisterRule::Offset(offset) => read(frame.wrapping_add_signed(offset)),
                RegisterRule::ValOffset(offset) => Some(frame.wrapping_add_signed(offset)),
                RegisterRule::Register(other) => register(other),
                RegisterRule::Expression(place) => self
                    .evaluate(place, Some(frame), own, read)
                    .and_then(&mut *read),
                RegisterRule::ValExpression(value) => self.evaluate(value, Some(frame), own, read),
                RegisterRule::Constant(value) => Some(value),
                _ => None,
            };
        }
        Some(caller)
    }

    fn evaluate(
        &self,
        expression: UnwindExpression<usize>,
        frame: Option<u64>,
        own: &Registers,
        read: ReadWord,
    ) -> Option<u64> {
        let mut evaluation = expression
            .get(&section(&self.bytes))
            .ok()?
            .evaluation(ENCODING);
        evaluation.set_max_iterations(MOST_STEPS);
        frame.inspect(|&frame| evaluation.set_initial_value(frame));
        let mut step = evaluation.evaluate();
        loop {
            step = match step.ok()? {
                EvaluationResult::Complete => {
                    return evaluation.value_result()?.to_u64(u64::MAX).ok();
                }
                EvaluationResult::RequiresRegister { register, .. } => evaluation
                    .resume_with_register(Value::Generic((*own.get(usize::from(register.0))?)?)),
                EvaluationResult::RequiresMemory {
                    address, size: 8, ..
                } => evaluation.resume_with_memory(Value::Generic(read(address)?)),
                _ => return None,
            };
        }
    }
}
