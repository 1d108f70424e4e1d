//! Compiles the host module's plan.c, with checks that trap and so need no runtime.

fn main() {
    println!("cargo::rerun-if-changed=../../host-kmod");
    cc::Build::new()
        .file("../../host-kmod/plan.c")
        .flag("-fsanitize=undefined,bounds-strict,object-size")
        .flag("-fsanitize-undefined-trap-on-error")
        .flag("-fstack-protector-all")
        // A value that is read before it is set then differs from Rust's.
        .flag("-ftrivial-auto-var-init=pattern")
        .flag("-fno-strict-aliasing")
        .opt_level(2)
        .compile("plan");
}
