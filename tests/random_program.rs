//! Makes up a program of random integer instructions. After each it logs the flags that are defined
//! and a register, and in the end it prints that log, its registers and its memory.

const CARRY: u32 = 1;
const ZERO: u32 = 1 << 6;
const OVERFLOW: u32 = 1 << 11;
const STATUS: u32 = 0x8d5;
const ADJUST: u32 = 1 << 4;

/// By size. RSP is the log's, R15 points to the data, and R14 stays a small index.
const REGISTERS: [[&str; 4]; 8] = [
    ["al", "ax", "eax", "rax"],
    ["dl", "dx", "edx", "rdx"],
    ["cl", "cx", "ecx", "rcx"],
    ["bl", "bx", "ebx", "rbx"],
    ["sil", "si", "esi", "rsi"],
    ["bpl", "bp", "ebp", "rbp"],
    ["r8b", "r8w", "r8d", "r8"],
    ["r13b", "r13w", "r13d", "r13"],
];
const POINTERS: [&str; 4] = ["byte", "word", "dword", "qword"];
const CONDITIONS: [&str; 16] = [
    "o", "no", "b", "ae", "e", "ne", "be", "a", "s", "ns", "p", "np", "l", "ge", "le", "g",
];

struct Dice(u64);

impl Dice {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Often one at the edge of a size.
    fn value(&mut self) -> i64 {
        let edge =
            (1i64 << self.pick(&[0, 7, 8, 15, 16, 31, 32, 63])).wrapping_sub(self.pick(&[0, 1]));
        let any = (self.0 ^ self.0 >> 29) as i64;
        self.pick(&[edge, edge.wrapping_neg(), any])
    }

    /// Some straddle two pages.
    fn memory(&mut self, size: usize) -> String {
        format!(
            "{} ptr [r15 + r14 * {} + {}]",
            POINTERS[size],
            self.pick(&[1, 2, 4, 8]),
            4060 + self.below(40)
        )
    }

    /// Neither RAX nor RDX, unless `first` is 0.
    fn place(&mut self, size: usize, first: usize) -> String {
        match self.below(3) {
            0 => self.memory(size),
            _ => self.pick(&REGISTERS[first..])[size].into(),
        }
    }

