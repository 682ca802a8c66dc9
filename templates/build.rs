//! Embeds the templates again when one is edited or added.

fn main() {
    println!("cargo::rerun-if-changed=cpu");
    println!("cargo::rerun-if-changed=gpu");
}
