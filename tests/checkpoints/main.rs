//! Checkpoints and formats, against files that the formats' owners write and decode. `fixtures/` is their writer.

mod decoding;
mod docs;
mod families;
mod files;
mod handover;
mod hub;
mod memory;
mod mutation;
mod packed;
mod refusals;
mod support;
mod varieties;