    /// An instruction that may change `register`, and the flags that it leaves undefined.
    fn instruction(&mut self, register: [&str; 4]) -> (String, u32) {
        let (size, wide) = (self.below(4), 1 + self.below(3));
        let (own, own_wide) = (register[size], register[wide]);
        let memory = self.memory(size);
        let (to, from) = (
            self.pick(&[own, own, &memory]).to_owned(),
            self.place(size, 0),
        );
        let (from_wide, factor) = (self.place(wide, 0), self.place(wide, 2));
        let immediate = self.value() << (64 - (8 << size.min(2))) >> (64 - (8 << size.min(2)));
        let condition = self.pick(&CONDITIONS);
        let binary = self.pick(&[
            "add", "adc", "sub", "sbb", "cmp", "mov", "and", "or", "xor", "test",
        ]);
        let adjust = if matches!(binary, "and" | "or" | "xor" | "test") {
            ADJUST
        } else {
            0
        };
        let shift = self.pick(&["shl", "shr", "sar", "rol", "ror"]);
        let bit = self.pick(&["bt", "bts", "btr", "btc"]);
        let [accumulator, high] = [0, 1].map(|index| REGISTERS[index][wide]);
        let spread = ["", "cwd", "cdq", "cqo"][wide];
        let but = |defined: u32| STATUS & !defined;
        match self.below(26) {
            0..3 => (format!("{binary} {own}, {from}"), adjust),
            3 => (format!("{binary} {memory}, {own}"), adjust),
            4 | 5 => (format!("{binary} {to}, {immediate}"), adjust),
            6 => (
                format!(
                    "{binary} {}, {}",
                    self.pick(&["ah", "al", "bh"]),
                    self.pick(&["dh", "cl", "ch"])
                ),
                adjust,
            ),
            7 => (
                format!("{} {to}", self.pick(&["inc", "dec", "neg", "not"])),
                0,
            ),
            8 => (format!("{shift} {to}, 1"), ADJUST),
            9 => (
                format!("{shift} {to}, {}", self.below(8 << size)),
                ADJUST | OVERFLOW,
            ),
            10 => (
                format!("{shift} {to}, cl"),
                ADJUST | OVERFLOW | if size < 2 { CARRY } else { 0 },
            ),
            11 => (
                format!(
                    "{} {own_wide}, {}",
                    self.pick(&["movzx", "movsx"]),
                    self.place(0, 0)
                ),
                0,
            ),
            12 => (
                format!(
                    "movsxd {}, {}; {}",
                    register[3],
                    self.place(2, 0),
                    self.pick(&["cbw", "cwde", "cdqe"])
                ),
                0,
            ),
            13 => (format!("cmov{condition} {own_wide}, {from_wide}"), 0),
            14 => (format!("set{condition} {}", self.place(0, 0)), 0),
            15 => (format!("j{condition} 1f; not {own}; 1:"), 0),
            16 => (
                format!("lea {own_wide}, [{} + rbx * 4 - 77]", register[3]),
                0,
            ),
            17 => (
                format!(
                    "xchg {own}, {}; bswap {}",
                    REGISTERS[3][size],
                    register[2 + size % 2]
                ),
                0,
            ),
            18 => (
                format!(
                    "imul {own_wide}, {from_wide}{}",
                    self.pick(&["", ", -3", ", 9999"])
                ),
                but(CARRY | OVERFLOW),
            ),
            19 => (
                format!("{} {factor}", self.pick(&["mul", "imul"])),
                but(CARRY | OVERFLOW),
            ),
            20 => (
                format!("or {factor}, 1; mov {high}, {factor}; shr {high}, 1; div {factor}"),
                STATUS,
            ),
            21 => (
                format!("or {factor}, 1; sar {accumulator}, 1; {spread}; idiv {factor}"),
                STATUS,
            ),
            22 => (
                format!(
                    "{bit} {from_wide}, {}; {bit} {own_wide}, {high}",
                    self.below(70)
                ),
                but(CARRY | ZERO),
            ),
            23 => (
                format!(
                    "or {factor}, 64; {} {own_wide}, {factor}",
                    self.pick(&["bsf", "bsr", "tzcnt", "popcnt"])
                ),
                but(ZERO),
            ),
            24 => {
                let (direction, string) =
                    (self.pick(&["cld", "std"]), self.pick(&["movs", "stos"]));
                let setup = "lea rsi, [r15 + 4070]; lea rdi, [r15 + 4091]; and ecx, 3";
                (
                    format!(
                        "{setup}; {direction}; rep {string}{}; cld",
                        ["b", "w", "d", "q"][size]
                    ),
                    ADJUST,
                )
            }
            _ => (
                format!(
                    "call 1f; jmp 2f; 1: push rbp; mov rbp, rsp; push {}; leave; ret; 2: movabs {}, {}",
                    self.place(3, 0),
                    register[3],
                    self.value()
                ),
                0,
            ),
        }
    }
}

/// The program, for the assembler.
pub(crate) fn generate(seed: u64, instructions: usize) -> String {
    const DATA: usize = 8192;
    let mut dice = Dice(seed);
    let log = 16 * instructions + 128;
    let mut text = format!(
        ".intel_syntax noprefix; .bss; .balign 4096; .space {}; .balign 4096; data: .space {DATA}\n\
         .text; .globl _start; _start: lea r15, [data]; mov rsp, r15; mov r14, 3\n",
        log + 4096
    );
    for _ in 0..instructions {
        let register = dice.pick(&REGISTERS);
        let (instruction, undefined) = dice.instruction(register);
        text += &format!(
            "{instruction}\npushf; and dword ptr [rsp], ~{undefined}; popf; pushf; push {}\n",
            register[3]
        );
    }
    for register in REGISTERS {
        text += &format!("push {}\n", register[3]);
    }
    text + &format!(
        "mov edi, 1; mov rsi, rsp; lea rdx, [r15 + {DATA}]; sub rdx, rsp; mov eax, 1; syscall\n\
         xor edi, edi; mov eax, 60; syscall\n.section .note.GNU-stack, \"\", @progbits\n"
    )
}
