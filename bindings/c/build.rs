//! The library is installed as `libftgen.so.0`; Cargo's name for it differs, so as not to clash with the Rust crate.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libftgen.so.0");
}
