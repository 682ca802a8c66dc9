//! Checkpoints and formats, against files that the formats' owners write and decode. `fixtures/` is their writer.

mod adapters;
mod decoding;
mod dialects;
mod docs;
mod families;
mod files;
mod handover;
mod hub;
mod memory;
mod mutation;
mod outputs;
mod packed;
mod plan;
mod refusals;
mod routers;
mod support;
mod varieties;
